"""Today's encoder, which is transformers' ModernBERT: rotary positions, pre-norm, a gated MLP."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, ClassVar, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Gt
from jax import Array

from pretrain.models.axes import BATCH, look_up, split_over
from pretrain.models.bert import Inputs
from pretrain.models.compute import Compute
from pretrain.models.cross_entropy import Projection
from pretrain.models.dropout import dropout, fold_keys
from pretrain.models.heads import EPSILON, NormedPooler
from pretrain.models.layers import ACTIVATIONS, MLP, Context
from pretrain.models.mask import Mask
from pretrain.models.modern_gpt import READING, ZEROS, ModernConfig
from pretrain.models.neighbours import WIDEST, to_both_sides, turned_to_neighbours
from pretrain.models.norms import LayerNorm
from pretrain.models.rotary import RotaryAttention, Rotation, turns
from pretrain.models.stack import PRE_NORM, Block, Stack, check_length

_norm = partial(LayerNorm, EPSILON, has_bias=False)


@dataclass(frozen=True, kw_only=True)
class ModernBERTConfig(ModernConfig):
    activation: Literal["gelu", "silu", "relu2"] = "silu"
    """Of the MLP's gate."""
    global_every: Annotated[int, Gt(0)] = 1
    """One layer in this many, from the first, sees the whole text. The others see a window."""
    window: Annotated[int, Gt(1)] = 128
    """Those others see half as many tokens as this to each side."""
    local_base: Annotated[float, Gt(1)] = 10_000.0
    """Their rotary base."""
    pooling: Literal["first", "mean"] = "mean"
    """Which states a classifier reads."""


SIZES = {
    "tiny": ModernBERTConfig(layers=2, width=128, heads=2),
    "mini": ModernBERTConfig(layers=4, width=256, heads=4),
    "small": ModernBERTConfig(layers=4, width=512, heads=8),
    "base": ModernBERTConfig(layers=12, width=768, heads=12),
    "large": ModernBERTConfig(layers=24, width=1024, heads=16),
}


class AlternatingAttention(RotaryAttention):
    """With local layers, the context's `positions` are the global and the local rotation."""

    global_every: int = 1
    window: int = 0
    """Largest distance that a local layer sees."""

    @nn.nowrap
    def heads_of(self, hidden: Array, context: Context) -> tuple[Any, ...]:
        if self.global_every > 1:
            select = partial(jnp.where, context.layer % self.global_every == 0)
            context = context._replace(positions=jax.tree.map(select, *context.positions))
        return super().heads_of(hidden, context)

    @nn.nowrap
    def attend_heads(
        self, query: Array, key: Array, value: Array, context: Context, dropout_keys: Array | None
    ) -> Array:
        attend = partial(super().attend_heads, query, key, value, dropout_keys=dropout_keys)
        local_context = context._replace(mask=context.mask.replace(window=self.window))
        is_global = self.global_every == 1 or context.layer % self.global_every == 0
        if isinstance(is_global, bool):
            return attend(context if is_global else local_context)
        return jax.lax.cond(is_global, partial(attend, context), partial(attend, local_context))


class Embeddings(nn.Module):
    shape: tuple[int, int]
    spread: float

    def setup(self) -> None:
        init = nn.initializers.normal(self.spread)
        self.token_table, self.norm = self.param("token_table", init, self.shape), _norm()

    def __call__(self, tokens: Array) -> Array:
        return self.norm(split_over(look_up(self.token_table, tokens), BATCH, None, None))


class Encoder(nn.Module):
    config: ModernBERTConfig
    compute: Compute

    @nn.compact
    def __call__(
        self, hidden: Array, segments: Array, dropout_keys: Array | None, places: Array | None
    ) -> Array:
        config = self.config
        shared = (READING, ZEROS, self.compute, False)
        fields = (config.heads, config.head_width, config.attention_dropout, *shared)
        block = partial(
            Block,
            attention=partial(
                AlternatingAttention,
                *fields,
                global_every=config.global_every,
                window=config.window // 2,
            ),
            mlp=partial(MLP, config.mlp_width, ACTIVATIONS[config.activation], *shared, gated=True),
            norm=_norm,
            residual=PRE_NORM,
            dropout=config.dropout,
            starts_normed=True,
        )
        stack = Stack(block, config.layers, self.compute, name="stack")
        hidden, _ = stack(
            hidden, self._context(segments)._replace(places=places), None, dropout_keys
        )
        return _norm(name="final_norm")(hidden)

    def _context(self, segments: Array) -> Context:
        config, mask = self.config, Mask.bidirectional(segments)
        rotation = partial(Rotation.along, segments.shape[1], config.head_width)
        if config.global_every == 1:
            return Context(mask, positions=rotation(config.rotary_base))
        rotations = rotation(config.rotary_base), rotation(config.local_base)
        return Context(mask, positions=rotations)


class TokenHead(nn.Module):
    tied: bool

    @nn.compact
    def __call__(self, table: Array) -> Projection:
        output = table if self.tied else self.param("output_table", ZEROS, table.shape)
        return Projection(output, self.param("token_bias", ZEROS, (len(table),)))


class ModernBERT(nn.Module):
    config: ModernBERTConfig
    vocab_size: int
    max_length: int
    compute: Compute = Compute()
    has_pair_head: ClassVar[bool] = False

    def setup(self) -> None:
        config = self.config
        self.embeddings = Embeddings((self.vocab_size, config.width), 0.02 if config.tied else 1.0)
        self.encoder = Encoder(config, self.compute)
        self.pooler = NormedPooler(self.compute)
        self.token_head = TokenHead(config.tied)

    def __call__(
        self, inputs: Inputs, dropout_keys: Array | None = None, places: Array | None = None
    ) -> Array:
        """Hidden states, as BERT gives them. It has no use for positions or types."""
        check_length(inputs.tokens, self.max_length)
        hidden = self.embeddings(inputs.tokens)
        hidden = dropout(hidden, self.config.dropout, fold_keys(dropout_keys, 0))
        return self.encoder(hidden, inputs.segments, fold_keys(dropout_keys, 1), places)

    def for_tokens(self, hidden: Array) -> tuple[Array, Projection]:
        return self.pooler(hidden), self.token_head(self.embeddings.token_table)

    def logits(self, hidden: Array) -> Array:
        hidden, projection = self.for_tokens(hidden)
        return projection.logits(hidden, self.compute)

    @nn.nowrap
    def initial_params(self, key: Array) -> Any:
        def use_everything(model: ModernBERT) -> None:
            model.for_tokens(model(Inputs.single(jnp.zeros((1, 1), jnp.int32))))

        params, config = self.init(key, method=use_everything)["params"], self.config
        if config.width <= WIDEST:
            # The output starts by giving back the tokens that attention has gathered.
            table = params["embeddings"]["token_table"]
            params["pooler"]["dense"]["kernel"] = jnp.eye(config.width)
            if not config.tied:
                params["token_head"]["output_table"] = 0.8 * config.width**-0.5 * table
            params["embeddings"]["token_table"] = turned_to_neighbours(
                table,
                params["encoder"]["stack"]["layers"]["attention"],
                to_both_sides(np.arange(config.heads)),
                turns(config.head_width, config.rotary_base),
                jax.random.fold_in(key, 1),
            )
        return params
