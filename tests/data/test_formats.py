import bz2
import csv
import gzip
import io
import json
import logging
import lzma
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.data import text
from pretrain.data.cutting import split_documents
from pretrain.data.settings import Reading
from pretrain.data.sources import find_source
from pretrain.errors import UserError

DOCUMENTS = ["Title\n\nFirst 文档\u2028text.", "Second"]
PLAIN = "one\n two 二\n\n \nthree\n"
JSONL = "".join(json.dumps({"text": each}, ensure_ascii=False) + "\n" for each in DOCUMENTS)
WIKI = "".join(f'<doc id="1" url="u" title="T">\n{each}\n\n</doc>\n' for each in DOCUMENTS)
CLEAN = {
    "a.txt": (PLAIN, [PLAIN]),
    "a.JSONL": (JSONL, DOCUMENTS),
    "wiki_00": (WIKI, DOCUMENTS),
    "wiki_01": (JSONL, DOCUMENTS),
}
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda content: pa.compress(content, "zstd", asbytes=True),
}


def read(source, **reading):
    return list(find_source(source, Reading(**reading)).documents())


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def as_table(texts, name, delimiter):
    csv.writer(table := io.StringIO(), delimiter=delimiter, lineterminator="\n").writerows(
        [("id", name), *enumerate(texts)]
    )
    return table.getvalue()


def as_lines(texts, name):
    return "".join(json.dumps({"id": 1, name: text}, ensure_ascii=False) + "\n\n" for text in texts)


WRITERS = {
    "a.txt": lambda texts, _: "\n\n".join(texts) + "\n",
    "a.JSONL": as_lines,
    "a.json": lambda texts, name: json.dumps([{name: text} for text in texts], indent=1) + "\n",
    "a.csv": lambda texts, name: as_table(texts, name, ","),
    "b.csv": lambda texts, name: as_table(texts, name, ";"),
    "a.tsv": lambda texts, name: as_table(texts, name, "\t"),
    "wiki_00": lambda texts, _: "".join(f'<doc id="1">\n{t}\n\n</doc>\n\n' for t in texts),
    "wiki_01": as_lines,
}
LINE = st.text("a é,;\"'\\\t文𠮷\u2028\x85{", max_size=8).map("x{}.".format)
TEXTS = st.lists(st.lists(LINE, min_size=1, max_size=3).map("\n".join), min_size=1, max_size=4)
NAMES = st.sampled_from(["text", "Text", " TEXT "])
SUFFIXES = st.sampled_from(["", *COMPRESSORS])
PROPERTY = settings(deadline=None, derandomize=True, database=None, max_examples=25)


@pytest.mark.quick
@pytest.mark.parametrize("name", WRITERS)
@PROPERTY
@given(
    texts=TEXTS,
    field=NAMES,
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "gb18030", "utf-16", "latin-1"]),
    line_end=st.sampled_from(["\n", "\r\n", "\r"]),
    is_ended=st.booleans(),
    suffix=SUFFIXES,
    block=st.sampled_from([7, 2**20]),
)
def test_how_a_file_was_saved_changes_nothing(
    tmp_path_factory, name, texts, field, encoding, line_end, is_ended, suffix, block
):
    texts = [each.encode(encoding, "ignore").decode(encoding) for each in texts]
    content = WRITERS[name](texts, field)
    content = (content if is_ended else content.rstrip("\n")).replace("\n", line_end)
    stored = COMPRESSORS.get(suffix, bytes)(content.encode(encoding))
    path = write(tmp_path_factory.getbasetemp() / (name + suffix), stored)
    # A table's header is looked for in its first block.
    with patch.object(text, "BLOCK_BYTES", 2**20 if name.endswith("sv") else block):
        assert read(path, encoding=encoding.removesuffix("-sig"), documents="paragraph") == texts


@PROPERTY
@given(texts=TEXTS, field=NAMES, group=st.integers(1, 5), suffix=SUFFIXES, is_packed=st.booleans())
def test_any_parquet_file_gives_its_texts(tmp_path_factory, texts, field, group, suffix, is_packed):
    table = pa.table({"id": range(len(texts) + 1), field: [None, *texts]})
    pyarrow.parquet.write_table(table, stored := io.BytesIO(), row_group_size=group)
    content = COMPRESSORS.get(is_packed and suffix, bytes)(stored.getvalue())
    assert read(write(tmp_path_factory.getbasetemp() / f"a.parquet{suffix}", content)) == texts


@pytest.mark.parametrize("name", ["a.JSONL", "wiki_00"])
def test_files_with_marks_can_be_joined(tmp_path, name):
    content, expected = CLEAN[name]
    assert read(write(tmp_path / name, f"\ufeff{content}\ufeff\n\ufeff{content}")) == expected * 2


