"""From what a user names (a file, folder, glob or data set) to the shards that hold its text."""

import glob
import itertools
import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from stat import S_ISREG
from typing import Literal

from pretrain import bucket
from pretrain.data import formats, remote_files, store, tfds
from pretrain.data.cutting import LONGEST_PART
from pretrain.data.settings import Reading
from pretrain.data.tokenizer import TOKENIZER_FILES
from pretrain.errors import UserError
from pretrain.files import Location, PathLike, full_path, is_remote, local_path

# What published data sets keep beside their records.
COMPANION = re.compile(
    r"(readme|licen[cs]e)(\.md|\.txt)?|_success|dataset_infos?\.json", re.IGNORECASE
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Source:
    """Raw text: its files in a fixed order, and how to read one."""

    name: str
    files: list[Location]
    read: Callable[[Location, int], Iterator[str]]
    """The documents of one file, given the length at which plain text is cut."""
    listed: Mapping[str, bucket.State] = field(default_factory=dict)
    """The state of those in a bucket, which would take a request each to ask for."""
    is_whole: bool = True
    """False for one process's share of a source, which may be empty."""
    _reported: set[int] = field(default_factory=set)
    """A source is read several times, and its empty records are worth one message."""

    def documents(self, longest: int = LONGEST_PART) -> Iterator[str]:
        has_text, empty = False, 0
        for file in self.files:
            for document in self.read(file, longest):
                if document:
                    has_text = True
                    yield document
                else:
                    empty += 1
        if self.is_whole and not has_text:
            raise UserError(f"{self.name} holds no text.")
        if empty and empty not in self._reported:
            self._reported.add(empty)
            log.info(f"Passing over {empty:,} of the records in {self.name}, which have no text")

    @cached_property
    def fingerprint(self) -> list[tuple[str, int, int]]:
        """Changes when a file is added, removed or written to."""
        return [(str(file), *self._state(file)) for file in self.files]

    def _state(self, file: Location) -> tuple[int, int]:
        if isinstance(file, Path):
            return (state := file.stat()).st_size, state.st_mtime_ns
        return self.listed[str(file)]


def is_prepared(source: PathLike) -> bool:
    return not os.fspath(source).startswith(tfds.PREFIX) and store.is_corpus(full_path(source))


def find_source(source: PathLike, reading: Reading) -> Source:
    name = os.fspath(source)
    if name.startswith(tfds.PREFIX):
        split = tfds.find_split(name)
        files = list(split.lengths)
        listed = bucket.listing(f"{files[0].parent}/") if files and is_remote(files[0]) else {}
        return Source(name, files, lambda file, _: split.texts(file, reading.text_column), listed)
    if is_prepared(name):
        raise UserError(f"{name} is a prepared corpus, where raw text is needed.")
    if not name:
        raise UserError("The name of a source is empty.")

    def documents(file: Location, longest: int) -> Iterator[str]:
        return formats.read_documents(file, reading, longest)

    if is_remote(name):
        return _in_bucket(full_path(name), documents)
    # A link keeps its own name: in a download cache, its target's name tells no format.
    typed = Path(name).expanduser()
    path = local_path(name) if typed.is_dir() else local_path(typed.parent) / typed.name
    try:
        files = [path] if path.is_file() else _choose(name, list(_expand(name, path)))
    except OSError as error:
        raise UserError(f"Cannot read {error.filename}: {error.strerror}.") from error
    return Source(str(path), files, documents)


def _in_bucket(path: Location, read: Callable[[Location, int], Iterator[str]]) -> Source:
    name = str(path)
    if (found := bucket.describe(path))["generation"]:
        return Source(name, [path], read, {name: bucket.State(found["size"], found["generation"])})
    listed = remote_files.expand(name.rstrip("/"), {store.MANIFEST, store.LOCK, *TOKENIZER_FILES})
    return Source(name, _choose(name, list(map(full_path, listed))), read, listed)


def _expand(name: str, path: Path) -> Iterator[Path]:
    if path.is_dir():
        return _walk(path.iterdir(), {path})
    if path.exists():
        raise UserError(f"{name} is a pipe or a device. Text is read twice: save it to a file.")
    # Only what the user typed is a pattern, not the working folder that precedes it.
    matches = glob.glob(str(Path(name).expanduser()), recursive=True)  # noqa: PTH207
    if not matches:
        fault = "matches no file" if glob.escape(name) != name else "does not exist"
        raise UserError(f"{name} {fault}.")
    return _walk((Path(match).absolute() for match in matches), set())


def _walk(paths: Iterable[Path], seen: set[Path]) -> Iterator[Path]:
    """The files at or under `paths`, in order of name. Each is found once, even through links."""
    for path in sorted(paths):
        if path.name.startswith(".") and path.name != "..":
            continue
        is_folder = path.is_dir()
        identity = path.resolve() if is_folder else path
        if identity in seen:
            continue
        seen.add(identity)
        if not is_folder:
            yield path
        elif store.is_corpus(path) or any((path / name).exists() for name in TOKENIZER_FILES):
            log.info("Skipping %s, which holds a corpus or a model", path)
        else:
            yield from _walk(path.iterdir(), seen)


def _choose(name: str, found: Sequence[Location]) -> list[Location]:
    """The files that hold text. The user is told of the others."""
    suffixes = [formats.format_suffix(file) for file in found]
    kinds = list(map(_kind, found, suffixes))
    # A table beside other text is more often an index of that text than more of it.
    if "table" in kinds and "text" not in kinds:
        wanted = {"table"}
    elif not formats.RECORD_SUFFIXES.isdisjoint(suffixes):
        wanted = {"text"}
    else:
        wanted = {"text", "companion"}
    is_chosen = [kind in wanted for kind in kinds]
    chosen = list(itertools.compress(found, is_chosen))
    if skipped := [file.name for file, kept in zip(found, is_chosen, strict=True) if not kept]:
        log.warning("Skipping %d of the files in %s: %s", len(skipped), name, abridged(skipped, 5))
    if "table" in kinds and "table" not in wanted:
        log.warning("To read its tables too, add them to --data by name, or by a quoted glob.")
    if not chosen:
        raise UserError(f"{name} holds no text, JSONL, Parquet or CSV files.")
    if len(counts := Counter(itertools.compress(suffixes, is_chosen))) > 1:
        tally = [
            f"{count:,} {suffix or 'with no suffix'}" for suffix, count in counts.most_common()
        ]
        log.info("Reading these files in %s: %s", name, abridged(tally, 20))
    return chosen


def _kind(file: Location, suffix: str) -> Literal["text", "table", "companion", "other"]:
    if suffix in formats.UNREAD_SUFFIXES or file.name.lower() == "desktop.ini" or _is_special(file):
        return "other"
    if suffix in formats.TABLE_SUFFIXES:
        return "table"
    return "companion" if COMPANION.fullmatch(file.name) else "text"


def abridged(items: Sequence[object], most: int) -> str:
    """The first of `items`, for a message."""
    return ", ".join(map(str, items[:most])) + (", ..." if len(items) > most else "")


def _is_special(file: Location) -> bool:
    return isinstance(file, Path) and not S_ISREG(file.stat().st_mode)
