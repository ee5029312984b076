"""Which files a folder or a glob stands for."""

import gzip
import logging
import os

import pytest

from pretrain.data.settings import Reading
from pretrain.data.sources import find_source
from pretrain.errors import UserError

DOCUMENTS = ["one", "two"]
JSONL = '{"text": "one"}\n{"text": "two"}\n'


def read(source):
    return list(find_source(source, Reading()).documents())


@pytest.fixture
def write(tmp_path):
    def run(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return run


def test_folders_are_read_in_order_and_skipped_files_are_reported(
    tmp_path, write, tokenizer, caplog
):
    folder = tmp_path / "books [new]"
    for name in ("b.txt", "a/z.txt", ".hidden", ".git/x.txt", "cover.png", "run/metrics.jsonl"):
        write(folder / name, name)
    write(folder / "empty.txt", "")
    tokenizer.save(folder / "run")
    (folder / "a/loop").symlink_to(folder)
    assert read(folder) == ["a/z.txt\n", "b.txt\n"]
    assert "cover.png" in caplog.text


def test_every_file_that_a_desktop_leaves_is_accounted_for(tmp_path, write, caplog):
    caplog.set_level(logging.INFO, "pretrain")
    skipped = ["a.odt", "b.PDF", "c.zip", "desktop.ini", "index.csv"]
    for name in (*skipped, ".DS_Store", "__MACOSX/._a.txt"):
        write(name, b"\xff\xfe\0\1")
    for name, content in {"README.md": "About", "a.txt": "A", "empty.txt": ""}.items():
        write(name, content)
    assert read(tmp_path) == ["About\n", "A\n"]
    for said in (", ".join(skipped), "To read its tables", "2 .txt, 1 .md"):
        assert said in caplog.text


def test_tables_are_read_where_there_is_no_other_text(tmp_path, write, caplog):
    write("README.md", "About")
    write("dataset_infos.json", "{}")
    write("a.csv", "id,Text\n1,one\n2,\n")
    write("b.tsv", "text\tlabel\ntwo\t1\n")
    assert read(tmp_path) == DOCUMENTS
    assert "README.md" in caplog.text
    write("c.txt", "three")
    assert read(tmp_path / "*sv") == DOCUMENTS


def test_a_data_sets_readme_is_not_data(tmp_path, write, caplog):
    write("README.md", "About")
    write("train.jsonl", JSONL)
    assert read(tmp_path) == DOCUMENTS
    assert "README.md" in caplog.text


def test_globs_find_each_file_once(tmp_path, write, monkeypatch):
    for name in ("x/a.txt", "x/y/b.txt", "x/y/c.md"):
        write(f"[work]/{name}", name[-5:])
    monkeypatch.chdir(tmp_path / "[work]")
    assert read("**/*.txt") == ["a.txt\n", "b.txt\n"]
    assert read("x/**") == ["a.txt\n", "b.txt\n", "/c.md\n"]


def test_a_links_own_name_tells_the_format(tmp_path, write):
    (tmp_path / "a.jsonl.gz").symlink_to(write("3f9a", gzip.compress(JSONL.encode())))
    assert read(tmp_path / "a.jsonl.gz") == DOCUMENTS


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("absent.txt", "does not exist"),
        ("*.absent", "matches no file"),
        ("hollow", "holds no text"),
        ("broken", "link.txt: No such file"),
        ("pipe", "save it to a file"),
        ("", "empty"),
        ("s3://bucket/a.txt", "not a local path"),
    ],
)
def test_sources_without_files_are_refused(tmp_path, monkeypatch, source, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hollow").mkdir()
    (tmp_path / "broken").mkdir()
    (tmp_path / "broken/link.txt").symlink_to("nowhere")
    os.mkfifo("pipe")
    with pytest.raises(UserError, match=message):
        read(source)
