"""Packing, masking and span corruption keep their promises for any row."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.data.kernels.random import create_states
from pretrain.data.masking import Masker, MaskingSettings
from pretrain.data.packing import PADDING, document_layout, find_documents
from pretrain.data.pairs import Framer
from pretrain.data.spans import Corrupter, SpanSettings
from pretrain.data.vocabulary import RESERVED

END = 1
PROPERTY = settings(deadline=None, derandomize=True, database=None, max_examples=40)
TEXTS = st.lists(
    st.lists(st.integers(RESERVED, 1199), min_size=1, max_size=20), min_size=1, max_size=5
)
STATES = st.integers(0, 2**32).map(lambda number: create_states(0, [number]))


def window_of(texts, padding=0):
    tokens = [token for text in texts for token in [*text, END]]
    return np.array(tokens + [PADDING] * padding, np.int32)


def by_segment(tokens, segments):
    return [tokens[segments == number].tolist() for number in range(1, segments.max() + 1)]


@PROPERTY
@given(texts=TEXTS, padding=st.integers(0, 3))
def test_a_window_comes_apart_into_its_documents(texts, padding):
    window = window_of(texts, padding)
    bounds, offsets = find_documents(np.stack([window, np.full_like(window, END), window]), END)
    assert [window[start:stop].tolist() for start, stop in bounds] == texts * 2
    assert offsets.tolist() == [0, len(texts), len(texts), 2 * len(texts)]
    (segments,), (positions,) = document_layout(window[None], END)
    parts = [texts[0], *([END, *text] for text in texts[1:]), [END]]
    assert by_segment(window, segments) == parts
    assert by_segment(positions, segments) == [list(range(len(part))) for part in parts]
    assert not segments[window == PADDING].any()


@PROPERTY
@given(texts=TEXTS, spare=st.integers(0, 8), states=STATES)
def test_a_frame_loses_no_token_however_little_room_it_has(tokenizer, texts, spare, states):
    window = window_of(texts)
    row = Framer(tokenizer, len(window) + spare, "none").frame(window[None], states, None, 1)
    framed = by_segment(row.tokens[0], row.segments[0])
    assert [text[0] for text in framed] == [tokenizer.cls_id] * len(texts)
    assert [[token for token in text[1:] if token != tokenizer.sep_id] for text in framed] == texts


@PROPERTY
@given(
    texts=TEXTS,
    padding=st.integers(0, 9),
    rate=st.floats(0.01, 1),
    unit=st.sampled_from(["token", "word", "span"]),
    states=STATES,
)
def test_masking_changes_only_its_targets_and_keeps_to_its_budget(
    tokenizer, texts, padding, rate, unit, states
):
    tokens, masker = window_of(texts, padding), Masker(tokenizer, MaskingSettings(rate, unit))
    shown, places, targets, scored, hidden = (each[0] for each in masker(tokens[None], states))
    chosen = np.isin(np.arange(len(tokens)), places[scored])
    assert (shown == tokens)[~chosen].all()
    assert targets[scored].tolist() == tokens[chosen].tolist()
    assert (targets[scored] >= RESERVED).all()
    assert (hidden == (shown[places] == tokenizer.mask_id)).all()
    assert set(shown[chosen]) & set(tokenizer.special_ids) <= {tokenizer.mask_id}
    budget = min(max(round(rate * (len(tokens) - padding)), 1), sum(map(len, texts)))
    if unit == "word":
        assert chosen.sum() <= budget
        assert (chosen[1:] == chosen[:-1])[~masker.find_words(tokens[None])[0, 1:]].all()
    else:
        assert chosen.sum() == budget


@PROPERTY
@given(texts=TEXTS, rate=st.floats(0.01, 0.9), mean=st.floats(1, 8), states=STATES)
def test_corrupted_spans_splice_back_into_their_texts(tokenizer, texts, rate, mean, states):
    window, sentinels = window_of(texts), tokenizer.sentinel_ids
    corrupter = Corrupter(tokenizer, 2 * len(window), SpanSettings(rate, mean))
    inputs, targets = (by_segment(*side[0]) for side in corrupter.corrupt(window[None], states))
    for text, shown, target in zip(texts, inputs, targets, strict=True):
        assert shown.pop() == target.pop() == END
        starts = [place for place, token in enumerate(target) if token in sentinels]
        spans = {span[0]: span[1:].tolist() for span in np.split(np.array(target), starts)[1:]}
        assert list(spans) == list(sentinels[: len(spans)])
        assert all(spans.values())
        assert [token for each in shown for token in spans.get(each, [each])] == text
