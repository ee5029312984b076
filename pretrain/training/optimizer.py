"""Optimizers and learning-rate schedules, from Optax."""

from dataclasses import dataclass
from functools import partial
from typing import Annotated, Any, Literal

import jax
import jax.numpy as jnp
import optax
from annotated_types import Ge, Gt, Interval

from pretrain.models.compute import Compute
from pretrain.training.muon import muon
from pretrain.training.paths import BLOCK_KERNELS, first_match, map_with_path

Fraction = Annotated[float, Interval(ge=0, le=1)]


@dataclass(frozen=True)
class OptimizerSettings:
    name: Literal["adamw", "adafactor", "muon"] = "adamw"
    """Muon updates the blocks' matrices and leaves the rest to AdamW."""
    beta1: Annotated[float, Interval(ge=0, lt=1)] = 0.9
    """Adam's decay for the mean gradient."""
    beta2: Annotated[float, Interval(ge=0, lt=1)] = 0.95
    """Adam's decay for the mean squared gradient."""
    weight_decay: Annotated[float, Ge(0)] = 0.1
    """Decoupled, on matrices and embedding tables."""
    clip: Annotated[float, Ge(0)] = 1.0
    """Largest gradient norm; 0 turns clipping off."""
    relative: bool = False
    """Scale each update by the size of its parameter. T5's differ a hundredfold."""
    momentum: Annotated[float, Interval(ge=0, lt=1)] = 0.95
    """Muon's."""
    table_rate: Annotated[float, Gt(0)] = 1.0
    """A table of tokens that is not also the output learns this many times as fast, undecayed."""

    @property
    def moments(self) -> int:
        """Roughly how many numbers it keeps for each parameter."""
        return {"adamw": 2, "adafactor": 0, "muon": 1}[self.name]


@dataclass(frozen=True)
class ScheduleSettings:
    shape: Literal["linear", "cosine", "inverse_sqrt", "constant"] = "linear"
    """How the learning rate falls."""
    warmup: Fraction = 0.05
    """Share of the steps over which it rises to its peak."""
    decay: Fraction = 0.4
    """Share of the steps, at the end, over which linear and cosine fall."""
    final: Fraction = 0.0
    """Where linear and cosine end, as a share of the peak."""


def make_schedule(settings: ScheduleSettings, peak: float, steps: int) -> optax.Schedule:
    """The learning rate of each step, counted from 0. No step is wasted on a rate of zero."""
    warmup = max(1, round(settings.warmup * steps))
    falling = max(1, min(round(settings.decay * steps), steps - warmup))
    start = steps - falling
    fall = {
        "linear": optax.linear_schedule(1.0, settings.final, falling),
        "cosine": optax.cosine_decay_schedule(1.0, falling, settings.final),
        "inverse_sqrt": lambda late: jnp.sqrt(warmup / jnp.maximum(start + late + 1, warmup)),
        "constant": lambda late: 1.0,
    }[settings.shape]

    def schedule(step: Any) -> Any:
        late = step - start if settings.shape == "inverse_sqrt" else jnp.maximum(step - start, 0)
        return peak * jnp.minimum((step + 1) / warmup, 1.0) * fall(late)

    return schedule


def _by_path(pattern: str, chosen: Any, otherwise: Any) -> Any:
    return partial(map_with_path, lambda path, _: first_match([(pattern, chosen)], path, otherwise))


def make_optimizer(
    settings: OptimizerSettings, compute: Compute = Compute()
) -> optax.GradientTransformation:
    """Updates for a learning rate of 1.

    The step clips the gradients and applies the schedule, so the optimizer's state holds neither,
    and a resumed run is free to change its learning rate or its length.
    """
    optimizer = _named(settings, compute)
    if settings.relative:
        optimizer = optax.chain(optimizer, optax.scale_by_param_block_rms())
    if settings.table_rate != 1:
        faster = optax.stateless_with_tree_map(partial(_faster, settings.table_rate))
        optimizer = optax.chain(optimizer, optax.masked(faster, _hurried))
    return optimizer


def _faster(rate: float, update: Any, table: Any) -> Any:
    """The rate suits values of about 1. It would wipe out the small ones of an imported table."""
    return update * (1 + (rate - 1) * jnp.minimum(jnp.square(table).mean(), 1))


def _hurried(params: Any) -> Any:
    """Marks the table of tokens, if the output has another."""
    untied = any(jax.tree.leaves(_by_path("output_table$", True, False)(params)))
    return _by_path("token_table$", untied, False)(params)


def _named(settings: OptimizerSettings, compute: Compute) -> optax.GradientTransformation:
    def decayed(params: Any) -> Any:
        matrices = _by_path("(kernel|table)$", True, False)(params)
        if settings.table_rate == 1:
            return matrices
        return jax.tree.map(lambda matrix, fast: matrix and not fast, matrices, _hurried(params))

    decay = settings.weight_decay
    adamw = optax.adamw(1.0, settings.beta1, settings.beta2, weight_decay=decay, mask=decayed)
    if settings.name == "adamw":
        return adamw
    if settings.name == "adafactor":
        # Scaling by each parameter's size is `relative`, which any optimizer can have.
        return optax.adafactor(
            1.0,
            multiply_by_parameter_scale=False,
            weight_decay_rate=decay,
            weight_decay_mask=decayed,
        )
    matrices = muon(settings.momentum, decay, compute)
    labels = _by_path(BLOCK_KERNELS, "muon", "adamw")
    return optax.partition({"muon": matrices, "adamw": adamw}, labels)
