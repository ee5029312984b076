"""The parts that a block is made of."""

from collections.abc import Callable
from functools import partial, reduce
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name
from jax.nn.initializers import Initializer

from pretrain.models.attention import attend
from pretrain.models.axes import BATCH, TENSOR, split_over
from pretrain.models.compute import Compute
from pretrain.models.fused_attention import repeat_heads
from pretrain.models.mask import Mask
from pretrain.models.products import matmul

PRODUCT = "product"
"""The name under which a rematerialisation policy finds the results of dense layers."""


def _gelu(inputs: Array) -> Array:
    """JAX's own goes through erfc, which is a little slower on a CPU."""
    wide = inputs.astype(jnp.float32)
    return (wide * (0.5 + 0.5 * jax.lax.erf(wide * 0.5**0.5))).astype(inputs.dtype)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": _gelu,
    "silu": nn.silu,
    "relu2": lambda inputs: jnp.square(nn.relu(inputs)),
    "relu": nn.relu,
    "tanh": jnp.tanh,
}


def activate(activation: Callable[[Array], Array], inputs: Array, gate: Array | None) -> Array:
    """Return `activation(inputs)`, times `gate` if there is one.

    The backward pass recomputes the intermediates, each of which is as large as `inputs`.
    """

    def compute_activation(inputs: Array, gate: Array | None) -> Array:
        outputs = activation(inputs.astype(jnp.float32))
        return (outputs if gate is None else outputs * gate).astype(inputs.dtype)

    return jax.checkpoint(compute_activation)(inputs, gate)


@jax.custom_vjp
def add_bias(rows: Array, bias: Array) -> Array:
    """Add a float32 `bias` to `rows [count, features]`. Its gradient is summed in float32."""
    return rows + bias.astype(rows.dtype)


add_bias.defvjp(
    lambda rows, bias: (add_bias(rows, bias), None),
    # XLA would otherwise postpone the sum, and keep its operand until the end of the step.
    lambda _, cotangent: jax.lax.optimization_barrier((cotangent, cotangent.sum(0, jnp.float32))),
)


@partial(jax.custom_vjp, nondiff_argnums=(1,))
def fan_out(inputs: Array, count: int) -> tuple[Array, ...]:
    """Return `inputs` for each of `count` dense layers, whose matmuls then sum its gradient.

    XLA fuses a sum into a matmul only if that is its first operand, with two dimensions.
    """
    return (inputs,) * count


def _sum_cotangents(count: int, _: None, cotangents: tuple[Array, ...]) -> tuple[Array]:
    rows = (jax.lax.collapse(cotangent, 0, -1) for cotangent in cotangents)
    return (reduce(lambda total, term: term + total, rows).reshape(cotangents[0].shape),)


fan_out.defvjp(lambda inputs, count: ((inputs,) * count, None), _sum_cotangents)


