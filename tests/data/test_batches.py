import os
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.data import stream as stream_module
from pretrain.data.batches import TrainingRows, Windows
from pretrain.data.packing import document_layout
from pretrain.data.stream import TokenStream
from pretrain.errors import UserError

END = 1
PROPERTY = settings(deadline=None, derandomize=True, database=None)


@pytest.mark.parametrize("vocab_size", [2**16, 2**16 + 1])
def test_a_stream_reads_alike_in_any_number_of_shards(make_stream, monkeypatch, vocab_size):
    tokens = np.arange(vocab_size - 50, vocab_size)
    whole = make_stream(tokens, vocab_size)
    monkeypatch.setattr(stream_module, "SHARD_TOKENS", 7)
    sharded = make_stream(tokens, vocab_size)
    assert (len(whole.shards), len(sharded.shards)) == (1, 8)
    assert sharded.digest == whole.digest != make_stream(tokens[::-1], vocab_size).digest
    for start in range(51):
        for stop in range(start, 51):
            assert sharded.read(start, stop).tolist() == tokens[start:stop].tolist()
    with pytest.raises(IndexError):
        sharded.read(49, 51)


def test_thousands_of_shards_keep_no_file_open(make_stream):
    stream = TokenStream.join([make_stream([5, 6])] * 3000)
    before = len(os.listdir("/dev/fd"))  # noqa: PTH208
    assert stream.read(0, 6000).tolist() == [5, 6] * 3000
    assert len(os.listdir("/dev/fd")) <= before  # noqa: PTH208


def test_a_shard_that_shrinks_while_open_is_an_error(make_stream):
    stream = make_stream(range(100))
    os.truncate(stream.shards[0].path, 100)
    with pytest.raises(UserError, match="cut short"):
        stream.read(40, 60)


@pytest.mark.quick
def test_offsets_beyond_32_bits(tmp_path):
    size, length = 2**31 + 5, 8
    for name in "abc":
        with (tmp_path / name).open("wb") as file:
            file.write(np.full(2, ord(name), "<u2").tobytes())
            file.seek(2 * (size - 2))
            file.write(np.full(2, ord(name.upper()), "<u2").tobytes())
    entry = {"dtype": "<u2", "documents": 1, "text_bytes": 0, "digest": ""}
    stream = TokenStream.open(tmp_path, entry | {"shards": [[name, size] for name in "abc"]})
    assert len(stream) == 3 * size
    assert bytes(stream.read(2 * size - 3, 2 * size + 3).tolist()) == b"\0BBcc\0"

    windows = Windows(stream, length, END)
    assert windows[np.int32(len(windows) - 1)].tolist() == [0] * 6 + [ord("C")] * 2 + [-1]
    rows = TrainingRows([stream], 1, END, seed=0)
    assert rows.read(range(10**13, 10**13 + 4)).shape == (4, 2)
    places = [rows.locate(index)[1] for index in range(2**32, 2**32 + 3000)]
    assert len(set(places)) == 3000
    assert all(900 < count < 1100 for count in np.bincount(np.array(places) // size, minlength=3))


@pytest.mark.quick
@pytest.mark.parametrize("size", [1, 7, 8, 9, 16, 17])
def test_every_token_is_a_target_once(make_stream, size):
    tokens = list(range(10, 10 + size))
    rows = np.stack(list(Windows(make_stream(tokens), 8, END)))
    assert rows.dtype == np.int32
    assert rows[:, 1:].ravel().tolist() == tokens + [-1] * (-size % 8)
    assert rows[:, 0].tolist() == [END, *rows[:-1, -1]]


@PROPERTY
@given(sizes=st.lists(st.integers(1, 70), min_size=1, max_size=3), seed=st.integers())
def test_each_epoch_covers_every_window_once(make_stream, sizes, seed):
    parts = [range(100 * number, 100 * number + size) for number, size in enumerate(sizes)]
    rows = TrainingRows([make_stream(part) for part in parts], 1, END, seed=seed)
    epoch = rows.rows_per_epoch
    for start in (0, epoch, 10**12 * epoch):
        targets = rows.read(range(start, start + epoch))[:, 1]
        assert sorted(targets) == [token for part in parts for token in part]


def test_orders_are_well_mixed_and_differ_by_epoch_and_seed(make_stream):
    stream = make_stream(range(5000))
    first, second = TrainingRows([stream], 1, END, seed=0).read(range(10_000))[:, 1].reshape(2, -1)
    other = TrainingRows([stream], 1, END, seed=1).read(range(5000))[:, 1]
    orders = [np.arange(5000), first, second, other, np.roll(first, 1)]
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.06


@pytest.mark.quick
@pytest.mark.parametrize("hosts", [2, 4])
def test_hosts_rows_are_disjoint_and_make_up_the_batches(make_stream, hosts):
    stream, batch = make_stream(range(10, 490)), 8
    readers = [TrainingRows([stream], 4, END, seed=3) for _ in range(hosts)]
    share = batch // hosts
    pieces = [
        reader.read(range(step * batch + host * share, step * batch + (host + 1) * share))
        for step in range(15)
        for host, reader in enumerate(readers)
    ]
    assert np.array_equal(np.concatenate(pieces), readers[0].read(range(120)))
    assert sorted(np.concatenate(pieces)[:, 1:].ravel()) == list(range(10, 490))


@pytest.mark.parametrize("start", [0, 10**17])
def test_weights_set_the_shares_and_sources_repeat_in_new_orders(make_stream, start):
    streams = [make_stream(range(100 * number, 100 * number + 20)) for number in range(4)]
    rows = TrainingRows(streams, 1, END, seed=0, weights=[0.1, 0.7, 0.2, 0])
    targets = rows.read(range(start, start + 200))[:, 1]
    assert Counter(targets // 100) == {0: 20, 1: 140, 2: 40}
    assert Counter(targets[:10] // 100) == {0: 1, 1: 7, 2: 2}
    passes = targets[targets // 100 == 1].reshape(7, 20)
    assert (np.sort(passes) == np.arange(100, 120)).all()
    assert len(np.unique(passes, axis=0)) == 7


@pytest.mark.parametrize("weights", [[1], [1, -1], [0, 0], [1, np.nan], [1, np.inf]])
def test_bad_weights_are_refused(make_stream, weights):
    with pytest.raises(UserError, match="--weights"):
        TrainingRows([make_stream([5])] * 2, 1, END, seed=0, weights=weights)


def test_an_empty_source_is_passed_over_unless_it_has_weight(make_stream):
    streams = [make_stream([]), make_stream([5])]
    assert TrainingRows(streams, 1, END, seed=0).read(range(2)).tolist() == [[END, 5]] * 2
    with pytest.raises(UserError, match="source 1"):
        TrainingRows(streams, 1, END, seed=0, weights=[1, 1])


@pytest.mark.quick
def test_an_end_token_opens_a_segment():
    tokens = np.array([[7, 8, END, 9, END, END, 5], [END, 4, 4, END, -1, -1, -1], [-1] * 7])
    segments, positions = document_layout(tokens, END)
    assert segments.tolist() == [[1, 1, 2, 2, 3, 4, 4], [1, 1, 1, 2, 0, 0, 0], [0] * 7]
    assert positions.tolist() == [[0, 1, 0, 1, 0, 0, 1], [0, 1, 2, 0, 0, 0, 0], [0] * 7]
    assert segments.dtype == positions.dtype == np.int32


def test_the_data_layer_does_not_import_jax():
    script = "import sys, pretrain.data.corpus, pretrain.data.batches; print('jax' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
