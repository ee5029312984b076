"""How one of transformers' architectures corresponds to ours, in both directions."""

import re
from collections.abc import Callable, Container, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pretrain.data.description import Frame

Config = dict[str, Any]

WRITERS = "LMHeadModel", "ForCausalLM", "ForConditionalGeneration"
USUAL_NAMES = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_length",
    "num_hidden_layers": "model.layers",
    "hidden_size": "model.width",
    "num_attention_heads": "model.heads",
    "intermediate_size": "model.inner_width",
}
"""Of the sizes in BERT's config, and in those of most later architectures."""
_PUBLISHED_LENGTH = 512


class Tensor(NamedTuple):
    """One of their tensors, as the paths of ours that it joins along its last dimension."""

    paths: tuple[str, ...]
    transposed: bool = False
    shape: tuple[int, ...] | None = None
    """Their shape, where it groups our dimensions in another way."""
    first_layer: int = 0
    """They have none for lower layers, where ours is a scale of ones that is never used."""


Names = dict[str, Tensor]
"""By their name, in which `{}` stands for the layer: the first dimension of ours."""


@dataclass(frozen=True)
class Head:
    """A class of theirs that computes what one of our tasks does."""

    suffix: str
    """Ends the name of the class."""
    output: str
    pooler: str | None = None
    """Their names for the head's dense layers."""
    has_bias: bool = True
    fixed: Config = field(default_factory=dict)
    """Settings that would make it compute something else, with their defaults."""
    more: Names = field(default_factory=dict)
    prefix: str | None = None
    """Of the body's tensors, if not the family's."""

    @property
    def names(self) -> Names:
        pooler = dense(self.pooler, "head/pooler") if self.pooler else {}
        return pooler | self.more | dense(self.output, "head/output", bias=self.has_bias)


TAGGER = Head("ForTokenClassification", "classifier")
ANSWERER = Head("ForQuestionAnswering", "qa_outputs")


def sequence_heads(output: str, pooler: str | None = None, **more: Any) -> dict[str, Head]:
    head = Head("ForSequenceClassification", output, pooler, **more)
    return {"classify": head, "regress": head}


SCORERS = sequence_heads("score", has_bias=False)
"""A decoder's. No class for multiple choice reads the last token, so a classifier scores each."""
SCORERS["choose"] = SCORERS["classify"]


def chooser(output: str, pooler: str, **more: Any) -> dict[str, Head]:
    return {"choose": Head("ForMultipleChoice", output, pooler, **more)}


def summary(place: str, activation: str) -> Config:
    """The settings of their `SequenceSummary`."""
    return {
        "summary_type": place,
        "summary_activation": activation,
        "summary_use_proj": True,
    }


@dataclass(frozen=True)
class Layout:
    model_type: str
    stem: str
    """Starts the names of its classes."""
    family: str
    renamed: Mapping[str, str]
    """Their settings that are ours under another name."""
    fixed: Config
    """Their settings of which we support only their default."""
    names: Callable[[Any], Names]
    """For one of our modules."""
    more_settings: Callable[[Config, set[str]], Config]
    """The rest of our settings, from their config and the names of their tensors."""
    more_config: Callable[[Any, Any], Config]
    """The rest of their config, `architectures` included, from our module and tokenizer."""
    frame: Frame
    """The special tokens that their tokenizer puts around a text."""
    prefix: str
    """Starts the names of the body's tensors, though not in a file that has no head."""
    heads: Mapping[str, Head]
    """By task."""
    bare_suffix: str = "Model"
    """Ends the name of the class that has only the body."""
    partial: Mapping[str, str] = field(default_factory=dict)
    """The class of a model that has this group of parameters, but not all."""
    unused: Callable[[Any], Config] = lambda _: {}
    """Zeros for the parameters that their body has, and that only pretraining needs."""
    defaults: Config = field(default_factory=dict)
    """What a config means by leaving one of `renamed` out."""
    spare: str = "(?!)"
    """Matches tensors that the model does not use: buffers, and heads that are never trained."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """Tied tensors that a file may repeat, and what each must equal."""
    writes: str | None = None
    """The task that its pretraining class does, if any."""
    has_types: bool = True

    def bare(self, name: str) -> str:
        prefixes = (self.prefix, *(head.prefix for head in self.heads.values() if head.prefix))
        return name.removeprefix(next(filter(name.startswith, prefixes), ""))

    def is_spare(self, name: str) -> bool:
        return bool(re.search(self.spare, name))

    def is_pretraining(self, architecture: str) -> bool:
        """Whether it names the family's class with its pretraining heads, or with none."""
        suffixes = "ForMaskedLM", "ForPreTraining", *WRITERS
        return architecture.removeprefix(self.stem) in (*suffixes, self.bare_suffix)


def usual_length(positions: int | None) -> int:
    """Relative positions set no limit. A model that learnt on short rows is scored on such."""
    return min(positions or _PUBLISHED_LENGTH, _PUBLISHED_LENGTH)


def relative_length(config: Config) -> Config:
    return {"seq_len": usual_length(config["n_positions"])}


def root(name: str) -> str:
    """Their outermost module that has this tensor."""
    return name.partition(".")[0]


def group(tensor: Tensor) -> str:
    return tensor.paths[0].partition("/")[0]


def within(names: Names, groups: Container[str]) -> Names:
    """Those for some of our top-level groups of parameters."""
    return {name: tensor for name, tensor in names.items() if group(tensor) in groups}


def dense(theirs: str, *ours: str, transposed: bool = True, bias: bool = True) -> Names:
    """PyTorch's linear layers are `[out, in]`, and ours are `[in, out]`."""
    names = {f"{theirs}.weight": Tensor(tuple(f"{path}/kernel" for path in ours), transposed)}
    if bias:
        names[f"{theirs}.bias"] = Tensor(tuple(f"{path}/bias" for path in ours))
    return names


def norm(theirs: str, ours: str, *, bias: bool = True) -> Names:
    return same(f"{theirs}.weight", f"{ours}/scale") | (
        same(f"{theirs}.bias", f"{ours}/bias") if bias else {}
    )


def same(theirs: str, ours: str) -> Names:
    return {theirs: Tensor((ours,))}