class Dense(nn.Module):
    """It also applies any `lora` or `adapter` that finetuning has put among its parameters."""

    features: int
    kernel_init: Initializer
    compute: Compute
    has_bias: bool = True
    split: bool = False
    """Whether the tensor axis splits the features."""
    bias_has_gradient: bool = True

    @nn.compact
    def __call__(self, inputs: Array) -> Array:
        shape = (inputs.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        # Left free, the compiler may gather every device's rows rather than the kernel.
        layout = (BATCH, *[None] * (inputs.ndim - 2), TENSOR if self.split else None)
        # In two dimensions, the bias is added by the matmul's epilogue.
        product = split_over(matmul(inputs, kernel, self.compute), *layout)
        product = jax.lax.collapse(product, 0, -1)
        if self.has_bias:
            bias = self.param("bias", nn.initializers.zeros, (self.features,))
            if self.bias_has_gradient:
                product = add_bias(product, bias)
            else:
                product += jax.lax.stop_gradient(bias).astype(product.dtype)
        product = product.reshape(*inputs.shape[:-1], self.features)
        if self.has_variable("params", "lora"):
            lora: Any = self.get_variable("params", "lora")
            narrow = matmul(inputs, lora["narrow"], self.compute)
            product += matmul(narrow, lora["widen"], self.compute)
        output = checkpoint_name(split_over(product, *layout), PRODUCT)
        if self.has_variable("params", "adapter"):
            adapter: Any = self.get_variable("params", "adapter")
            inner = nn.gelu(
                matmul(output, adapter["narrow"], self.compute) + adapter["inner_shift"]
            )
            change = matmul(inner, adapter["widen"], self.compute) + adapter["shift"]
            output += change.astype(output.dtype)
        return output


class MLP(nn.Module):
    inner_width: int
    activation: Callable[[Array], Array]
    kernel_init: Initializer
    output_init: Initializer
    compute: Compute
    has_bias: bool = True
    gated: bool = False
    """Multiplies the activation by a second, linear branch."""

    @nn.compact
    def __call__(self, hidden: Array) -> Array:
        def widen(name: str) -> Array:
            fields = (self.inner_width, self.kernel_init, self.compute, self.has_bias)
            return Dense(*fields, split=True, name=name)(hidden)

        inner = activate(self.activation, widen("up"), widen("linear") if self.gated else None)
        down = Dense(hidden.shape[-1], self.output_init, self.compute, self.has_bias, name="down")
        return down(inner)


class Context(NamedTuple):
    """What every layer of a stack is given besides its hidden states."""

    mask: Mask
    bias: Array | None = None
    source: Array | None = None
    """For cross-attention: `[batch, length, width]`, and who sees which of them."""
    source_mask: Mask | None = None
    positions: Any = None
    """For an attention part that scores positions itself."""
    layer: Any = 0
    """The number of the layer that is given it."""
    places: Array | None = None
    """`[batch, count]`: the only states that are wanted. The last layer computes no others."""


class Cache(NamedTuple):
    """One layer's keys and values `[batch, heads, slots, head width]`, and its first free slot."""

    keys: Array
    values: Array
    used: Array
    source: tuple[Array, Array] | None = None
    """Cross-attention's keys and values, once they are known."""

    @classmethod
    def empty(cls, shape: tuple[int, int, int, int], compute: Compute) -> "Cache":
        zeros = jnp.zeros(shape, compute.activation_dtype)
        return cls(zeros, zeros, jnp.int32(0))

    def extended(self, keys: Array, values: Array) -> "Cache":
        def write(old: Array, new: Array) -> Array:
            return jax.lax.dynamic_update_slice_in_dim(old, new.astype(old.dtype), self.used, 2)

        used = self.used + keys.shape[2]
        return Cache(write(self.keys, keys), write(self.values, values), used, self.source)


class Attention(nn.Module):
    heads: int
    head_width: int
    dropout: float
    kernel_init: Initializer
    output_init: Initializer
    compute: Compute
    has_bias: bool = True
    query_init: Initializer | None = None
    """T5 starts its queries small in place of scaling them."""

    @nn.compact
    def __call__(
        self, hidden: Array, context: Context, cache: Any, dropout_keys: Array | None
    ) -> tuple[Array, Any]:
        query, key, value = self.heads_of(hidden, context)
        if cache is not None:
            cache = cache.extended(repeat_heads(key, self.heads), repeat_heads(value, self.heads))
            key, value = cache.keys, cache.values
        return self.mix(hidden, query, key, value, context, dropout_keys), cache

    @nn.nowrap
    def heads_of(self, hidden: Array, context: Context) -> tuple[Any, ...]:
        query, key, value = fan_out(hidden, 3)
        return self.query_of(query), self.project("key", key), self.project("value", value)

    @nn.nowrap
    def query_of(self, hidden: Array) -> Array:
        return self.project("query", hidden, self.query_init)

    @nn.nowrap
    def project(
        self, name: str, hidden: Array, init: Initializer | None = None, heads: int | None = None
    ) -> Array:
        """`[batch, length, width]` to `[batch, heads, length, head width]`."""
        size, init = (heads or self.heads) * self.head_width, init or self.kernel_init
        # A key's bias adds the same to all scores of a query, which the softmax ignores.
        fields = (size, init, self.compute, self.has_bias)
        dense = Dense(*fields, split=True, bias_has_gradient=name != "key", name=name)
        apart = dense(hidden).reshape(*hidden.shape[:2], -1, self.head_width).swapaxes(1, 2)
        return split_over(apart, BATCH, TENSOR, None, None)

    @nn.nowrap
    def mix(
        self,
        hidden: Array,
        query: Array,
        key: Array,
        value: Array,
        context: Context,
        dropout_keys: Array | None,
    ) -> Array:
        """Attends, and projects the heads back to the width of `hidden`."""
        mixed = self.attend_heads(query, key, value, context, dropout_keys)
        fields = (hidden.shape[-1], self.output_init, self.compute, self.has_bias)
        return Dense(*fields, name="output")(jax.lax.collapse(mixed.swapaxes(1, 2), 2))

    @nn.nowrap
    def attend_heads(
        self, query: Array, key: Array, value: Array, context: Context, dropout_keys: Array | None
    ) -> Array:
        """Return each head's output, `[batch, heads, queries, head_dim]`."""
        # Layers are drawn under vmap, which cuDNN's attention does not take.
        compute = Compute() if self.is_initializing() else self.compute
        scale = 1.0 if self.query_init else self.head_width**-0.5
        options = (context.bias, self.dropout, dropout_keys, context.places, scale)
        return attend(query, key, value, context.mask, compute, *options)


class CrossAttention(Attention):
    @nn.compact
    def __call__(
        self, hidden: Array, context: Context, cache: Any, dropout_keys: Array | None
    ) -> tuple[Array, Any]:
        assert context.source is not None and context.source_mask is not None
        if cache is not None and cache.source is not None:
            key, value = cache.source
        else:
            key, value = self.project("key", context.source), self.project("value", context.source)
            cache = cache and cache._replace(source=(key, value))
        query = self.query_of(hidden)
        return self.mix(
            hidden, query, key, value, Context(context.source_mask), dropout_keys
        ), cache
