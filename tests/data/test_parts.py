"""`prepare` in parts gives the corpus of one process, on a disk and in a bucket."""

import subprocess
import sys

import pytest

import pretrain
from pretrain.data import parts, store, stream
from pretrain.data.corpus import load_corpus
from pretrain.data.parts import Part
from pretrain.errors import UserError
from pretrain.files import remove, write_atomically

SETTINGS = {"vocab_size": 500, "held_out": 0.1}
PREPARE = f"""
import sys, pretrain
pretrain.prepare(*sys.argv[1:3], part=sys.argv[3], parts=3, **{SETTINGS})
"""


@pytest.fixture
def texts(write_jsonl, sentences):
    files = [write_jsonl(f"texts/{n}.jsonl", sentences(20 + 15 * n, seed=n)) for n in range(7)]
    write_jsonl("texts/3-empty.jsonl", [])
    return files[0].parent


@pytest.fixture(params=["disk", "bucket"])
def out(request, tmp_path, bucket):
    return (tmp_path if request.param == "disk" else bucket) / "corpus"


def content(corpus):
    streams = [*corpus.train, corpus.valid]
    return corpus.tokenizer.digest, [
        (each.digest, each.documents, each.text_bytes, each.read(0, len(each)).tolist())
        for each in streams
    ]


def shards(out):
    builds = [path for path in out.iterdir() if path.name.startswith("tokens-")]
    return {file for build in builds for file in build.iterdir() if file.suffix == ".bin"}


@pytest.mark.parametrize(("order", "own_valid"), [([2, 0, 1], False), (range(11), True)])
def test_parts_in_any_order_give_the_corpus_of_one_process(
    texts, out, write_jsonl, sentences, monkeypatch, order, own_valid
):
    sources = [texts, write_jsonl("more.jsonl", sentences(60, seed=9))]
    settings = {**SETTINGS, "valid": [texts / "2.jsonl"] if own_valid else []}
    expected = content(load_corpus(sources, **settings))
    monkeypatch.setattr(stream, "SHARD_TOKENS", 5000)
    *early, last = (
        pretrain.prepare(sources, out, part=n, parts=len(order), **settings) for n in order
    )
    assert early == [None] * len(early)
    assert content(last) == content(load_corpus(out, vocab_size=0)) == expected


def test_work_is_done_once_and_only_a_damaged_part_again(texts, out, monkeypatch):
    def prepare(part):
        return pretrain.prepare(texts, out, part=part, parts=2, **SETTINGS)

    expected = content(load_corpus(texts, **SETTINGS))
    prepare(0)
    first = shards(out)
    with pytest.raises(UserError, match="has not finished"):
        load_corpus(out, vocab_size=0)
    monkeypatch.setattr("pretrain.data.job.train_tokenizer", None)
    assert prepare(0) is None
    assert shards(out) == first

    write_atomically(min(first).with_name("part1-killed-train0-00000.bin"), b"half")
    corpus = prepare(1)
    assert shards(out) == {each.path for each in [*corpus.train[0].shards, *corpus.valid.shards]}
    remove(max(shards(out)))
    with pytest.raises(UserError, match=r"Part 1 .* is damaged"):
        prepare(0)
    assert content(prepare(1)) == expected
    assert first < shards(out)


def test_parts_of_other_text_never_count(texts, out, write_jsonl, sentences, caplog):
    pretrain.prepare(texts, out, part=0, parts=2, **SETTINGS)
    write_jsonl("texts/0.jsonl", sentences(20, seed=8))
    assert pretrain.prepare(texts, out, part=1, parts=2, **SETTINGS) is None
    assert "do not count" in caplog.text
    corpus = pretrain.prepare(texts, out, part=0, parts=2, **SETTINGS)
    assert content(corpus) == content(load_corpus(texts, **SETTINGS))
    assert len({file.parent for file in shards(out)}) == 1


def test_the_first_plan_is_every_parts(out, tokenizer):
    build = store.shared_build(out, "0" * 16)

    def overtaken():
        parts.shared_plan(build, lambda: (tokenizer, parts.Split(1)))
        return tokenizer, parts.Split(2)

    assert parts.shared_plan(build, overtaken)[1] == parts.Split(1)


def test_parts_at_once_in_processes_of_their_own(texts, out):
    processes = [subprocess.Popen([sys.executable, "-c", PREPARE, texts, out, n]) for n in "012"]
    assert [process.wait() for process in processes] == [0, 0, 0]
    assert content(load_corpus(out, vocab_size=0)) == content(load_corpus(texts, **SETTINGS))


@pytest.mark.slow
@pytest.mark.parametrize("is_last", [False, True])
def test_a_part_killed_at_any_write_is_simply_run_again(texts, tmp_path, killed, is_last):
    expected, others = content(load_corpus(texts, **SETTINGS)), tmp_path / "others"
    for part in (0, 2):
        pretrain.prepare(texts, others, part=part, parts=3, **SETTINGS)
    for out in killed(texts, others if is_last else None, part=1, parts=3, **SETTINGS):
        for part in (1,) if is_last else (0, 1, 2):
            pretrain.prepare(texts, out, part=part, parts=3, **SETTINGS)
        assert content(load_corpus(out, vocab_size=0)) == expected


@pytest.mark.parametrize(
    ("array", "step", "flags", "expected"),
    [
        (None, None, (None, None), Part(0, 1)),
        (None, (2, 4), (None, None), Part(2, 4)),
        (None, (2, 4), (None, 1), Part(0, 1)),
        (None, (2, 4), (5, 8), Part(5, 8)),
        ((3, 0, 7, 8), None, (None, None), Part(3, 8)),
        ((8, 1, 8, 8), None, (None, None), Part(0, 8)),
        ((5, 3, 5, 2), None, (None, 8), Part(5, 8)),
        ((1, 0, 2, 3), (1, 2), (None, None), Part(3, 6)),
        ((5, 5, 5, 1), None, (None, None), "give the number of all"),
        (None, (2, 4), (None, 8), "srun has started 4"),
        (None, None, (None, 8), "both --part and --parts"),
        (None, None, (0, None), "both --part and --parts"),
        (None, None, (8, 8), "from 0 to 7"),
    ],
)
def test_a_part_is_found_from_flags_or_slurm(monkeypatch, array, step, flags, expected):
    for name, value in zip(("ID", "MIN", "MAX", "COUNT"), array or (), strict=False):
        monkeypatch.setenv(f"SLURM_ARRAY_TASK_{name}", str(value))
    for name, value in zip(("PROCID", "STEP_NUM_TASKS"), step or (), strict=False):
        monkeypatch.setenv(f"SLURM_{name}", str(value))
    if isinstance(expected, Part):
        assert Part.find(*flags) == expected
    else:
        with pytest.raises(UserError, match=expected):
            Part.find(*flags)
