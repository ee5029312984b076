import json
import os
import shutil
import subprocess
import sys

import pytest

from pretrain.data import build, long_records, store
from pretrain.data.corpus import load_corpus, load_text, prepare_corpus
from pretrain.data.settings import Reading
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError

SIZE = 500
PREPARE = """
import sys
from pretrain.data.corpus import prepare_corpus
print(prepare_corpus(*sys.argv[1:], vocab_size=500).train[0].shards[0].path)
"""


@pytest.fixture
def source(write_jsonl, sentences):
    return write_jsonl("text.jsonl", sentences(300))


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


def digests(corpus):
    return [corpus.tokenizer.digest, corpus.valid.digest, *(each.digest for each in corpus.train)]


def builds(folder):
    return list(folder.rglob("tokens-*"))


@pytest.mark.quick
def test_every_document_is_kept_whole_on_one_side(write_jsonl, sentences, documents_of, out):
    texts = [*sentences(1000), "</s> <pad>", "\n".join(sentences(1000, seed=1))]
    sources = [write_jsonl("a.jsonl", texts), write_jsonl("b.jsonl", texts[:500] * 2)]
    corpus = prepare_corpus(sources, out, vocab_size=SIZE, held_out=0.1)
    first, second, held = (
        documents_of(stream, corpus.tokenizer) for stream in (*corpus.train, corpus.valid)
    )
    assert sorted(first + second + held) == sorted(texts + texts[:500] * 2)
    assert not set(held) & set(first + second)
    assert 70 < len(set(held)) < 130
    assert corpus.valid.documents == len(held)
    assert corpus.valid.text_bytes == len("".join(held).encode())


@pytest.mark.parametrize("held_out", [1e-6, 0.01, 0.999999])
@pytest.mark.parametrize("name", ["20KB.txt", "20.jsonl"])
def test_a_small_corpus_has_both_parts(tmp_path, write_jsonl, sentences, tokenizer, name, held_out):
    write_jsonl("20.jsonl", sentences(20))
    (tmp_path / "20KB.txt").write_text("\n".join(sentences(250)), encoding="utf-8")
    corpus = load_corpus([tmp_path / name], tokenizer=tokenizer, vocab_size=0, held_out=held_out)
    smaller, larger = sorted([len(corpus.valid), len(corpus.train[0])])
    assert 0 < smaller < larger / 5
    assert (len(corpus.valid) == smaller) == (held_out < 0.5)


def test_impossible_splits_are_refused(write_jsonl, source):
    with pytest.raises(UserError, match=r"one distinct document.*--valid"):
        load_corpus([write_jsonl("same.jsonl", ["again"] * 9)], vocab_size=SIZE)
    with pytest.raises(UserError, match="--held-out"):
        load_corpus([source], vocab_size=SIZE, held_out=1)


def test_the_tokenizer_sees_all_training_text_and_no_other(source, documents_of, monkeypatch):
    seen, scan = [], build.scan_training_text
    monkeypatch.setattr(
        build, "scan_training_text", lambda *given: seen.extend(scan(*given)) or seen
    )
    corpus = load_corpus([source], vocab_size=SIZE, held_out=0.2)
    assert seen == documents_of(corpus.train[0], corpus.tokenizer)


def test_the_tokenizer_samples_late_files_and_sources(write_jsonl, sentences, monkeypatch):
    monkeypatch.setattr(build, "SCAN_CHARACTERS", 20_000)
    folder = write_jsonl("two/a.jsonl", sentences(500)).parent
    write_jsonl("two/b.jsonl", map(str.upper, sentences(500)))
    last = write_jsonl("c.jsonl", [f"привет {number}" for number in range(2000)])
    pieces = load_corpus([folder, last], vocab_size=900).tokenizer.pieces
    assert {"ba", "BA", "привет"} <= set(pieces)


def test_a_valid_file_in_the_training_folder_is_not_trained_on(
    write_jsonl, sentences, documents_of, tokenizer
):
    train, valid = sentences(30), sentences(5, seed=1)
    folder = write_jsonl("both/train.jsonl", train).parent
    held = write_jsonl("both/valid.jsonl", valid)
    corpus = load_corpus([folder], valid=[held], tokenizer=tokenizer, vocab_size=0)
    assert documents_of(corpus.train[0], tokenizer) == train
    assert documents_of(corpus.valid, tokenizer) == valid


def test_text_to_evaluate_has_every_byte(tmp_path, sentences, tokenizer, documents_of):
    content = "\n\n  " + "\n\n".join(sentences(2000)) + " \n\n"
    (tmp_path / "a.txt").write_text(content, encoding="utf-8")
    stream = load_text([tmp_path / "a.txt"], tokenizer, Reading())
    assert "".join(documents_of(stream, tokenizer)) == content
    assert stream.text_bytes == len(content.encode())


