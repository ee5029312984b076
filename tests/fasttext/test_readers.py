"""Text and word vectors as people save them, and sizes that no machine has room for."""

import gzip
import resource
import struct
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import pretrain
import pretrain.fasttext as fasttext
from pretrain.data.whole_words import SPECIAL
from pretrain.fasttext import storage
from pretrain.vector_files import read_table

SEEDED = settings(max_examples=60, derandomize=True, deadline=None, database=None)
POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:%s\nsize 7237176312\n" % (
    b"0" * 64
)
WORDS = st.text("abé北#\"',-\u00a0\u3000\x85", min_size=1, max_size=5)
SAVING = st.fixed_dictionaries(
    {
        "mark": st.booleans(),
        "end": st.sampled_from([b"\n", b"\r\n", b" \n", b"\n\n", b"\r\n \r\n"]),
        "space": st.sampled_from([b" ", b"\t", b"  "]),
        "unended": st.booleans(),
        "packed": st.booleans(),
    }
)


def save(folder, rows, mark, end, space, unended, packed, encoding="utf-8"):
    text = end.join(space.join(cell.encode(encoding) for cell in row) for row in rows)
    text = "\ufeff".encode(encoding) * mark + text + end * (not unended)
    path = folder / ("saved.gz" if packed else "saved")
    path.write_bytes(gzip.compress(text) if packed else text)
    return path


def test_lines_come_back_as_their_bytes_in_blocks_of_any_size(tmp_path):
    @SEEDED
    @given(
        st.lists(st.lists(WORDS, min_size=1, max_size=4), min_size=1, max_size=6),
        SAVING,
        st.sampled_from(["utf-8", "gb18030"]),
        st.integers(1, 40),
    )
    def check(rows, saving, encoding, block):
        path = save(tmp_path, rows, **saving, encoding=encoding)
        blocks = list(storage.read_lines(path, block))
        lines = [line.split() for each in blocks for line in each.split(b"\n")[:-1]]
        right = [[word.encode(encoding) for word in row] for row in rows]
        assert list(filter(None, lines)) == right
        parts = storage.read_lines(path, block, whole=False)
        assert [word for part in parts for word in part.split()] == b" ".join(blocks).split()

    check()


def test_vectors_come_back_with_or_without_a_header(tmp_path):
    vectors = st.lists(st.floats(-(2.0**20), 2.0**20, width=32), min_size=3, max_size=3)

    @SEEDED
    @given(st.dictionaries(WORDS, vectors, min_size=1, max_size=5), st.booleans(), SAVING)
    def check(right, headed, saving):
        rows = [[word, *map(repr, vector)] for word, vector in right.items()]
        path = save(tmp_path, [[str(len(rows)), "3"]] * headed + rows, **saving)
        tokenizer, table = read_table(path)
        found = zip(tokenizer.pieces[len(SPECIAL) :], table[len(SPECIAL) :].tolist(), strict=True)
        assert dict(found) == right

    check()


@pytest.mark.parametrize("header", [b"", b"3 2\n"])
def test_a_word_may_have_spaces_but_a_number_too_many_is_named_by_line(header, tmp_path):
    (path := tmp_path / "vectors").write_bytes(header + b"a 1 2\n\n. . . 3 4\nb 5 6\n")
    assert read_table(path)[0].pieces[-3:] == ["a", ". . .", "b"]
    path.write_bytes(path.read_bytes().replace(b"5", b"5 1e-3"))
    with pytest.raises(ValueError, match=f"line {4 + bool(header)}: the word 'b' is not followed"):
        read_table(path)


def test_vectors_whose_words_no_text_could_match_are_refused(tmp_path):
    (path := tmp_path / "vectors").write_bytes("北京 1 2\n上海 3 4\na 5 6\n".encode("gb18030"))
    with pytest.raises(pretrain.UserError, match=r"Most words .* are not UTF-8"):
        read_table(path)


