"""BERT, and with it RoBERTa, XLM-R, DistilBERT and each of ELECTRA's two networks."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from annotated_types import Ge, Gt
from jax import Array

from pretrain.errors import UserError
from pretrain.models.axes import BATCH, look_up, split_over
from pretrain.models.compute import Compute
from pretrain.models.cross_entropy import Projection
from pretrain.models.dropout import dropout, fold_keys
from pretrain.models.layers import ACTIVATIONS, MLP, Attention, Context, Dense
from pretrain.models.mask import Mask
from pretrain.models.neighbours import WIDEST, facing_neighbours
from pretrain.models.norms import LayerNorm
from pretrain.models.stack import POST_NORM, Block, EncoderConfig, Stack, check_length


@dataclass(frozen=True, kw_only=True)
class BERTConfig(EncoderConfig):
    embedding_width: Annotated[int, Gt(0)] | None = None
    """Size of ELECTRA's embeddings. By default the width."""
    token_types: Annotated[int, Ge(0)] = 2
    """Rows of the table that tells the two texts of a pair apart."""
    position_offset: Annotated[int, Ge(0)] = 0
    """Unused rows at the start of the table of positions, as in RoBERTa's checkpoints."""
    epsilon: Annotated[float, Gt(0)] = 1e-12
    """Added to the variance in each norm."""
    variant: Literal["bert", "roberta", "xlm-roberta", "distilbert", "electra"] = "bert"
    """The class that it has in transformers."""
    start: Literal["random", "neighbours"] = "random"
    """The paper's first weights, or ones with which heads attend to neighbours and learn sooner."""

    def __post_init__(self) -> None:
        super().__post_init__()
        distilled = self.variant == "distilbert"
        if distilled != (self.token_types == 0) or (distilled and self.epsilon != 1e-12):
            raise UserError("distilbert, and it alone, has no token types. Its epsilon is 1e-12.")
        if self.table_width != self.width and self.variant != "electra":
            raise UserError("Only electra has embeddings of another width than its layers.")

    @property
    def table_width(self) -> int:
        return self.embedding_width or self.width


SIZES = {
    name: BERTConfig(
        layers, width, width // 64, start="neighbours" if width <= WIDEST else "random"
    )
    for name, (layers, width) in {
        "tiny": (2, 128),
        "mini": (4, 256),
        "small": (4, 512),
        "medium": (8, 512),
        "base": (12, 768),
        "large": (24, 1024),
    }.items()
}
_STD = 0.02
INIT = nn.initializers.truncated_normal(_STD)
gelu = ACTIVATIONS["gelu"]


class Inputs(NamedTuple):
    """Each is `[batch, length]`. Segments tell packed texts apart, and 0 is padding."""

    tokens: Array
    positions: Array
    types: Array
    segments: Array

    @classmethod
    def single(cls, tokens: Array) -> "Inputs":
        """One text in each row, with no padding."""
        zeros = jnp.zeros_like(tokens)
        return cls(tokens, zeros + jnp.arange(tokens.shape[1]), zeros, zeros + 1)


class Embeddings(nn.Module):
    config: BERTConfig
    vocab_size: int
    max_length: int

    def setup(self) -> None:
        config, width = self.config, self.config.table_width
        self.token_table = self.param("token_table", INIT, (self.vocab_size, width))
        positions = config.position_offset + self.max_length
        self.position_table = self.param("position_table", INIT, (positions, width))
        if config.token_types:
            self.type_table = self.param("type_table", INIT, (config.token_types, width))
        self.norm = LayerNorm(config.epsilon)

    def __call__(self, inputs: Inputs, dropout_keys: Array | None) -> Array:
        check_length(inputs.tokens, self.max_length)
        hidden = look_up(self.token_table, inputs.tokens)
        hidden += look_up(self.position_table, inputs.positions + self.config.position_offset)
        if self.config.token_types:
            hidden += look_up(self.type_table, inputs.types)
        hidden = self.norm(split_over(hidden, BATCH, None, None))
        return dropout(hidden, self.config.dropout, dropout_keys)


class Encoder(nn.Module):
    config: BERTConfig
    compute: Compute

    @nn.compact
    def __call__(
        self, hidden: Array, segments: Array, dropout_keys: Array | None, places: Array | None
    ) -> Array:
        config, shared = self.config, (INIT, INIT, self.compute)
        if hidden.shape[-1] != config.width:
            hidden = Dense(config.width, INIT, self.compute, name="widen")(hidden).astype("float32")
        block = partial(
            Block,
            attention=partial(
                Attention, config.heads, config.head_width, config.attention_dropout, *shared
            ),
            mlp=partial(MLP, config.mlp_width, gelu, *shared),
            norm=partial(LayerNorm, config.epsilon),
            residual=POST_NORM,
            dropout=config.dropout,
        )
        stack = Stack(block, config.layers, self.compute, name="stack")
        context = Context(Mask.bidirectional(segments), places=places)
        return stack(hidden, context, None, dropout_keys)[0]


class TokenHead(nn.Module):
    """Prepares hidden states for the table of tokens, which also serves as the output."""

    config: BERTConfig
    compute: Compute

    @nn.compact
    def __call__(self, hidden: Array, table: Array) -> tuple[Array, Projection]:
        hidden = gelu(Dense(table.shape[1], INIT, self.compute, name="dense")(hidden))
        hidden = LayerNorm(self.config.epsilon, name="norm")(hidden.astype("float32"))
        return hidden, Projection(
            table, self.param("token_bias", nn.initializers.zeros, (len(table),))
        )


class BERT(nn.Module):
    config: BERTConfig
    vocab_size: int
    max_length: int
    has_pair_head: bool = True
    compute: Compute = Compute()

    def setup(self) -> None:
        self.embeddings = Embeddings(self.config, self.vocab_size, self.max_length)
        self.encoder = Encoder(self.config, self.compute)
        self.token_head = TokenHead(self.config, self.compute)
        self.pooler = Dense(self.config.width, INIT, self.compute)
        self.pair_head = Dense(2, INIT, self.compute)

    def __call__(
        self, inputs: Inputs, dropout_keys: Array | None = None, places: Array | None = None
    ) -> Array:
        """Hidden states, `[batch, length, width]`, or only those at `places [batch, count]`."""
        hidden = self.embeddings(inputs, fold_keys(dropout_keys, 0))
        return self.encoder(hidden, inputs.segments, fold_keys(dropout_keys, 1), places)

    def for_tokens(self, hidden: Array) -> tuple[Array, Projection]:
        return self.token_head(hidden, self.embeddings.token_table)

    def logits(self, hidden: Array) -> Array:
        hidden, projection = self.for_tokens(hidden)
        return projection.logits(hidden, self.compute)

    def pair_logits(self, first_states: Array) -> Array:
        """`[..., 2]`: that the second text follows the first, and that it does not."""
        return self.pair_head(jnp.tanh(self.pooler(first_states))).astype("float32")

    @nn.nowrap
    def initial_params(self, key: Array) -> Any:
        def use_everything(model: BERT) -> None:
            hidden = model(Inputs.single(jnp.zeros((1, 1), jnp.int32)))
            model.for_tokens(hidden)
            if model.has_pair_head:
                model.pair_logits(hidden)

        return started(self.init(key, method=use_everything)["params"], self.config)


def started(params: Any, config: BERTConfig) -> Any:
    return params if config.start == "random" else facing_neighbours(params, config.heads, _STD)
