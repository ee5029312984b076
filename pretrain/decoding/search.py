"""Picks tokens one after another, by drawing or by beam search, from any model's logits."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
from annotated_types import Ge, Gt, Interval
from jax import Array

from pretrain.models.layers import Cache

NOTHING = -1
"""Fills a result beyond the last token that was picked."""


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: Annotated[int, Ge(0)] = 100
    """Most tokens to add. The end of a document stops it sooner."""
    temperature: Annotated[float, Ge(0)] = 0.8
    """0 always takes the likeliest token."""
    top_k: Annotated[int, Ge(0)] = 0
    """Draw from only this many of the likeliest tokens; 0 is all."""
    top_p: Annotated[float, Interval(gt=0, le=1)] = 1.0
    """Draw from the fewest likeliest tokens whose probabilities add up to this."""
    beams: Annotated[int, Gt(0)] = 1
    """Above 1, search for the text with the best mean log-probability, rather than draw."""
    seed: Annotated[int, Interval(ge=0, lt=2**32)] = 0
    """The same seed gives the same text."""
    batch_size: Annotated[int, Gt(0)] = 32
    """Prompts continued at one time."""


class Decoder(NamedTuple):
    """A model that has read its prompts."""

    logits: Array
    """`[rows, vocabulary]`, for the first new token."""
    caches: list[Cache]
    advance: Callable[[Array, list[Cache]], tuple[Array, list[Cache]]]
    """Takes one token for each row, and gives the logits of the next."""


def draw(
    decoder: Decoder, pick: Callable[[Array, Array], Array], limits: Array, most: int, end_id: int
) -> Array:
    """`[rows, most]` tokens. `pick` is given the logits and how many tokens came before."""

    def unfinished(carry: Any) -> Array:
        count, results, _ = carry
        return ((count < limits) & (results != end_id).all(axis=1)).any()

    def extend(carry: Any) -> Any:
        count, results, caches = carry
        logits, caches = decoder.advance(results[:, count - 1], caches)
        return count + 1, results.at[:, count].set(pick(logits, count)), caches

    results = (
        jnp.full((len(limits), most), NOTHING).at[:, 0].set(pick(decoder.logits, jnp.int32(0)))
    )
    return jax.lax.while_loop(unfinished, extend, (jnp.int32(1), results, decoder.caches))[1]


class _Beams(NamedTuple):
    texts: Array
    """`[prompts, beams, most]`, best first."""
    scores: Array

    def best(self, count: int) -> tuple["_Beams", Array]:
        scores, order = jax.lax.top_k(self.scores, count)
        return _Beams(jnp.take_along_axis(self.texts, order[..., None], 1), scores), order


def beam_search(
    decoder: Decoder, beams: int, allowed: Array, limits: Array, most: int, end_id: int
) -> Array:
    """`[prompts, most]` tokens. The decoder has `beams` neighbouring rows for each prompt.

    A prompt is done when `beams` texts have ended, and no other does as well for its length.
    """
    prompts = len(limits)

    def extend(
        count: Array, live: _Beams, ended: _Beams, done: Array, logits: Array, caches: Any
    ) -> Any:
        chances = jnp.where(allowed, jax.nn.log_softmax(logits), -jnp.inf)
        totals = live.scores[..., None] + chances.reshape(prompts, beams, -1)
        # At most one continuation of each beam ends it, so twice as many leave enough alive.
        scores, flat = jax.lax.top_k(totals.reshape(prompts, -1), 2 * beams)
        parents, tokens = jnp.divmod(flat, logits.shape[-1])
        texts = jnp.take_along_axis(live.texts, parents[..., None], 1).at[..., count].set(tokens)
        count += 1

        stops = (tokens == end_id) | (count >= limits)[:, None]
        counted = stops & (jnp.arange(2 * beams) < beams) & ~done[:, None]
        new = _Beams(texts, jnp.where(counted, scores / count, -jnp.inf))
        ended, _ = jax.tree.map(lambda *parts: jnp.concatenate(parts, 1), ended, new).best(beams)
        live, order = _Beams(texts, jnp.where(stops, -jnp.inf, scores)).best(beams)
        done |= live.scores[:, 0] / count <= ended.scores[:, -1]

        rows = (
            jnp.take_along_axis(parents, order, 1) + beams * jnp.arange(prompts)[:, None]
        ).ravel()
        caches = [c._replace(keys=c.keys[rows], values=c.values[rows]) for c in caches]
        return count, live, ended, done, caches

    def step(carry: Any) -> Any:
        count, live, ended, done, caches = carry
        latest = live.texts[..., count - 1].ravel()
        return extend(count, live, ended, done, *decoder.advance(latest, caches))

    none = _Beams(jnp.full((prompts, beams, most), NOTHING), jnp.full((prompts, beams), -jnp.inf))
    one = none._replace(scores=none.scores.at[:, 0].set(0))
    first = extend(jnp.int32(0), one, none, limits < 1, decoder.logits, decoder.caches)
    return jax.lax.while_loop(lambda carry: ~carry[3].all(), step, first)[2].texts[:, 0]


def choose(logits: Array, keys: Array, temperature: float, top_k: int, top_p: float) -> Array:
    """One token for each row of `logits [rows, vocabulary]`, with a random key for each."""
    # With the best at zero, no temperature overflows.
    logits -= logits.max(-1, keepdims=True)
    ids = jnp.broadcast_to(jnp.arange(logits.shape[-1]), logits.shape)
    if temperature == 0:
        # Unlike argmax, two plain reductions are vectorised on a CPU.
        return jnp.where(logits == 0, ids, ids.shape[-1] - 1).min(-1)
    logits /= max(temperature, 1e-30)
    if 0 < top_k < logits.shape[-1]:
        logits, ids = jax.lax.top_k(logits, top_k)
    if top_p < 1:
        logits = jnp.where(_nucleus(jax.nn.softmax(logits), top_p), logits, -jnp.inf)
    drawn = jax.vmap(jax.random.categorical)(keys, logits)
    return jnp.take_along_axis(ids, drawn[:, None], -1)[:, 0]


def _nucleus(chances: Array, mass: float) -> Array:
    """Marks the fewest likeliest tokens that hold `mass`, and any that tie with the last of them.

    Sorting a vocabulary takes ten times as long as the model. Positive floats are ordered like
    their bits, so the smallest chance that stays is found one bit at a time instead.
    """

    def try_bit(number: Array, floor: Array) -> Array:
        raised = floor | (1 << (29 - number))
        held = jnp.where(chances >= raised.view(jnp.float32), chances, 0).sum(-1, keepdims=True)
        return jnp.where(held >= mass, raised, floor)

    floor = jax.lax.fori_loop(0, 30, try_bit, jnp.zeros((len(chances), 1), jnp.int32))
    return (chances >= floor.view(jnp.float32)) & (chances > 0)
