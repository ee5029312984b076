"""BERT, RoBERTa and ELECTRA."""

import math
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, ClassVar, Self

from annotated_types import Ge

from pretrain import settings
from pretrain.backbones import Backbone, BERTBackbone
from pretrain.data.framing import Style
from pretrain.data.masking import Masker, MaskingSettings
from pretrain.data.ngrams import Cutter, InfoWordSettings
from pretrain.data.pairs import Framer, Pairs
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.files import full_path
from pretrain.models import bert, electra
from pretrain.models.compute import Compute
from pretrain.models.heads import Pooler
from pretrain.objectives.infoword import InfoWord
from pretrain.objectives.masked import MaskedLM
from pretrain.objectives.replaced_token import ReplacedTokenDetection
from pretrain.recipes.base import Recipe, require_tokens, size_of
from pretrain.training.optimizer import OptimizerSettings
from pretrain.training.task import Objective
from pretrain.training.workload import Workload

_POOLERS: dict[str, Pooler] = {"distilbert": "relu", "electra": "gelu"}


@dataclass(frozen=True, kw_only=True)
class MaskedRecipe(Recipe):
    shortest = 8
    objectives: ClassVar = {"infoword": "infoword"}
    masking: MaskingSettings = MaskingSettings()
    infoword: InfoWordSettings = InfoWordSettings()

    def masked_task(self, tokenizer: Tokenizer, pairs: Pairs, compute: Compute) -> Objective:
        task = MaskedLM(*self.text_parts(tokenizer, pairs), self.module(compute))
        return (
            task if self.objective == "usual" else InfoWord(task, Cutter(tokenizer, self.infoword))
        )

    def for_tasks(self) -> "MaskedRecipe":
        return replace(self, objective="usual")

    def for_evaluation(self) -> Self:
        """At BERT's rate of masks, so that scores compare whatever the training's was."""
        return replace(self, masking=replace(self.masking, rate=MaskingSettings.rate))

    @property
    def lesson(self) -> str | None:
        return "masked tokens"

    def text_parts(self, tokenizer: Tokenizer, pairs: Pairs) -> tuple[Framer, Masker]:
        require_tokens(tokenizer, self.family, "cls", "sep", "mask")
        return Framer(tokenizer, self.seq_len, pairs), self._masker(tokenizer)

    def _masker(self, tokenizer: Tokenizer) -> Masker:
        return Masker(tokenizer, self.masking, words_encoding=self.words_encoding)

    def check(self) -> None:
        super().check()
        if (file := self.masking.dictionary) and not full_path(file).is_file():
            raise UserError(f"--masking.dictionary {file} does not exist.")

    def digests(self, tokenizer: Tokenizer) -> dict[str, str]:
        if not self.masking.dictionary:
            return {}
        return {"masking.dictionary": self._masker(tokenizer).find_words.digest}

    def workload(self) -> Workload:
        return self._masked_workload(inner_arrays=2)

    def _masked_workload(self, **mlp: Any) -> Workload:
        shapes, rate = self.shapes(), self.masking.rate
        stack, grams = shapes["encoder"]["stack"], self.infoword.room(self.seq_len)
        # InfoWord's n-grams pass through the same layers, as further queries.
        queries = self.seq_len + grams * (self.objective == "infoword")
        return self._workload(
            self._layers(self.model, stack, queries=queries, **mlp),
            table_width=shapes["embeddings"]["token_table"].shape[1],
            targets=math.ceil(rate * self.seq_len),
            # The table of tokens is multiplied only at the targets.
            resting_parameters=int((1 - rate) * size_of(shapes["embeddings"])),
        )


@dataclass(frozen=True, kw_only=True)
class BERTRecipe(MaskedRecipe):
    family = "bert"
    model: bert.BERTConfig
    pairs: Pairs = "next"
    """Also predict whether a second text is the next, whether two are in order, or neither."""

    def __post_init__(self) -> None:
        super().__post_init__()
        variant = self.model.variant
        if self.pairs != "none" and (variant != "bert" or self.model.token_types < 2):
            raise UserError(f"This {variant} model cannot score pairs. Use --pairs none.")

    def module(self, compute: Compute = Compute()) -> bert.BERT:
        return bert.BERT(self.model, self.vocab_size, self.positions, self.pairs != "none", compute)

    def task(self, tokenizer: Tokenizer, compute: Compute = Compute()) -> Objective:
        return self.masked_task(tokenizer, self.pairs, compute)

    def check_teacher(self, teacher: Recipe) -> None:
        if self.pairs != "none" and getattr(teacher.model, "token_types", 0) == 1:
            raise UserError("The --teacher has no type for a second text. Use --pairs none.")

    def backbone(self, compute: Compute = Compute()) -> BERTBackbone:
        variant = self.model.variant
        frame: Style = "roberta" if "roberta" in variant else "bert"
        return BERTBackbone(self.module(compute), frame, "first", _POOLERS.get(variant, "tanh"))