@pytest.mark.parametrize("name", CLEAN)
@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_archives_are_read_to_their_last_member(tmp_path, name, suffix):
    content, expected = CLEAN[name]
    members = map(COMPRESSORS[suffix], [content.encode()[:9], content.encode()[9:]])
    assert read(write(tmp_path / (name + suffix), b"".join(members))) == expected


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_damaged_archives_are_refused(tmp_path, sentences, suffix):
    whole = COMPRESSORS[suffix]("\n".join(sentences(500)).encode())
    for damaged in (whole[: len(whole) // 2], whole[:-2], b"not compressed at all"):
        with pytest.raises(UserError, match=f"Cannot read .*a.txt{suffix}"):
            read(write(tmp_path / f"a.txt{suffix}", damaged))


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16", "utf-16-le"])
def test_other_encodings_need_their_flag(tmp_path, encoding):
    path = write(tmp_path / "a.txt", PLAIN.encode(encoding))
    assert read(path, encoding=encoding) == [PLAIN]
    with pytest.raises(UserError, match=r"a\.txt.*--encoding"):
        read(path)


@pytest.mark.parametrize("saved", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("named", ["latin-1", "gb18030"])
def test_a_mark_of_another_encoding_is_not_read_as_text(tmp_path, saved, named):
    with pytest.raises(UserError, match=f"not {named} text.*--encoding"):
        read(write(tmp_path / "a.txt", "\ufeff文档文".encode(saved)), encoding=named)


@pytest.mark.parametrize("encoding", ["utf-9", "hex"])
def test_an_unknown_encoding_is_refused(tmp_path, encoding):
    with pytest.raises(UserError, match=f"--encoding {encoding}"):
        read(write(tmp_path / "a.txt", PLAIN), encoding=encoding)


def test_paragraphs_and_lines_can_be_the_documents(tmp_path):
    path = write(tmp_path / "a.txt", "\n" + PLAIN)
    assert read(path, documents="paragraph") == ["one\n two 二", "three"]
    assert read(path, documents="line") == ["one", " two 二", "three"]


def test_blank_and_null_records_are_no_documents(tmp_path, caplog):
    caplog.set_level(logging.INFO, "pretrain")
    content = '\n{"text": null}\n  \n{"text": " "}\n{"text": NaN}\n' + JSONL + "\n\n"
    source = find_source(write(tmp_path / "a.jsonl", content), Reading())
    assert list(source.documents()) == list(source.documents()) == DOCUMENTS
    assert caplog.text.count("Passing over 3 of the records") == 1


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"fine\n" * 300_000 + b"caf\xe9\n", "line 300001: .*--encoding"),
        ("a.txt", "", "holds no text"),
        ("a.txt", "\ufeff \n\n", "holds no text"),
        ("a.jsonl", JSONL + '{"text": "cut', "line 3, column 10: Unterminated"),
        ("a.jsonl", JSONL + '{"body": "x"}', "line 3: .*'body'.*--text-column"),
        ("a.jsonl", '{"text": 5}', "line 1: .*int"),
        ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*not valid Unicode"),
        ("a.jsonl", '{"Text": "x", "TEXT": "y"}', "line 1: several fields .*--text-column"),
        ("a.json", '[{"text": "x"},\n "y"]', "record 2: .*not a str"),
        ("a.json", '[{"text": "x"},\n{"text": "y"},\n]', "line [23], column"),
        ("wiki_00", WIKI.removesuffix("</doc>\n"), "line 7: .*no </doc>"),
        ("wiki_00", WIKI + "stray", "line 11: .*outside"),
        ("a.parquet", "PAR1 cut short", "as Parquet"),
        ("a.parquet.gz", gzip.compress(b"no Parquet", mtime=0), "as Parquet"),
        ("a.csv", "id,review\n1,hello\n", "line 1: .*'review'(?!.*--header).*--text-column"),
        ("a.csv", "id,text\n1,hello\n2,hello, you\n", "line 3: .*3 cells"),
        ("a.csv", b"id,text\n1,caf\xe9\n", "line 2: .*--encoding"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        ("a.pdf", "%PDF-1.4", "not read"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_errors_name_the_file_line_and_cause(tmp_path, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        read(write(tmp_path / name, content))


def test_the_column_of_a_parquet_file_can_be_named(tmp_path):
    path = tmp_path / "a.parquet"
    table = pa.table({"id": [1, 2, 3], "body": [DOCUMENTS[0], None, DOCUMENTS[1]]})
    pyarrow.parquet.write_table(table, path, row_group_size=2)
    assert read(path, text_column="body") == DOCUMENTS
    with pytest.raises(UserError, match=r"'id', 'body'.*--text-column"):
        read(path)


@settings(deadline=None, derandomize=True, database=None)
@given(st.lists(st.text("ab \n。", max_size=900), max_size=6))
def test_parts_are_bounded_and_lose_nothing(blocks):
    parts = list(split_documents(blocks, "file", 256))
    assert "".join(parts) == "".join(blocks)
    assert all(0 < len(part) <= 256 for part in parts)


@pytest.mark.parametrize("separator", ["\n", ""], ids=["lines", "one-line"])
def test_copies_of_a_passage_are_cut_alike(tmp_path, sentences, separator):
    passage = separator.join(sentences(20_000)) + "\n"
    alone = read(write(tmp_path / "a.txt", passage))
    shifted = read(write(tmp_path / "b.txt", separator.join(sentences(137, seed=1)) + passage))
    assert "".join(alone) == passage
    assert all(part.endswith(separator or "。") for part in alone[:-1])
    assert len(set(alone) - set(shifted)) <= 3 < len(alone) / 10


def test_records_under_the_name_of_plain_text_are_pointed_out_once(tmp_path, caplog):
    assert (
        read(write(tmp_path / "a.txt", JSONL)) == read(write(tmp_path / "b.txt", JSONL)) == [JSONL]
    )
    assert caplog.text.count("name it .jsonl") == 1
