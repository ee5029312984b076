"""A prepared corpus on disk: opening one, and replacing one so that no crash or reader sees half.

    pretrain-corpus.json   the manifest. It is written last, so it means that the corpus is finished
    pretrain-corpus.lock   marks the folder as ours, and is held by the one process that writes
    tokenizer.model        or pretrain-tokenizer.json, for an imported one
    tokens-<random>/       the shards of one build, which never change

A rebuild writes a new `tokens-` folder. An older one is deleted once no process is reading it. In a
bucket readers cannot be seen, so there a build that was once published is never deleted.
"""

import fcntl
import itertools
import json
import logging
import os
import re
import secrets
import shutil
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain import bucket, lease
from pretrain.data.side_files import read_bytes
from pretrain.data.stream import TokenStream, blocks_of
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.files import (
    Location,
    is_remote,
    is_used,
    make_folder,
    remove,
    sync,
    write_atomically,
    write_once,
)

FORMAT_VERSION = 1
MANIFEST, LOCK, IN_USE = "pretrain-corpus.json", "pretrain-corpus.lock", "in-use"
UNFINISHED = "unfinished"
"""Marks a build that several processes share, and that outlives each of them."""
BUILD_NAME = re.compile("tokens-[0-9a-f]{16}")
RETRY_SECONDS = 0.2

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Corpus:
    tokenizer: Tokenizer
    train: list[TokenStream]
    """One stream for each source."""
    valid: TokenStream


class _Lease:
    """Keeps a build from being deleted for as long as this object lives."""

    def __init__(self, build: Location) -> None:
        # A copy on a file system without locks is still worth reading.
        with suppress(OSError):
            descriptor = os.open(build / IN_USE, os.O_RDONLY)
            weakref.finalize(self, os.close, descriptor)
            fcntl.flock(descriptor, fcntl.LOCK_SH)


def is_corpus(folder: Location) -> bool:
    """Whether a preparation has at least been started in `folder`."""
    if is_remote(folder):
        return any(bucket.describe(folder / name)["generation"] for name in (MANIFEST, LOCK))
    # Unlike Path.exists, this does not raise for a folder that cannot be read.
    return any(os.access(folder / name, os.F_OK) for name in (MANIFEST, LOCK))


def open_corpus(folder: Location, made_from: dict[str, object] | None = None) -> Corpus:
    """The finished and whole corpus in `folder`, which must agree with all of `made_from`."""
    try:
        manifest = json.loads(read_bytes(folder / MANIFEST))
        if manifest["format_version"] != FORMAT_VERSION:
            raise UserError(
                f"{folder} has corpus format {manifest['format_version']}, and this version of "
                f"pretrain reads format {FORMAT_VERSION}. Upgrade, or prepare the corpus again."
            )
        if made_from and not made_from.items() <= manifest["made_from"].items():
            raise UserError(f"{folder} was prepared from other inputs.")
        build = folder / manifest["build"]
        blocks = blocks_of(build)
        kept = None if blocks else _Lease(build)
        tokenizer = Tokenizer.load(folder)
        if tokenizer.digest != manifest["tokenizer"]:
            raise UserError(f"The tokenizer in {folder} is not the one that made its tokens.")
        train = [TokenStream.open(build, entry, kept, blocks) for entry in manifest["train"]]
        return Corpus(tokenizer, train, TokenStream.open(build, manifest["valid"], kept, blocks))
    except FileNotFoundError as error:
        raise UserError(
            f"The preparation of {folder} has not finished. Run `pretrain prepare` again."
        ) from error
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise UserError(f"Cannot read {folder / MANIFEST}: {error!r}") from error


@contextmanager
def writing(folder: Location) -> Iterator[None]:
    """Marks `folder`, which must be new, empty or a corpus, as a corpus."""
    try:
        # Listing comes first: the lock of a process that starts meanwhile is not a stranger's file.
        if is_used(folder) and not is_corpus(folder):
            raise UserError(f"{folder} holds files that are not a corpus. Choose another --out.")
        make_folder(folder)
        _touch(folder / LOCK)
        yield
    except OSError as error:
        raise UserError(f"Cannot write the corpus {folder}: {error}") from error