def test_gb18030_trains_as_bytes_and_its_mark_costs_no_label(classify, tmp_path):
    (path := tmp_path / "lines").write_bytes(
        "\ufeff__label__茶 绿茶\n__label__b c".encode("gb18030")
    )
    labels, _ = classify(path).predict("绿茶".encode("gb18030"), on_unicode_error="surrogateescape")
    assert storage.as_bytes(labels[0]) == "__label__茶".encode("gb18030")


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-be"])
@pytest.mark.parametrize("line", ["绿茶 乌龙茶 普洱 茶叶\n", "достопримечательности города\n"])
def test_utf_16_without_a_mark_is_refused_in_any_script(embed, tmp_path, line, encoding):
    (path := tmp_path / "lines").write_bytes((line * 50).encode(encoding))
    with pytest.raises(ValueError, match="as UTF-16 is"):
        embed(path)


def test_lines_that_have_no_label_are_counted(command, write, lines, tmp_path):
    path = write([*lines[:9], "the rest of a wrapped line"])
    said = f"1 of the 10 lines of {path} have no known label"
    trained = command("fasttext", "supervised", "-input", path, "-output", tmp_path / "m")
    assert said in trained.stderr
    assert said in command("fasttext", "test", tmp_path / "m.bin", path).stderr


@pytest.mark.parametrize("name", ["model.bin", "words.vec.gz"])
def test_a_pointer_of_git_lfs_is_named(name, classify, tmp_path):
    (path := tmp_path / name).write_bytes(POINTER)
    for read in (fasttext.load_model, fasttext.load_vectors, classify, pretrain.load):
        with pytest.raises(pretrain.UserError, match="git lfs pull"):
            read(path)


def test_binary_vectors_are_read_no_further_than_they_make_sense(tmp_path):
    # The file's end is damaged, so to get there would be another error.
    (path := tmp_path / "words.gz").write_bytes(gzip.compress(b"9 300\n" + bytes(2**24), 1)[:-9])
    with pytest.raises(pretrain.UserError, match="promises 9 words"):
        read_table(path)
    (path := tmp_path / "words").write_bytes(b"9 4000000000\n" + bytes(99))
    with pytest.raises(pretrain.UserError, match="from 1 to 100,000 numbers"):
        read_table(path)


def coded_model(labels, dim):
    """A small file whose output matrix has one byte for each row of `dim` numbers."""
    head = struct.pack("<14id", 793712314, 12, dim, 5, 5, 1, 5, 1, 3, 3, 0, 0, 0, 100, 1e-4)
    head += struct.pack("<3i2q", labels + 1, 1, labels, labels, -1) + b"a\0" + struct.pack("<qx", 1)
    head += b"".join(b"%d\0%s" % (n, struct.pack("<q?", 1, True)) for n in range(labels))
    quantizer = struct.pack("<4i", dim, 1, dim, dim) + bytes(4 * 256 * dim)
    return head + b"".join(
        struct.pack("<??2qi", True, False, rows, dim, rows) + bytes(rows) + quantizer
        for rows in (1, labels)
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("supervised -dim 100000", "GB of memory, and may take 1.1"),
        ("supervised -dim 1 -wordNgrams 2 -bucket 300000000", "GB of memory, and may take 1.1"),
        ("skipgram -dim 100000 -bucket 1000000000", "it takes 400,000.0 GB, and the disk has"),
        ("predict wide.ftz -", "GB of memory, and may take 1.1"),
    ],
)
def test_a_model_beyond_a_cap_on_memory_gets_one_message(words, message, start, write, tmp_path):
    (tmp_path / "wide.ftz").write_bytes(coded_model(100_000, 4000))
    path = write(f"__label__a word{number}" for number in range(5000))
    words = words.split() + ["-input", path, "-output", "m", "-verbose", "0"] * ("-dim" in words)
    cap = f"import resource; resource.setrlimit({resource.RLIMIT_DATA}, (2**30, 2**30))"
    process = start(["fasttext", *words], cap, cwd=tmp_path, stdin=subprocess.DEVNULL)
    said = process.communicate(timeout=60)[1]
    assert (process.returncode, said.count("\n"), message in said) == (1, 1, True), said


def test_a_model_too_large_for_the_disk_is_not_begun(classify, tmp_path, monkeypatch):
    model, disk = classify(wordNgrams=2), storage.shutil.disk_usage(tmp_path)
    monkeypatch.setattr(storage.shutil, "disk_usage", lambda _: disk._replace(free=1000))
    with pytest.raises(ValueError, match="and the disk has"):
        model.save_model(tmp_path / "model.bin")
    assert not list(tmp_path.iterdir())
