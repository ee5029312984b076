"""Continues prompts in batches, with a key/value cache."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from pretrain.data.items import power_of_two
from pretrain.decoding.search import NOTHING, Decoder, Sampling, beam_search, choose, draw
from pretrain.errors import UserError
from pretrain.machine import usable_memory
from pretrain.models.gpt import CausalModel
from pretrain.models.mask import Mask
from pretrain.models.stack import unstack_layers
from pretrain.models.t5 import T5
from pretrain.training.task import Params

_ANY_LENGTH = 2**30
_NO_TOKEN = NOTHING - 1


def continue_ids(
    model: CausalModel | T5,
    params: Params,
    prompts: Sequence[Sequence[int]],
    sampling: Sampling,
    end_id: int | None,
    never: Sequence[int] = (),
    start_id: int = 0,
    both_ways: bool = False,
) -> list[list[int]]:
    """What follows each prompt, up to `end_id` and without it. No prompt affects another.

    A text that outgrows the model's positions goes on from its latest half window. An
    encoder-decoder reads the prompt, and writes from `start_id`. A prefix language model reads it
    `both_ways`.
    """
    budget, end_id = sampling.max_new_tokens, _NO_TOKEN if end_id is None else end_id
    window = model.max_length if isinstance(model, CausalModel) else _ANY_LENGTH
    allowed = np.ones(model.vocab_size, bool)
    allowed[list(never)] = False
    added: list[list[int]] = [[] for _ in prompts]
    contexts = {number: list(prompt[-window:]) for number, prompt in enumerate(prompts) if budget}
    if not contexts:
        return added
    rows = min(sampling.batch_size, power_of_two(len(prompts)))
    rows = min(rows, _rows_that_fit(model, sampling, list(map(len, contexts.values())), window))
    fixed = replace(sampling, max_new_tokens=0, seed=0, batch_size=1)  # What is compiled in.
    while contexts:
        # Contexts of like length share a batch, and shapes are rounded so that few are compiled.
        chosen = sorted(contexts, key=lambda number: len(contexts[number]))[:rows]
        longest = min(power_of_two(max(len(contexts[chosen[-1]]), 16)), window)
        tokens = np.zeros((rows, longest), np.int32)
        lengths, limits, numbers, done = np.zeros((4, rows), np.int32)
        for row, number in enumerate(chosen):
            context = contexts.pop(number)
            tokens[row, -len(context) :], lengths[row] = context, len(context)
            numbers[row], done[row] = number, len(added[number])
            limits[row] = min(budget - len(added[number]), window + 1 - len(context))
        most = min(power_of_two(int(limits.max())), window)
        draws = (np.uint32(sampling.seed), numbers, done)
        results = np.asarray(
            _decode(
                model,
                most,
                fixed,
                end_id,
                start_id,
                params,
                tokens,
                lengths,
                limits,
                allowed,
                draws,
                both_ways,
            )
        )
        for row, number in enumerate(chosen):
            new = results[row, : limits[row]].tolist()
            added[number] += new[: new.index(end_id)] if end_id in new else new
            if end_id not in new and len(added[number]) < budget:
                contexts[number] = [*prompts[number], *added[number]][-max(window // 2, 1) :]
    return added


def _rows_that_fit(
    model: CausalModel | T5, sampling: Sampling, lengths: list[int], window: int
) -> int:
    """How many prompts to take at a time. Room for a whole text is set aside before it starts."""
    longest, new = max(lengths), min(sampling.max_new_tokens, window + 1 - min(lengths))
    slots = power_of_two(new) if isinstance(model, T5) else longest + min(power_of_two(new), window)
    caches = jax.eval_shape(lambda: [(c.keys, c.values) for c in model.empty_caches(1, 1)])
    slot = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(caches))
    scores = 4 * (model.config.heads * longest**2 + model.vocab_size)
    copies = min(sampling.beams, 2)  # Beams change places by copying their caches.
    needed = sampling.beams * (copies * slots * slot + scores)
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit") or usable_memory()
    if needed > memory:
        raise UserError(
            f"Writing {new:,} tokens after {longest:,}, with {sampling.beams:,} beam(s), needs"
            f" {needed // 2**20:,} MiB, and the device has {memory // 2**20:,}."
            " Lower --max-new-tokens or --beams, or shorten the prompt."
        )
    return max(memory // (2 * needed), 1)


@partial(jax.jit, static_argnums=(0, 1, 2, 3, 4, 11))
def _decode(
    model: CausalModel | T5,
    most: int,
    sampling: Sampling,
    end_id: int,
    start_id: int,
    params: Params,
    tokens: Array,
    lengths: Array,
    limits: Array,
    allowed: Array,
    draws: tuple[Array, Array, Array],
    both_ways: bool = False,
) -> Array:
    """`[rows, most]` tokens after `tokens [rows, length]`, which are padded on the left."""
    bound = model.bind({"params": unstack_layers(params)})
    tokens, lengths = tokens.repeat(sampling.beams, 0), lengths.repeat(sampling.beams)
    if isinstance(bound, CausalModel):
        decoder = _after_prompt(bound, tokens, lengths, most, both_ways)
    else:
        decoder = _after_encoding(bound, tokens, lengths, most, start_id)
    if sampling.beams > 1:
        return beam_search(decoder, sampling.beams, allowed, limits, most, end_id)

    def pick(logits: Array, count: Array) -> Array:
        (seed, numbers, done), fold = draws, jax.random.fold_in
        keys = jax.vmap(lambda n, t: fold(fold(jax.random.key(seed), n), t))(numbers, done + count)
        logits = jnp.where(allowed, logits, -jnp.inf)
        return choose(logits, keys, sampling.temperature, sampling.top_k, sampling.top_p)

    return draw(decoder, pick, limits, most, end_id)


def _after_prompt(
    model: CausalModel, tokens: Array, lengths: Array, most: int, both_ways: bool = False
) -> Decoder:
    rows, length = tokens.shape
    slots = jnp.broadcast_to(jnp.arange(length + most), (rows, length + most))
    positions = slots - (length - lengths)[:, None]
    segments = (positions >= 0).astype(jnp.int32)
    ranks = jnp.maximum(slots, length - 1) if both_ways else slots

    def read(tokens: Array, caches: Any) -> tuple[Array, Any]:
        def here(array: Array) -> Array:
            return jax.lax.dynamic_slice_in_dim(array, caches[0].used, tokens.shape[1], axis=1)

        mask = Mask(here(segments), segments, here(ranks), ranks)
        hidden, caches = model(tokens, here(positions).clip(0, model.max_length - 1), mask, caches)
        return model.logits(hidden[:, -1]), caches

    first = read(tokens, model.empty_caches(rows, length + most))
    return Decoder(*first, lambda token, caches: read(token[:, None], caches))


def _after_encoding(model: T5, tokens: Array, lengths: Array, most: int, start_id: int) -> Decoder:
    rows, length = tokens.shape
    segments = (jnp.arange(length) >= length - lengths[:, None]).astype(jnp.int32)
    encoded, ones = model(tokens, segments), jnp.ones((rows, most), jnp.int32)

    def advance(token: Array, caches: Any) -> tuple[Array, Any]:
        mask = Mask(ones[:, :1], ones, ones[:, :1] * caches[0].used, ones * jnp.arange(most))
        hidden, caches = model.decode(token[:, None], mask, encoded, segments, caches)
        return model.logits(hidden[:, 0]), caches

    return Decoder(*advance(jnp.full(rows, start_id), model.empty_caches(rows, most)), advance)