@contextmanager
def claim(folder: Location) -> Iterator[lease.Hold]:
    """Makes this the only process that may replace the corpus in `folder`."""
    with writing(folder), _locked(folder) as hold:
        _delete_unused_builds(folder)
        try:
            yield hold
        finally:
            if hold.is_ours():
                _delete_unused_builds(folder)


@contextmanager
def _locked(folder: Location) -> Iterator[lease.Hold]:
    with ExitStack() as stack:
        for attempt in itertools.count():
            with suppress(BlockingIOError, lease.Taken):
                hold = stack.enter_context(_try_lock(folder))
                break
            if not attempt:
                log.info("Waiting for another process that is preparing %s", folder)
            time.sleep(RETRY_SECONDS)
        yield hold


@contextmanager
def _try_lock(folder: Location) -> Iterator[lease.Hold]:
    if not isinstance(folder, Path):
        with lease.held(folder, LOCK) as hold:
            yield hold
        return
    with (folder / LOCK).open("r+b") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield lease.Hold(folder, lambda: True)


def tidy(folder: Location) -> None:
    """Deletes builds that a kill or a past reader left, if no writer is at work in `folder`."""
    if not is_remote(folder):
        with suppress(OSError), _try_lock(folder):
            _delete_unused_builds(folder)


def new_build(folder: Location) -> Location:
    """An empty folder for shards, inside a claimed `folder`."""
    return _made(folder / f"tokens-{secrets.token_hex(8)}")


def shared_build(folder: Location, digest: str) -> Location:
    """The folder for the shards of all the processes that come with this digest."""
    build = _made(folder / f"tokens-{digest[:16]}")
    _touch(build / UNFINISHED)
    for other in _builds(folder):
        if other != build and (other / UNFINISHED).exists():
            log.warning(
                "The parts in %s do not count: they had other settings, or files with other"
                " paths, sizes or times",
                other,
            )
    return build


def _made(build: Location) -> Location:
    if not is_remote(build):
        make_folder(build)
        _touch(build / IN_USE)
    return build


def _touch(file: Location) -> None:
    if isinstance(file, Path):
        file.open("ab").close()
    elif not file.exists():
        write_once(file, b"")


def publish(
    build: Location,
    tokenizer: Tokenizer,
    made_from: dict[str, object],
    train: list[dict[str, Any]],
    valid: dict[str, Any],
) -> None:
    """Makes a finished build, with these entries from its writers, the folder's corpus."""
    folder = build.parent
    manifest = {
        "format_version": FORMAT_VERSION,
        "made_from": made_from,
        "tokenizer": tokenizer.digest,
        "build": build.name,
        "train": train,
        "valid": valid,
    }
    sync(build)
    _touch(build / IN_USE)
    remove(folder / MANIFEST)
    tokenizer.save(folder)
    write_atomically(folder / MANIFEST, json.dumps(manifest, indent=1).encode())
    sync(folder)
    for other in _builds(folder):
        remove(other / UNFINISHED)
        if is_remote(other) and other != build and (other / IN_USE).exists():
            log.info("%s is kept for any run that is reading it. Delete it when none is.", other)


def _builds(folder: Location) -> list[Location]:
    return [path for path in folder.iterdir() if BUILD_NAME.fullmatch(path.name)]


def _delete_unused_builds(folder: Location) -> None:
    manifest = folder / MANIFEST
    listed = read_bytes(manifest) if manifest.exists() else b""
    for build in _builds(folder):
        if build.name.encode() in listed or (build / UNFINISHED).exists():
            continue
        if isinstance(build, Path):
            with suppress(BlockingIOError), (build / IN_USE).open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # NFS keeps a folder for as long as a deleted file in it is open.
                shutil.rmtree(build, ignore_errors=True)
        elif not (build / IN_USE).exists():
            for file in build.iterdir():
                remove(file)