@dataclass(frozen=True, kw_only=True)
class ELECTRARecipe(MaskedRecipe):
    family = "electra"
    objectives: ClassVar = {}
    model: electra.ELECTRAConfig
    discriminator_weight: Annotated[float, Ge(0)] = 50.0
    """Of the discriminator's loss beside the generator's."""

    def module(self, compute: Compute = Compute()) -> electra.ELECTRA:
        return electra.ELECTRA(self.model, self.vocab_size, self.positions, compute)

    def task(self, tokenizer: Tokenizer, compute: Compute = Compute()) -> ReplacedTokenDetection:
        self.require_generator()
        parts = self.text_parts(tokenizer, "none")
        return ReplacedTokenDetection(*parts, self.module(compute), self.discriminator_weight)

    def backbone(self, compute: Compute = Compute()) -> Backbone:
        return self.for_tasks().backbone(compute)

    def for_tasks(self) -> BERTRecipe:
        return self._as_bert(settings.part(self.model, bert.BERTConfig))

    def for_evaluation(self) -> Self:
        """The discriminator has learnt how many tokens are replaced."""
        return self

    @property
    def lesson(self) -> None:
        """A teacher's generator would replace other tokens than the student's did."""

    def check(self) -> None:
        super().check()
        self.require_generator()
        if self.infoword != InfoWordSettings():
            raise UserError("--infoword is for --objective infoword, which electra does not have.")

    def workload(self) -> Workload:
        work = super().workload()
        if not self.model.generator_width:
            return work
        shapes = self.shapes()["generator"]["encoder"]["stack"]
        generator = self._layers(self.model.generator, shapes, inner_arrays=2)
        return replace(work, stacks=(*work.stacks, generator))

    def require_generator(self) -> None:
        if not self.model.generator_width:
            raise UserError(
                "This needs ELECTRA's generator, and the model is a discriminator alone."
            )

    def generator(self) -> BERTRecipe:
        """The generator, as a masked model of its own."""
        self.require_generator()
        return self._as_bert(self.model.generator)

    def _as_bert(self, model: bert.BERTConfig) -> BERTRecipe:
        shared = {field.name: getattr(self, field.name) for field in fields(MaskedRecipe)}
        shared["model"] = model
        return BERTRecipe(**shared, pairs="none")


def encoder_run(vocab_size: int, seq_len: int, batch_size: int, rate: float) -> dict[str, Any]:
    """Small models learn much sooner with Muon. The others keep their papers' AdamW."""
    published = OptimizerSettings(beta2=0.98, weight_decay=0.01)
    return {
        "vocab_size": vocab_size,
        "seq_len": seq_len,
        "batch_size": batch_size,
        "learning_rate": rate,
        "optimizer": replace(published, name="muon") if vocab_size <= 8192 else published,
    }


def _roberta(size: str, run: dict[str, Any]) -> BERTRecipe:
    model = replace(bert.SIZES[size], variant="roberta", token_types=1, epsilon=1e-5)
    return BERTRecipe(model=replace(model, position_offset=2), pairs="none", **run)


def _electra(
    size: str, run: dict[str, Any], rate: float = 0.15, weight: float = 50.0
) -> ELECTRARecipe:
    masking = MaskingSettings(rate, hidden=0.85, random=0.0)
    return ELECTRARecipe(
        model=electra.SIZES[size], masking=masking, discriminator_weight=weight, **run
    )


TINY, MINI = encoder_run(4096, 64, 64, 6e-3), encoder_run(8192, 128, 32, 4e-3)
_DENSE: dict[str, Any] = {"masking": MaskingSettings(rate=0.3)}  # More targets for the same work.
RECIPES: dict[str, Recipe] = {
    "bert-tiny": BERTRecipe(model=bert.SIZES["tiny"], **TINY | _DENSE),
    "bert-mini": BERTRecipe(model=bert.SIZES["mini"], **MINI | _DENSE),
    "bert-small": BERTRecipe(model=bert.SIZES["small"], **encoder_run(30522, 512, 256, 5e-4)),
    "bert-medium": BERTRecipe(model=bert.SIZES["medium"], **encoder_run(30522, 512, 256, 3e-4)),
    "bert-base": BERTRecipe(model=bert.SIZES["base"], **encoder_run(30522, 512, 256, 1e-4)),
    "bert-large": BERTRecipe(model=bert.SIZES["large"], **encoder_run(30522, 512, 256, 1e-4)),
    "roberta-tiny": _roberta("tiny", TINY | _DENSE),
    "roberta-mini": _roberta("mini", MINI | _DENSE),
    "roberta-base": _roberta("base", encoder_run(50265, 512, 2048, 5e-4)),
    "roberta-large": _roberta("large", encoder_run(50265, 512, 2048, 3e-4)),
    # In a short run, the paper's weight drowns what the generator teaches the shared embeddings.
    "electra-tiny": _electra("tiny", TINY | {"learning_rate": 3e-3}, rate=0.25, weight=3.0),
    "electra-mini": _electra("mini", MINI | {"learning_rate": 2e-3}, rate=0.25, weight=3.0),
    "electra-small": _electra("small", encoder_run(30522, 128, 128, 5e-4)),
    "electra-base": _electra("base", encoder_run(30522, 512, 256, 2e-4)),
    "electra-large": _electra("large", encoder_run(30522, 512, 2048, 2e-4), rate=0.25),
}
