"""Framing, windows and packing: nothing is lost, repeated or mixed up."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from pretrain.data.framing import Frame, windows
from pretrain.data.items import Item, best_fit, collate
from pretrain.data.labelled import Example
from pretrain.data.strata import Strata
from pretrain.tasks.examples import in_groups

pytestmark = pytest.mark.quick
seeded = settings(derandomize=True, deadline=None, max_examples=30)


@seeded
@given(st.integers(0, 400), st.integers(1, 90), st.none() | st.integers(1, 200))
def test_each_token_belongs_to_exactly_one_window(count, room, stride):
    found = windows(count, room, stride)
    assert all(0 <= start <= stop <= min(start + room, count) for start, stop, _ in found)
    owned = np.concatenate([start + np.flatnonzero(owns) for start, _, owns in found])
    assert owned.tolist() == list(range(count))


def test_a_stride_longer_than_the_room_skips_nothing():
    assert [stop - start for start, stop, _ in windows(157, 114, 128)] == [114, 43]


@seeded
@given(st.integers(0, 30), st.integers(0, 30))
def test_a_pair_is_cut_as_bert_cut_it(first, second):
    frame = Frame("bert", (1,), (2,), (2,), 20, 0)
    framed, was_cut = frame.cut_to_fit(np.full(first, 7), np.full(second, 8))
    assert was_cut == (first + second > 17)
    while first + second > 17:
        first, second = (first - 1, second) if first > second else (first, second - 1)
    assert framed.tokens.tolist() == [1, *[7] * first, 2, *[8] * second, 2]
    assert framed.types.tolist() == [0] * (first + 2) + [1] * (second + 1)


@seeded
@given(st.lists(st.integers(1, 40), max_size=60), st.integers(1, 6))
def test_best_fit_places_each_once_within_both_limits(lengths, slots):
    rows = best_fit(lengths, 40, slots)
    assert sorted(n for row in rows for n in row) == list(range(len(lengths)))
    assert all(len(row) <= slots and sum(lengths[n] for n in row) <= 40 for row in rows)


def numbered_items(lengths, targets=None):
    return [
        Item(
            {"tokens": np.full(length, number + 1)},
            {"labels": np.array(number + 1)},
            {"targets": np.full(targets[number], number + 1)} if targets else {},
        ).compact()
        for number, length in enumerate(lengths)
    ]


@seeded
@given(
    st.lists(
        arrays(
            st.sampled_from(["i4", "i1", "?", "f4"]),
            array_shapes(min_dims=0, min_side=0, max_side=3),
        ),
        max_size=3,
    )
)
def test_a_compact_item_has_the_same_arrays(found):
    named = {str(number): array for number, array in enumerate(found)}
    item = Item(named, named, named, "note").compact().compact()
    for part in item[:3]:
        assert list(part) == list(named)
        for name, array in named.items():
            np.testing.assert_array_equal(part[name], array, strict=True)
    assert item.note == "note"


@seeded
@given(st.lists(st.sampled_from([0, 1, 2**17, 2**20]), max_size=12), st.sampled_from([0, 4096]))
def test_groups_keep_the_order_and_are_bounded_in_count_and_in_length(lengths, more):
    examples = [Example(str(n), "a" * length) for n, length in enumerate(lengths)]
    examples += [Example("")] * more
    groups = list(in_groups(examples))
    assert [example for group in groups for example in group] == examples
    assert all(0 < len(g) <= 4096 and sum(len(e.text) for e in g[:-1]) < 2**19 for g in groups)


@seeded
@given(
    st.lists(st.tuples(st.integers(1, 50), st.integers(1, 50)), min_size=1, max_size=70),
    st.integers(1, 20),
)
def test_each_epoch_has_every_item_once_and_whole(sizes, batch_size):
    strata = Strata(
        numbered_items(*zip(*sizes, strict=True)), batch_size, seed=1, multiple=8, limit=50
    )
    for epoch in range(2):
        seen = {}
        for number in range(strata.batches):
            batch = collate(strata.batch(epoch * strata.batches + number))
            assert 0 < batch["present"].sum() <= batch_size
            for row, slot in zip(*np.nonzero(batch["present"]), strict=True):
                label, own = batch["labels"][row, slot], batch["segments"][row] == slot + 1
                target = batch["targets"][row, batch["target_segments"][row] == slot + 1]
                assert label not in seen
                assert {*batch["tokens"][row, own], *target} == {label}
                assert batch["positions"][row, own].tolist() == list(range(own.sum()))
                seen[label] = (own.sum(), len(target))
        assert [seen[label + 1] for label in range(len(sizes))] == sizes


def test_lengths_with_a_long_tail_need_few_shapes_and_little_padding():
    lengths = np.random.default_rng(0).lognormal(3.2, 0.7, 12_000).astype(int).clip(3, 512)
    strata = Strata(numbered_items(lengths), 32, seed=0, multiple=8, limit=512)
    batches = [strata.batch(number) for number in range(strata.batches)]
    shapes = [(len(rows), rows[0].shape.length) for rows in batches]
    assert len(set(shapes)) <= 3
    assert lengths.sum() / np.prod(shapes, 1).sum() > 0.75

    def labels(rows):
        return {int(item.whole["labels"]) for row in rows for item in row.items}

    assert labels(strata.batch(0)) != labels(strata.batch(strata.batches))
