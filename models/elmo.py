"""ELMo: words from their letters, a forward and a backward LSTM, and a mix of their layers."""

from dataclasses import dataclass
from functools import cache, partial
from typing import Annotated, Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Ge, Gt
from jax import Array

from pretrain.errors import UserError
from pretrain.models.axes import BATCH, look_up, split_over
from pretrain.models.compute import Compute
from pretrain.models.dropout import dropout, fold_keys
from pretrain.models.layers import Context, Dense
from pretrain.models.lstm import LSTM
from pretrain.models.mask import Mask
from pretrain.models.products import matmul
from pretrain.models.stack import Stack, StackConfig

ALPHABET, LETTER_WIDTH, CLIP = 261, 16, 3.0
_SHARES = (1, 1, 2, 4, 8, 16, 32)  # Of the filters, for those that span 1 to 7 letters.
_INIT = nn.initializers.lecun_normal()


@dataclass(frozen=True, kw_only=True)
class ELMoConfig(StackConfig):
    """Half of the `width` belongs to each direction."""

    heads: Annotated[int, Gt(0)] = 1
    cells: Annotated[int, Gt(0)]
    """Of each of ELMo's LSTMs, which project them to half of the width."""
    filters: Annotated[int, Gt(0)] = 2048
    """Of ELMo's convolutions over a word's letters. A multiple of 64."""
    highways: Annotated[int, Ge(0)] = 2
    """ELMo's highway layers, after the convolutions."""
    letters: Annotated[int, Ge(len(_SHARES))] = 50
    """ELMo's slots for a word: its first bytes, and a mark at each end."""
    classes: Annotated[int, Gt(1)] = 65536
    """Leaves of ELMo's hierarchical softmax. Tokens with a higher id share the last."""

    def __post_init__(self) -> None:
        if self.heads != 1 or self.attention_dropout:
            raise UserError("ELMo has no attention, so it has no heads and no attention dropout.")
        if self.width % 2 or self.filters % sum(_SHARES):
            raise UserError("ELMo needs an even --model.width, and --model.filters in 64s.")

    @property
    def spans(self) -> dict[int, int]:
        """How many filters span each number of letters."""
        return {n: self.filters * share // sum(_SHARES) for n, share in enumerate(_SHARES, 1)}


_sized = partial(ELMoConfig, layers=2)
SIZES = {
    "tiny": _sized(width=128, cells=128, filters=128, highways=1, letters=16, classes=4096),
    "mini": _sized(layers=4, width=256, cells=512, filters=512, letters=24, classes=8192),
    "small": _sized(width=256, cells=1024, highways=1),
    "medium": _sized(width=512, cells=2048, highways=1),
    "base": _sized(width=1024, cells=4096),
}


class Words(nn.Module):
    """`[batch, letters, length]` to a vector for each word, whatever its context."""

    config: ELMoConfig
    compute: Compute

    @nn.compact
    def __call__(self, letters: Array) -> Array:
        config = self.config
        dense = partial(Dense, kernel_init=_INIT, compute=self.compute)
        table = self.param("letter_table", nn.initializers.normal(0.5), (ALPHABET, LETTER_WIDTH))
        hidden = nn.relu(self._strongest(look_up(table, letters.astype(jnp.int32))))
        for number in range(config.highways):
            both = dense(2 * config.filters, name=f"highway_{number}")(hidden)
            change, gate = jnp.split(both, 2, -1)
            hidden += nn.sigmoid(gate - 2) * (nn.relu(change) - hidden)
        return dense(config.width // 2, name="projection")(hidden).astype(jnp.float32)

    @nn.nowrap
    def _strongest(self, spelt: Array) -> Array:
        """Each filter's highest response. Filled up with zeros, they all make one product."""
        spans, slots, widest = self.config.spans, spelt.shape[1], len(_SHARES)
        kernels = [
            jnp.pad(
                self.param(f"span_{span}_kernel", _INIT, (span * LETTER_WIDTH, count)),
                ((0, (widest - span) * LETTER_WIDTH), (0, 0)),
            )
            for span, count in spans.items()
        ]
        bias = self.param("filter_bias", nn.initializers.zeros, (self.config.filters,))
        spelt = jnp.pad(spelt, ((0, 0), (0, widest - 1), (0, 0), (0, 0)))
        runs = jnp.concatenate([spelt[:, n : n + slots] for n in range(widest)], -1)
        flat = matmul(runs.reshape(-1, runs.shape[-1]), jnp.concatenate(kernels, 1), self.compute)
        responses = flat.reshape(*runs.shape[:-1], -1)
        fits = np.arange(slots)[:, None, None] + np.repeat([*spans], [*spans.values()]) <= slots
        return jnp.where(fits, responses, -jnp.inf).max(1) + bias


class Layer(nn.Module):
    """Each half of the state is one direction's, and never meets the other."""

    config: ELMoConfig
    compute: Compute

    @nn.compact
    def __call__(
        self, hidden: Array, context: Context, _: Any, dropout_keys: Array | None
    ) -> tuple[Array, Array]:
        config, segments = self.config, context.mask.query_segments
        lstm = partial(LSTM, config.cells, self.compute, projection=config.width // 2, clip=CLIP)
        ahead, back = jnp.split(dropout(hidden, config.dropout, dropout_keys), 2, -1)
        ahead = lstm(name="forward")(ahead, segments)
        back = lstm(name="backward", reverse=True)(back, segments)
        output = jnp.concatenate([ahead, back], -1) + (context.layer > 0) * hidden
        return output.astype(hidden.dtype), output


class Mix(nn.Module):
    """A weighted sum of the layers. Only a task trains it, and it starts as their mean."""

    @nn.compact
    def __call__(self, layers: Array) -> Array:
        shares = jax.nn.softmax(self.param("scores", nn.initializers.zeros, layers.shape[:1]))
        scale = self.param("scale", nn.initializers.ones, (1,))
        return (layers * (scale * shares)[:, None, None, None]).sum(0)


class Output(nn.Module):
    config: ELMoConfig

    @nn.compact
    def __call__(self, states: Array, targets: Array) -> Array:
        """Minus the log-probability of each class, given one direction's states. -1 costs 0."""
        from pretrain.models import hierarchical_softmax

        classes, width = self.config.classes, states.shape[-1]
        # The last column is each node's bias.
        nodes = self.param("node_table", nn.initializers.normal(width**-0.5), (classes, width + 1))
        states = jnp.concatenate([states, jnp.ones_like(states[..., :1])], -1)
        nodes, targets = split_over(nodes, None, None), jnp.minimum(targets, classes - 1)
        return hierarchical_softmax.loss(states, nodes, tree_of(classes), targets)


@cache
def tree_of(classes: int) -> Any:
    """Tokenizers number frequent tokens first, so Zipf's law gives a tree that needs no storing."""
    from pretrain.models.huffman import huffman_tree  # Importing Numba takes a while.

    return huffman_tree(2**40 // (np.arange(classes) + 256))


class ELMo(nn.Module):
    config: ELMoConfig
    vocab_size: int
    compute: Compute = Compute()

    def setup(self) -> None:
        config = self.config
        self.words = Words(config, self.compute)
        self.stack = Stack(partial(Layer, config, self.compute), config.layers, self.compute)
        self.mix = Mix()
        self.output = Output(config)

    def __call__(self, letters: Array, segments: Array, dropout_keys: Array | None = None) -> Array:
        """`letters [batch, letters, length]` to `[1 + layers, batch, length, width]`.

        The first is each word's own vector, twice.
        """
        hidden = split_over(jnp.tile(self.words(letters), 2), BATCH, None, None)
        context, count = Context(Mask.bidirectional(segments)), self.config.layers
        # What a layer remembers is its output.
        _, layers = self.stack(hidden, context, jnp.zeros(count), dropout_keys)
        if layers is None:  # While its weights are drawn.
            layers = jnp.stack([hidden] * count)
        return jnp.concatenate([hidden[None], layers])

    def losses(self, top: Array, targets: Array, dropout_keys: Array | None = None) -> Array:
        """Of `targets [batch, length, 2]`, the classes of the next word and of the previous one."""
        top = dropout(top, self.config.dropout, fold_keys(dropout_keys, self.config.layers))
        return self.output(top.reshape(*targets.shape, -1), targets)

    @nn.nowrap
    def initial_params(self, key: Array) -> Any:
        one = jnp.ones((1, 1), jnp.int32)

        def use_everything(model: ELMo) -> None:
            layers = model(jnp.ones((1, self.config.letters, 1), jnp.int32), one)
            model.losses(model.mix(layers), jnp.ones((1, 1, 2), jnp.int32))

        return self.init(key, method=use_everything)["params"]
