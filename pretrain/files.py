"""Where things are stored, and how they are written so that a crash leaves no half of them."""

import json
import os
import secrets
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO, Union

from pretrain import bucket
from pretrain.errors import UserError

if TYPE_CHECKING:
    from etils import epath

PathLike = str | os.PathLike[str]
Location = Union[Path, "epath.Path"]
"""On a disk or in a bucket. The two differ in `stat` and `mkdir`: see `size_of`, `make_folder`."""
PARTIAL = ".partial"
UPLOADING = ".pretrain-upload" + PARTIAL
"""Lists the files of a folder in a bucket, until they have all arrived."""


def is_remote(path: PathLike) -> bool:
    return os.fspath(path).startswith(bucket.PREFIX)


def full_path(path: PathLike) -> Location:
    """The absolute form of a path that a user gave, on a disk or in a bucket that answers."""
    if is_remote(path):
        from etils import epath

        bucket.check_reachable(path)
        return epath.Path(os.fspath(path))
    if "://" in os.fspath(path):
        raise UserError(f"{path} is not a local path or a gs:// one. Copy or mount it first.")
    return local_path(path)


def local_path(path: PathLike) -> Path:
    """The absolute form of a path that must be on this machine."""
    if "://" in os.fspath(path):
        raise UserError(f"{path} is not a local path. Copy or mount it first.")
    return Path(path).expanduser().resolve()


def cache_folder(name: str) -> Path:
    """A folder for things that can be made again, such as compiled steps."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "pretrain"
    return local_path(os.environ.get("PRETRAIN_CACHE") or default) / name


def size_of(file: Location) -> int:
    """In bytes, and 0 for a file that is not there."""
    if isinstance(file, Path):
        return file.stat().st_size if file.is_file() else 0
    return bucket.describe(file)["size"]


@contextmanager
def open_binary(file: Location) -> Iterator[BinaryIO]:
    """For reading. An object in a bucket is fetched by range, ahead of the reader."""
    if isinstance(file, Path):
        with file.open("rb") as opened:
            yield opened
        return
    with bucket.explained("read", file), bucket.client().open(str(file), "rb") as opened:
        # Such an object has no ranges, and its listed size is not that of what is served.
        if opened.details.get("contentEncoding") == "gzip":
            raise UserError(
                f"{file} is stored with Content-Encoding: gzip. Upload it plain, or as a .gz file."
            )
        yield opened


def refuse_pointer(file: Location) -> None:
    """A clone without Git LFS has a few lines of text in the place of each large file."""
    with suppress(OSError):  # Whoever reads the file next can say better what is wrong with it.
        if 0 < size_of(file) < 1024 and file.read_bytes().startswith(b"version https://git-lfs."):
            raise UserError(f"{file} is only a Git LFS pointer. Fetch it with `git lfs pull`.")


def download(file: Location, target: Path) -> None:
    """Copies a file to the disk, where it appears whole or not at all."""
    with _partial_of(target) as partial:
        with open_binary(file) as original, partial.open("wb") as copy:
            shutil.copyfileobj(original, copy, 2**24)
        sync(partial)
        partial.replace(target)


def make_folder(folder: Location) -> None:
    """A bucket needs none, and `mkdir` there may try to create the bucket itself."""
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)


def sync(path: Location) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    if is_remote(path):
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Location, content: bytes) -> None:
    """Replaces a file, so that a reader finds either all the old content or all the new."""
    if is_remote(path):
        bucket.write(path, content)
        return
    partial = path.with_name(path.name + PARTIAL)
    partial.write_bytes(content)
    sync(partial)
    partial.replace(path)


def write_once(path: Location, content: bytes) -> None:
    """Writes a whole file unless it is there. Of several processes that try, one succeeds."""
    with suppress(FileExistsError):
        if not isinstance(path, Path):
            bucket.write(path, content, mode="create")
            return
        with _partial_of(path) as partial:
            partial.write_bytes(content)
            sync(partial)
            path.hardlink_to(partial)


@contextmanager
def _partial_of(path: Path) -> Iterator[Path]:
    partial = path.with_name(f".{secrets.token_hex(8)}{PARTIAL}")
    try:
        yield partial
    finally:
        partial.unlink(missing_ok=True)


def is_used(path: Location) -> bool:
    """Whether it is a file, or a folder with anything in it."""
    if not path.exists():
        return False
    if isinstance(path, Path) or not path.is_dir():
        return not path.is_dir() or any(path.iterdir())
    # A console stores an empty folder as an object, which is then listed as the folder itself.
    inside = bucket.client().ls(str(path))
    return any(f"{bucket.PREFIX}{name}" != str(path) for name in inside)


@contextmanager
def new_file(path: Location) -> Iterator[BinaryIO]:
    """Yields a local file that becomes `path` only once the block has finished."""
    if path.exists():
        raise UserError(f"{path} already exists. Choose another --out.")
    make_folder(path.parent)
    with replacing_file(path) as file:
        yield file


@contextmanager
def replacing_file(path: Location) -> Iterator[BinaryIO]:
    """Yields a local file that takes the place of `path`, and its mode, once it is whole."""
    with _partial_of(
        path if isinstance(path, Path) else Path(tempfile.gettempdir(), "_")
    ) as partial:
        with partial.open("wb") as file:
            if isinstance(path, Path) and path.exists():
                shutil.copymode(path, partial)
            yield file
        if isinstance(path, Path):
            sync(partial)
            partial.replace(path)
        else:
            with bucket.explained("write", path):
                bucket.client().put_file(str(partial), str(path))


def new_folder(path: Location) -> AbstractContextManager[Path]:
    """Yields a local scratch folder that becomes `path` only once the block has finished."""
    if is_used(path) and not (is_remote(path) and (path / UPLOADING).exists()):
        raise UserError(f"{path} already exists and is not an empty folder. Choose another --out.")
    return _renamed_to(path) if isinstance(path, Path) else _uploaded_to(path)


@contextmanager
def _uploaded_to(path: Location) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(PARTIAL) as scratch:
        (content := Path(scratch, "content")).mkdir()
        yield content
        names = [str(file.relative_to(content)) for file in content.rglob("*") if file.is_file()]
        listing = path / UPLOADING
        with bucket.explained("write", path):
            for left in json.loads(listing.read_bytes()) if listing.exists() else []:
                remove(path / left)
            bucket.write(listing, json.dumps(names).encode())
            # The small files, which tell other programs what a folder is, arrive last.
            for name in sorted(names, key=lambda name: -size_of(content / name)):
                bucket.client().put_file(str(content / name), str(path / name))
            remove(listing)


def remove(file: Location) -> None:
    """Deletes a file, if it is there. In a bucket, `unlink` would read its name as a pattern."""
    with suppress(FileNotFoundError):
        if isinstance(file, Path):
            file.unlink()
        else:
            with bucket.explained("delete", file):
                bucket.client().rm_file(str(file))


@contextmanager
def _renamed_to(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    # These two cannot be replaced, so they are filled.
    stays = path == Path.cwd() or path.is_mount()
    scratch = Path(tempfile.mkdtemp(PARTIAL, f".{path.name}.", path if stays else path.parent))
    try:
        # mkdtemp's own folder is private to its owner; one inside it follows the umask.
        (content := scratch / "content").mkdir()
        yield content
        for written in content.rglob("*"):
            sync(written)
        for finished in list(content.iterdir()) if stays else [content]:
            finished.replace(path / finished.relative_to(content))
    finally:
        shutil.rmtree(scratch)
