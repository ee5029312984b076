"""One block, made of the parts that a family passes, and a stack of such blocks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from annotated_types import Gt, Interval
from jax import Array

from pretrain.errors import UserError
from pretrain.models.axes import BATCH, at_places, split_over
from pretrain.models.compute import Compute
from pretrain.models.dropout import dropout, fold_keys
from pretrain.models.layers import PRODUCT, Context

Part = Callable[..., nn.Module]
"""Makes a module, given its `name`."""


@dataclass(frozen=True)
class StackConfig:
    """The numbers that every family's config starts with."""

    layers: Annotated[int, Gt(0)]
    """Transformer blocks."""
    width: Annotated[int, Gt(0)]
    """Size of the hidden state."""
    heads: Annotated[int, Gt(0)]
    """Attention heads."""
    dropout: Annotated[float, Interval(ge=0, lt=1)] = 0.0
    """On embeddings and residual branches."""
    attention_dropout: Annotated[float, Interval(ge=0, lt=1)] = 0.0
    """On attention weights. Fused kernels are not used with it."""

    def __post_init__(self) -> None:
        if self.heads > 0 and self.head_width * self.heads != self.attention_width:
            raise UserError(f"A width of {self.width} cannot be split into {self.heads} heads.")

    @property
    def attention_width(self) -> int:
        return self.width

    @property
    def head_width(self) -> int:
        return self.attention_width // self.heads


@dataclass(frozen=True, kw_only=True)
class EncoderConfig(StackConfig):
    inner_width: Annotated[int, Gt(0)] | None = None
    """Size of the MLP. By default four times the width."""

    @property
    def mlp_width(self) -> int:
        return self.inner_width or 4 * self.width


def check_length(tokens: Array, most: int) -> None:
    if (length := tokens.shape[1]) > most:
        raise UserError(f"{length} tokens are more than the model's {most}.")


class Residual(NamedTuple):
    """Where the norm sits around a branch of the residual stream."""

    enter: Callable[[nn.Module, Array], Array]
    leave: Callable[[nn.Module, Array], Array]


PRE_NORM = Residual(enter=lambda norm, x: norm(x), leave=lambda norm, x: x)
POST_NORM = Residual(enter=lambda norm, x: x, leave=lambda norm, x: norm(x))


class Block(nn.Module):
    attention: Part
    mlp: Part
    norm: Part
    residual: Residual
    dropout: float
    cross_attention: Part | None = None
    starts_normed: bool = False
    """Whether the stack's input has had a norm, in place of the first layer's first."""

    @nn.compact
    def __call__(
        self, hidden: Array, context: Context, cache: Any, dropout_keys: Array | None
    ) -> tuple[Array, Any]:
        def join(norm: nn.Module, hidden: Array, branch: Array, use: int) -> Array:
            branch = dropout(branch, self.dropout, fold_keys(dropout_keys, use), context.places)
            # In two dimensions, the branch's last matmul adds the stream without copying it.
            total = jax.lax.collapse(branch, 0, 2) + jax.lax.collapse(hidden, 0, 2)
            total = split_over(total.reshape(hidden.shape), BATCH, None, None)
            return self.residual.leave(norm, total)

        assert context.places is None or not self.cross_attention
        parts = (("attention", self.attention, 0), ("cross_attention", self.cross_attention, 3))
        for name, part, use in parts:
            if part:
                norm = self.norm(name=f"{name}_norm")
                entered = self.residual.enter(norm, hidden)
                if self.starts_normed:
                    entered = jnp.where(context.layer == 0, hidden, entered)
                keys = fold_keys(dropout_keys, use)
                branch, cache = part(name=name)(entered, context, cache, keys)
                hidden = join(norm, at_places(hidden, context.places), branch, use + 1)

        norm = self.norm(name="mlp_norm")
        branch = self.mlp(name="mlp")(self.residual.enter(norm, hidden))
        return join(norm, hidden, branch, 2), cache


class Stack(nn.Module):
    """Blocks whose parameters have a leading layer axis, whether they are scanned or unrolled."""

    block: Part
    layers: int
    compute: Compute

    @nn.compact
    def __call__(
        self, hidden: Array, context: Context, caches: Any = None, dropout_keys: Array | None = None
    ) -> tuple[Array, Any]:
        """Takes and returns `hidden [batch, length, width]`, and what each layer remembers.

        The stream is in `compute.activation_dtype` inside, and leaves in the dtype that it came in.
        What a layer remembers is a list of caches in decoding, or one array `[layers, ...]`.
        """
        block = self.block(parent=None)
        if self.is_initializing():
            keys = jax.random.split(self.make_rng("params"), self.layers)
            variables = jax.vmap(lambda key: block.init(key, hidden, context, None, None))(keys)
            self.put_variable("params", "layers", variables["params"])
            return hidden, None
        layers: Any = self.get_variable("params", "layers")
        dtype, hidden = hidden.dtype, hidden.astype(self.compute.activation_dtype)

        def apply(hidden: Array, layer: tuple[Any, Any, Any], places: Array | None = None) -> Any:
            number, params, cache = layer
            keys = fold_keys(dropout_keys, number)
            own = context._replace(layer=number, places=places)
            return block.apply({"params": params}, hidden, own, cache, keys)

        # Scanning over caches would copy all of them for each token.
        scan = self.compute.scan and not isinstance(caches, list)
        if self.compute.remat != "none":
            saved = [PRODUCT] if self.compute.remat == "products" else []
            policy = jax.checkpoint_policies.save_only_these_names(*saved)
            apply = jax.checkpoint(apply, policy=policy, prevent_cse=not scan)
        if scan:
            hidden, caches = jax.lax.scan(apply, hidden, (jnp.arange(self.layers), layers, caches))
            return at_places(hidden, context.places).astype(dtype), caches
        updated = []
        for number, params in enumerate(_unstacked(layers)):
            layer = (number, params, None if caches is None else caches[number])
            hidden, cache = apply(
                hidden, layer, context.places if number == self.layers - 1 else None
            )
            updated.append(cache)
        if caches is None or isinstance(caches, list):
            return hidden.astype(dtype), caches and updated
        return hidden.astype(dtype), jnp.stack(updated)


def _unstacked(layers: Any) -> list[Any]:
    if isinstance(layers, list):
        return layers
    leaves, structure = jax.tree.flatten(layers)
    each_layer = zip(*map(jnp.unstack, leaves), strict=True)
    return [jax.tree.unflatten(structure, layer) for layer in each_layer]


def unstack_layers(params: Any) -> Any:
    """Gives each layer its own arrays. An unrolled stack takes either form.

    Call it ahead of a loop over micro-batches or tokens, each turn of which would otherwise copy
    every weight out of its stack.
    """
    if not isinstance(params, dict):
        return params
    return {
        name: _unstacked(value) if name == "layers" else unstack_layers(value)
        for name, value in params.items()
    }
