"""Each family as something that turns framed tokens into states, so that tasks need know none."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pretrain.data.framing import Style
from pretrain.data.items import Item
from pretrain.data.tokenizer import Tokenizer
from pretrain.data.whole_words import Lexicon
from pretrain.models import bert, xlnet
from pretrain.models.axes import at_places
from pretrain.models.heads import Pooler, Pooling
from pretrain.models.mask import Mask
from pretrain.models.stack import Stack
from pretrain.training.task import Batch, Params


@dataclass(frozen=True)
class Backbone(ABC):
    model: Any
    frame: Style
    pooling: Pooling
    pooler: Pooler
    """These three are what transformers' classifier for the family has."""

    body: ClassVar[tuple[str, ...]]
    """The parameters that `states` needs."""
    writes: ClassVar[Literal["continuations", "answers"] | None] = None
    inputs: ClassVar[tuple[str, ...]] = ("tokens", "types", "segments", "positions")
    """The arrays of a batch that `states` needs."""
    takes_prompts: ClassVar[bool] = True
    """Whether tokens can be added to it, and then reach the states of others."""
    head_bias: ClassVar[bool] = True
    token_pooler: ClassVar[Pooler] = "none"
    """Ahead of an output for each token."""
    keeps_language: ClassVar[bool] = False
    """Whether its body alone predicts the next token, and can go on learning to."""
    usual_rate: ClassVar[float] = 3e-5
    """For finetuning all of it, at a width of 768."""

    @property
    def positions(self) -> int | None:
        """The longest row, if there is a limit."""
        return getattr(self.model, "max_length", None)

    def reader(self, tokenizer: Tokenizer) -> Tokenizer:
        """What cuts a task's texts into tokens, given the model's tokenizer."""
        return tokenizer

    def completed(self, item: Item, reader: Any) -> Item:
        """An item of the `reader`'s tokens, with whatever else is among the `inputs`."""
        return item

    def states(self, params: Params, batch: Batch, keys: Array | None) -> Array:
        """`[rows, length, width]`."""
        return self._states(self._module().bind({"params": self._complete(params)}), batch, keys)

    def states_at(self, places: Array, params: Params, batch: Batch, keys: Array | None) -> Array:
        """`[rows, count, width]`. A family may save the work for the others."""
        return at_places(self.states(params, batch, keys), places)

    def states_after(self, layer: int, params: Params, batch: Batch) -> Array:
        """As they leave a layer. Only the last has any final norm, and 0 is the embeddings."""
        if layer == self.model.config.layers:
            return self.states(params, batch, None)
        _, seen = self._module().apply(
            {"params": self._complete(_lowest(params, layer))},
            method=lambda model: self._states(model, batch, None),
            capture_intermediates=lambda module, _: isinstance(module, Stack),
        )
        return jax.tree.leaves(seen)[0][:, : batch["tokens"].shape[1]]

    @abstractmethod
    def _states(self, model: Any, batch: Batch, keys: Array | None) -> Array: ...

    def _module(self) -> Any:
        return self.model

    def _complete(self, params: Params) -> Params:
        return params


class BERTBackbone(Backbone):
    body = ("embeddings", "encoder")

    def states_at(self, places: Array, params: Params, batch: Batch, keys: Array | None) -> Array:
        return self.model.apply({"params": params}, self._inputs(batch), keys, places)

    def _states(self, model: Any, batch: Batch, keys: Array | None) -> Array:
        return model(self._inputs(batch), keys)

    def _inputs(self, batch: Batch) -> bert.Inputs:
        types = batch["types"].astype(int) * (self.model.config.token_types > 1)
        return bert.Inputs(batch["tokens"], batch["positions"], types, batch["segments"])


class ModernBERTBackbone(BERTBackbone):
    token_pooler, usual_rate = "normed", 5e-5

    def _inputs(self, batch: Batch) -> bert.Inputs:
        return bert.Inputs(*(batch[name] for name in bert.Inputs._fields))


class GPTBackbone(Backbone):
    body: ClassVar[tuple[str, ...]] = ("token_table", "position_table", "stack", "final_norm")
    writes, head_bias, usual_rate, keeps_language = "continuations", False, 6.25e-5, True

    def _states(self, model: Any, batch: Batch, keys: Array | None) -> Array:
        mask = Mask.causal(batch["segments"])
        return model(batch["tokens"], batch["positions"], mask, dropout_keys=keys)[0]


class ModernGPTBackbone(GPTBackbone):
    body, keeps_language = ("token_table", "stack", "final_norm"), False

    def _module(self) -> Any:
        return _without_output_table(self.model)


class XLNetBackbone(Backbone):
    body = ("token_table", "stack")

    def _states(self, model: Any, batch: Batch, keys: Array | None) -> Array:
        tokens = batch["tokens"]
        inputs = xlnet.Inputs(tokens, batch["types"], batch["segments"], 0 * tokens, tokens[:, :0])
        return model(inputs, None, keys)[0]

    def _complete(self, params: Params) -> Params:
        rows, width = params["token_table"].shape
        return {"token_bias": jnp.zeros(rows), "query_start": jnp.zeros(width), **params}


class T5Backbone(Backbone):
    """Its states are the encoder's."""

    body = ("token_table", "encoder")
    writes, usual_rate = "answers", 2e-4

    def _states(self, model: Any, batch: Batch, keys: Array | None) -> Array:
        return model(batch["tokens"], batch["segments"], keys)

    def _module(self) -> Any:
        return _without_output_table(self.model)


class ELMoBackbone(Backbone):
    """Its tokens are whole words, and its states a learnt mix of its layers."""

    body, inputs = ("words", "stack", "mix"), (*Backbone.inputs, "letters")
    takes_prompts, usual_rate = False, 3e-4

    def reader(self, tokenizer: Tokenizer) -> Lexicon:
        return Lexicon(self.model.config.letters)

    def completed(self, item: Item, reader: Lexicon) -> Item:
        """The numbers of words mean nothing outside their lexicon, so only padding is kept."""
        ids = item.along["tokens"]
        spelt = {"letters": reader.letters(ids), "tokens": np.minimum(ids, 0)}
        return item._replace(along={**item.along, **spelt})

    def states_after(self, layer: int, params: Params, batch: Batch) -> Array:
        return self.model.apply({"params": params}, batch["letters"], batch["segments"])[layer]

    def _states(self, model: Any, batch: Batch, keys: Array | None) -> Array:
        return model.mix(model(batch["letters"], batch["segments"], keys))


class VectorsBackbone(Backbone):
    body, takes_prompts = ("token_table",), False

    def _states(self, model: Any, batch: Batch, keys: Array | None) -> Array:
        return model(batch["tokens"])


def _without_output_table(model: Any) -> Any:
    return model.clone(config=replace(model.config, tied=True))


def _lowest(params: Any, count: int) -> Any:
    """Takes parameters whose layers are unstacked."""
    if isinstance(params, dict):
        return {name: _lowest(part, count) for name, part in params.items()}
    return params[:count] if isinstance(params, list) else params
