"""ELECTRA: a discriminator and a narrower generator, both BERTs, over one set of embeddings."""

from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
from annotated_types import Ge
from jax import Array

from pretrain.models.bert import BERT, INIT, BERTConfig, Embeddings, Encoder, Inputs, gelu, started
from pretrain.models.compute import Compute
from pretrain.models.dropout import fold_keys
from pretrain.models.layers import Dense


@dataclass(frozen=True, kw_only=True)
class ELECTRAConfig(BERTConfig):
    variant: Literal["electra"] = "electra"
    """The class that it has in transformers."""
    generator_width: Annotated[int, Ge(0)]
    """Width of ELECTRA's generator, which is as deep as the discriminator. 0 is no generator."""

    @property
    def generator(self) -> BERTConfig:
        width = self.generator_width
        heads = next(n for n in range(max(1, width // 64), 0, -1) if width % n == 0)
        shared = {name: value for name, value in vars(self).items() if name != "generator_width"}
        narrowed: dict[str, Any] = {"width": width, "heads": heads, "inner_width": None}
        return replace(BERTConfig(**shared), embedding_width=self.table_width, **narrowed)


SIZES = {
    "tiny": ELECTRAConfig(2, 128, 2, generator_width=128, start="neighbours"),
    "mini": ELECTRAConfig(4, 256, 4, embedding_width=128, generator_width=128, start="neighbours"),
    "small": ELECTRAConfig(12, 256, 4, embedding_width=128, generator_width=64),
    "base": ELECTRAConfig(12, 768, 12, generator_width=256),
    "large": ELECTRAConfig(24, 1024, 16, generator_width=256),
}


class ELECTRA(nn.Module):
    """Calling it runs the discriminator. The generator's weights lie under `generator`."""

    config: ELECTRAConfig
    vocab_size: int
    max_length: int
    compute: Compute = Compute()

    def setup(self) -> None:
        self.embeddings = Embeddings(self.config, self.vocab_size, self.max_length)
        self.encoder = Encoder(self.config, self.compute)
        self.detector = Dense(self.config.width, INIT, self.compute)
        self.verdict = Dense(1, INIT, self.compute)

    def __call__(self, inputs: Inputs, dropout_keys: Array | None = None) -> Array:
        """Hidden states, `[batch, length, width]`."""
        hidden = self.embeddings(inputs, fold_keys(dropout_keys, 0))
        return self.encoder(hidden, inputs.segments, fold_keys(dropout_keys, 1), None)

    def logits(self, hidden: Array) -> Array:
        """`[batch, length]`: that each token is a replacement."""
        return self.verdict(gelu(self.detector(hidden)))[..., 0].astype("float32")

    @property
    def generator(self) -> BERT:
        config = self.config.generator
        return BERT(config, self.vocab_size, self.max_length, False, self.compute, parent=None)

    @staticmethod
    def generator_params(params: Any) -> Any:
        """The parameters of `generator`, with the embeddings that the two networks share."""
        return {**params["generator"], "embeddings": params["embeddings"]}

    @nn.nowrap
    def initial_params(self, key: Array) -> Any:
        inputs = Inputs.single(jnp.zeros((1, 1), jnp.int32))
        params = self.init(key, method=lambda model: model.logits(model(inputs)))["params"]
        params = started(params, self.config)
        if self.config.generator_width:
            params["generator"] = self.generator.initial_params(jax.random.fold_in(key, 1))
            del params["generator"]["embeddings"]
        return params