def test_cores_batches_and_paths_do_not_change_the_tokens(source, tmp_path, monkeypatch):
    expected = digests(load_corpus([source], vocab_size=SIZE, held_out=0.2))
    monkeypatch.setattr(build, "BATCH_BYTES", 500)
    for cores in (1, 5):
        monkeypatch.setattr(build, "count_usable_cores", lambda cores=cores: cores)
        copy = shutil.copy(source, tmp_path / f"{cores}.jsonl")
        assert digests(load_corpus([copy], vocab_size=SIZE, held_out=0.2)) == expected


def test_long_records_are_sliced_and_keep_their_ids(each, write_jsonl, sentences, monkeypatch):
    tokenizer, lines = each.with_words(["ba.ko"]), sentences(30)
    texts = [
        "\n".join(lines),
        "short",
        " ba.ko\u0301, ".join(lines),
        "".join(lines).replace(" ", ""),
    ]
    for module in (build, long_records):
        monkeypatch.setattr(module, "SLICE_CHARACTERS", 43)
    monkeypatch.setattr(build, "BATCH_BYTES", 2000)
    assert len(list(long_records.slices(texts[0], tokenizer))) > 30
    stream = load_text(write_jsonl("a.jsonl", texts), tokenizer)
    expected = [token for text in texts for token in [*tokenizer.encode(text), tokenizer.end_id]]
    assert stream.read(0, len(stream)).tolist() == expected
    assert (stream.documents, stream.text_bytes) == (4, len("".join(texts).encode()))


def test_slices_keep_their_ids_where_an_unknown_word_is_the_end_token(
    tmp_path, write_jsonl, monkeypatch
):
    model = {"type": "WordLevel", "vocab": {"<end>": 0, "a": 1, "b": 2}, "unk_token": "<end>"}
    pipeline = {"model": model, "pre_tokenizer": {"type": "Whitespace"}, "added_tokens": []}
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline))
    (tmp_path / "tokenizer_config.json").write_text('{"eos_token": "<end>"}')
    for module in (build, long_records):
        monkeypatch.setattr(module, "SLICE_CHARACTERS", 8)
    stream = load_text(write_jsonl("a.jsonl", ["a x b " * 9]), Tokenizer.load(tmp_path))
    assert stream.read(0, len(stream)).tolist() == [1, 0, 2] * 9 + [0]


def test_is_reused_until_an_input_changes(source, out, tokenizer):
    def prepare():
        return prepare_corpus([source], out, **settings).train[0].shards[0].path

    settings = {"vocab_size": SIZE}
    paths = [prepare()]
    for change in (
        lambda: source.write_text(source.read_text().replace("ba", "ab")),
        lambda: settings.update(vocab_size=SIZE + 1),
        lambda: settings.update(held_out=0.5),
        lambda: settings.update(reading=Reading(encoding="latin-1")),
        lambda: settings.update(tokenizer=tokenizer),
        lambda: settings.update(tokenizer=None, vocab_size=tokenizer.vocab_size),
        lambda: paths[-1].unlink(),
    ):
        assert prepare() == paths[-1]
        change()
        paths.append(prepare())
    assert len(set(paths)) == len(paths)
    assert len(builds(out)) == 1


def test_a_resume_finds_the_entry_of_its_first_start(source, cache, tokenizer):
    first = load_corpus([source], vocab_size=tokenizer.vocab_size)
    saved = Tokenizer.from_bytes(first.tokenizer.to_bytes())
    resumed = load_corpus([source], tokenizer=saved, vocab_size=0)
    assert resumed.train[0].shards == first.train[0].shards
    assert len(builds(cache)) == 1
    assert load_corpus([source], tokenizer=tokenizer, vocab_size=0).tokenizer.digest != saved.digest


def test_a_rebuild_leaves_a_live_reader_its_tokens(source, write_jsonl, sentences, cache):
    live = load_corpus([source], vocab_size=SIZE).train[0]
    before = live.read(0, len(live)).tolist()
    write_jsonl(source.name, sentences(300, seed=1))
    assert load_corpus([source], vocab_size=SIZE).train[0].digest != live.digest
    assert live.read(0, len(live)).tolist() == before

    del live
    load_corpus([source], vocab_size=SIZE)
    assert len(builds(cache)) == 1


def test_a_failed_rebuild_keeps_the_corpus(source, out, tokenizer):
    expected = digests(prepare_corpus([source], out, vocab_size=SIZE))
    source.write_text(source.read_text() + "{broken")
    with pytest.raises(UserError, match="line 301"):
        prepare_corpus([source], out, valid=[source], tokenizer=tokenizer, vocab_size=0)
    assert digests(load_corpus([out], vocab_size=0)) == expected
    assert len(builds(out)) == 1


def test_other_peoples_files_are_left_alone(source, tmp_path):
    content = source.read_bytes()
    for taken in (tmp_path, source):
        with pytest.raises(UserError, match="another --out"):
            prepare_corpus([source], taken, vocab_size=SIZE)
    assert list(tmp_path.iterdir()) == [source]
    assert source.read_bytes() == content


