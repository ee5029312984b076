"""Times `pretrain prepare`, and reads its peak memory, on corpora of awkward shapes.

    python benchmarks/corpus_shapes.py ENGLISH CHINESE [--shapes NAME...] [--scales 1 10]

Each corpus repeats the text of one of the two sources. The command trains its own tokenizer.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import subprocess
import sys
import tempfile
import textwrap
import time
from collections.abc import Iterable
from pathlib import Path

MEGABYTES = 40
DOCUMENTS = 300_000
FILES = 20_000
RECORD_CHARACTERS = 5_000_000


def write_repeated(file: Path, text: str, size: int) -> None:
    content = text.encode()
    with file.open("wb") as opened:
        opened.writelines([content] * (size // len(content)))
        opened.write(content[: size % len(content)].decode(errors="ignore").encode())


def write_records(file: Path, texts: Iterable[str]) -> None:
    with file.open("w", encoding="utf-8") as opened:
        opened.writelines(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)


def line(folder: Path, text: str, scale: int) -> None:
    write_repeated(folder / "line.txt", text.replace("\n", " "), scale * MEGABYTES * 10**6)


def unspaced_line(folder: Path, text: str, scale: int) -> None:
    line(folder, "".join(text.split()), scale)


def books(folder: Path, text: str, scale: int) -> None:
    """Of 1 MB each, wrapped at 72 columns, with CRLF."""
    starts = range(0, 10**7, 10**6)
    wrapped = [
        "\n\n".join(textwrap.fill(each, 72) for each in text[start : start + 10**6].splitlines())
        for start in starts
    ]
    for number, book in zip(range(scale * MEGABYTES), itertools.cycle(wrapped)):
        (folder / f"{number}.txt").write_text(book, "utf-8", newline="\r\n")


def tiny_documents(folder: Path, text: str, scale: int) -> None:
    """Of 40 characters each."""
    starts = (number * 40 % (len(text) - 40) for number in range(scale * DOCUMENTS))
    write_records(folder / "tiny.jsonl", (text[start : start + 40] for start in starts))


def many_files(folder: Path, text: str, scale: int) -> None:
    """Of 2,000 characters each."""
    for number in range(scale * FILES):
        start = number * 2000 % (len(text) - 2000)
        (folder / f"{number}.txt").write_text(text[start : start + 2000], "utf-8")


def unspaced_records(folder: Path, text: str, scale: int) -> None:
    """Three for each step of the scale, each as long as a long web novel."""
    text = "".join(text.split())
    text *= RECORD_CHARACTERS // len(text) + 2
    starts = range(3 * scale)
    write_records(folder / "novels.jsonl", (text[n : n + RECORD_CHARACTERS] for n in starts))


SHAPES = {
    shape.__name__: shape
    for shape in (line, unspaced_line, books, tiny_documents, many_files, unspaced_records)
}


def write(shape: str, source: str, folder: Path, scale: int) -> None:
    from pretrain.data.settings import Reading
    from pretrain.data.sources import find_source

    SHAPES[shape](folder, "".join(find_source(source, Reading()).documents()), scale)


def measure(shape: str, source: str, scale: int) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        (folder := Path(scratch, "text")).mkdir()
        # A process starts with the peak of its parent, so this one never holds the text.
        writer = multiprocessing.Process(target=write, args=(shape, source, folder, scale))
        writer.start()
        writer.join()
        with os.scandir(folder) as files:
            megabytes = sum(file.stat().st_size for file in files) / 1e6
        command = ["-m", "pretrain", "prepare", "--data", folder, "--out", Path(scratch, "corpus")]
        started = time.perf_counter()
        process = subprocess.Popen([sys.executable, *command], stdout=sys.stderr)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
    if status or writer.exitcode:
        raise SystemExit(f"{shape} failed.")
    # Linux counts the peak in kilobytes.
    return f"{shape:17}{megabytes:6.0f} MB{seconds:7.1f} s{usage.ru_maxrss / 1024:6.0f} MiB at most"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("english")
    parser.add_argument("chinese")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=SHAPES)
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10])
    arguments = parser.parse_args()
    for shape, scale in itertools.product(arguments.shapes, arguments.scales):
        source = arguments.chinese if shape.startswith("unspaced") else arguments.english
        print(measure(shape, source, scale), flush=True)


if __name__ == "__main__":
    main()
