"""What is beyond a limit is refused at once, by a process that has too little memory for it."""

import gzip
import json
import os
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet
import pytest

from pretrain.data import store, text
from pretrain.data.corpus import load_corpus, prepare_corpus
from pretrain.data.formats import read_documents
from pretrain.data.settings import Reading
from pretrain.errors import UserError

on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS and /proc")
# Runs each command line with that many bytes to spare, and prints the processor time it took.
CAPPED = """
import json, resource, sys, time
import pyarrow.parquet, pretrain.api.prepare
from pretrain import cli
spare, commands = json.loads(sys.argv[1])
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + spare,) * 2)
for words in commands:
    started = time.process_time()
    assert cli.run(words) == 1
    print(time.process_time() - started)
"""


@pytest.fixture
def refusals(tmp_path):
    def run(*flags, spare=400_000_000):
        commands = [["prepare", "--out", f"{tmp_path}/out", *each.split()] for each in flags]
        done = subprocess.run(
            [sys.executable, "-c", CAPPED, json.dumps([spare, commands])],
            capture_output=True,
            text=True,
            cwd=tmp_path,
            # Arrow's own allocator reserves a gigabyte of addresses that it does not use.
            env=os.environ | {"ARROW_DEFAULT_MEMORY_POOL": "system"},
        )
        assert done.returncode == 0, done.stderr
        assert max(map(float, done.stdout.split())) < 5
        return [line for line in done.stderr.splitlines() if line.startswith("Error: ")]

    return run


def write_bomb(path, opening, unit):
    """10 GB, in a file of 10 MB."""
    path.write_bytes(gzip.compress(opening) + gzip.compress(unit * (10**6 // len(unit))) * 10_000)


@on_linux
def test_huge_sizes_are_refused_under_a_memory_cap(tmp_path, refusals, write_jsonl, sentences):
    write_jsonl("a.jsonl", sentences(50))
    write_bomb(tmp_path / "line.jsonl.gz", b'{"text": "', b"a")
    write_bomb(tmp_path / "zeros.gz", b"", b"\0")
    with (tmp_path / "weights").open("wb") as file:
        file.truncate(10**10)
    (tmp_path / "vocab.json").write_text(json.dumps({"a": 0, "b": 10**12}))
    (tmp_path / "merges.txt").touch()
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    cases = {
        "--data line.jsonl.gz": "line 1: a record is over 100,000,000 characters",
        "--data zeros.gz": "this is not utf-8 text",
        "--data a.jsonl --tokenizer weights": "weights is over 250 MB",
        "--data a.jsonl --tokenizer vocab.json": "ids must be from 0 to 1,999,999",
        f"--data a.jsonl --vocab-size {10**12}": "--vocab-size is at most 2,000,000",
    }
    for message, expected in zip(refusals(*cases), cases.values(), strict=True):
        assert expected in message


@on_linux
@pytest.mark.slow
def test_huge_records_of_other_formats_are_refused_under_a_memory_cap(tmp_path, refusals):
    write_bomb(tmp_path / "list.json.gz", b"[", b'{"text": "a"},\n')
    write_bomb(tmp_path / "wiki.gz", b'<doc id="1">\n', b"a" * 99 + b"\n")
    write_bomb(tmp_path / "a.csv.gz", b"id,text\n1,", b"a")
    for name, others in {"alone": 0, "among": 1000}.items():
        table = pa.table({"text": ["a" * 500_000_000, *["b"] * others]})
        pyarrow.parquet.write_table(
            table, tmp_path / f"{name}.parquet", compression="zstd", write_statistics=False
        )
    cases = {
        "--data list.json.gz": "Save it as JSONL",
        "--data wiki.gz": "a record is over",
        "--data a.csv.gz": "a record is over",
        "--data alone.parquet": "a record is over",
        "--data among.parquet": "as Parquet",
    }
    for message, expected in zip(refusals(*cases), cases.values(), strict=True):
        assert expected in message


def test_every_format_has_the_same_longest_record(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LONGEST_RECORD", 1000)
    long = "a" * 1001
    for name, content in {
        "a.jsonl": f'{{"text": "a"}}\n{{"text": "{long}"}}',
        "a.json": f'[{{"text": "{long}"}}]',
        "wiki": f'<doc id="1">\n{long}\n</doc>',
    }.items():
        (tmp_path / name).write_text(content)
    for name, texts in {"read": ["a", long], "declared": [long * 5]}.items():
        pyarrow.parquet.write_table(pa.table({"text": texts}), tmp_path / f"{name}.parquet")
    for file in tmp_path.iterdir():
        with pytest.raises(UserError, match=f"{file.name}.* over 1,000 characters"):
            list(read_documents(file, Reading()))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"shards": [["valid-00000.bin", 10**15]]}, "bytes, not 2000000000000000"),
        ({"shards": [["valid-00000.bin", 10**30]]}, "damaged"),
        ({"dtype": "V1000000000"}, "damaged"),
        ({"documents": -1}, "damaged"),
    ],
)
def test_a_corpus_is_not_taken_at_its_word(
    tmp_path, write_jsonl, sentences, tokenizer, change, message
):
    source, out = write_jsonl("a.jsonl", sentences(20)), tmp_path / "out"
    prepare_corpus(source, out, tokenizer=tokenizer, vocab_size=0)
    manifest = json.loads((out / store.MANIFEST).read_bytes())
    manifest["valid"] |= change
    (out / store.MANIFEST).write_text(json.dumps(manifest))
    with pytest.raises(UserError, match=message):
        load_corpus(out, vocab_size=0)