def test_a_corpus_inside_its_source_is_not_its_input(source):
    first, again = (
        prepare_corpus([source.parent], source.parent / "out", vocab_size=SIZE) for _ in range(2)
    )
    assert first.train[0].shards == again.train[0].shards


def test_a_moved_corpus_opens_alone_and_mixes(source, out, tmp_path, write_jsonl, sentences):
    alone = prepare_corpus([source], out, vocab_size=SIZE)
    expected = alone.valid.read(0, len(alone.valid)).tolist()
    moved = out.rename(tmp_path / "moved")
    source.unlink()
    assert digests(load_corpus([moved], vocab_size=0)) == digests(alone)
    assert load_text([moved], alone.tokenizer, Reading()).digest == alone.valid.digest

    raw = write_jsonl("raw.jsonl", sentences(50, seed=1))
    mixed = load_corpus([raw, moved], vocab_size=0)
    assert mixed.tokenizer.digest == alone.tokenizer.digest
    assert mixed.train[1].digest == alone.train[0].digest
    assert mixed.valid.read(0, len(expected)).tolist() == expected
    assert mixed.train[0].documents + mixed.valid.documents == 50 + alone.valid.documents

    assert load_corpus([moved], valid=[raw], vocab_size=0).valid.documents == 50
    swapped = load_corpus([raw], valid=[moved], vocab_size=0)
    assert (swapped.train[0].documents, swapped.valid.digest) == (50, alone.valid.digest)


def test_conflicting_tokenizers_are_refused(source, out, tmp_path, tokenizer):
    prepare_corpus([source], out, vocab_size=SIZE)
    prepare_corpus([source], tmp_path / "other", vocab_size=SIZE + 1)
    with pytest.raises(UserError, match=r"other was prepared with another tokenizer .*out"):
        load_corpus([out, tmp_path / "other"], vocab_size=SIZE)
    with pytest.raises(UserError, match="another tokenizer"):
        load_text([out], tokenizer, Reading())


@pytest.mark.parametrize(
    ("pattern", "damage", "message"),
    [
        ("*/train0-*", os.remove, "is missing"),
        ("*/valid-*", lambda path: os.truncate(path, 2), "has 2 bytes"),
        (store.MANIFEST, os.remove, "has not finished"),
        (store.MANIFEST, lambda path: os.truncate(path, 50), "Cannot read"),
        (store.MANIFEST, lambda path: path.write_text(json.dumps({"format_version": 9})), "mat 9"),
    ],
)
def test_damage_is_found_on_opening(source, out, pattern, damage, message):
    prepare_corpus([source], out, vocab_size=SIZE)
    damage(next(out.glob(pattern)))
    with pytest.raises(UserError, match=message):
        load_corpus([out], vocab_size=SIZE)


@pytest.mark.parametrize("rebuilding", [False, True])
def test_a_kill_at_any_write_leaves_no_half_corpus(source, tmp_path, killed, rebuilding):
    expected = digests(load_corpus([source], vocab_size=SIZE))
    older = digests(prepare_corpus([source], tmp_path / "older", vocab_size=SIZE + 1))
    for out in killed(source, tmp_path / "older" if rebuilding else None, vocab_size=SIZE):
        if (out / store.MANIFEST).exists():
            assert digests(load_corpus([out], vocab_size=0)) in (expected, older)
        else:
            with pytest.raises(UserError):
                load_corpus([out], vocab_size=SIZE)
        assert digests(prepare_corpus([source], out, vocab_size=SIZE)) == expected
        assert len(builds(out)) == 1


def test_processes_that_prepare_at_once_share_one_build(write_jsonl, sentences, out):
    source = write_jsonl("long.jsonl", sentences(10_000))
    command = [sys.executable, "-c", PREPARE, source, out]
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(3)]
    assert len({process.communicate()[0] for process in processes}) == 1
    assert [process.returncode for process in processes] == [0, 0, 0]
    assert len(builds(out)) == 1


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_memory_does_not_grow_with_the_corpus(tmp_path, sentences):
    script = (
        "import sys; from pretrain.data import build, corpus\n"
        "build.count_usable_cores = lambda: 2\n"
        "corpus.load_corpus([sys.argv[1]], vocab_size=1000)\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    piece, peaks = " ".join(sentences(50_000)).encode(), []
    for copies in (10, 100):
        with (tmp_path / "one-line.txt").open("wb") as file:
            file.writelines([piece] * copies)
        peaks.append(int(subprocess.check_output([sys.executable, "-c", script, file.name])))
    assert peaks[1] < 1.3 * peaks[0]


def test_split_chinese_is_part_of_what_a_corpus_was_made_from(source, cache, tmp_path):
    def digests(make, *where):
        corpora = (make(source, *where, vocab_size=900, split_chinese=on) for on in (True, False))
        return [corpus.tokenizer.digest for corpus in corpora]

    split, joined = digests(load_corpus)
    assert split != joined
    assert len(list(cache.iterdir())) == 2
    assert digests(prepare_corpus, tmp_path / "out") == [split, joined]
