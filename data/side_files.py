"""Small files that are read whole: lists of words, config files, tokenizers and manifests."""

import json
from typing import Any, BinaryIO

from pretrain.data.fields import plain
from pretrain.data.text import open_plain, read_blocks
from pretrain.errors import UserError
from pretrain.files import Location, PathLike, full_path

LARGEST_FILE = 250_000_000


def read_bytes(path: Location) -> bytes:
    """A file as it is stored. The system's errors are left to the caller."""
    with path.open("rb") as file:
        return _bounded(file, path)


def read_text(path: Location, encoding: str = "utf-8", flag: str | None = None) -> str:
    """All of `read_blocks`."""
    whole = ""
    for block in read_blocks(path, encoding, flag):
        whole += block
        _check_size(len(whole), path)
    return whole


def read_words(path: PathLike, encoding: str) -> list[str]:
    """The lines of a list that are not blank, without the spaces around them."""
    lines = read_text(full_path(path), encoding, "--words-encoding").splitlines()
    # Files that were joined keep their byte-order marks.
    return [word for line in lines if (word := line.removeprefix("\ufeff").strip())]


def read_config(path: Location) -> dict[str, Any]:
    """A JSON object of settings, in which `"Learning Rate"` is `learning_rate`."""
    with open_plain(path) as file:
        content = _bounded(file, path)
    if not isinstance(config := parse_json(content, path, object_pairs_hook=_named_once), dict):
        raise UserError(f"{path.name} is not one JSON object of settings.")
    return config


def parse_json(content: bytes, path: Location, **options: Any) -> Any:
    try:
        return json.loads(content, **options)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path.name} is not valid JSON: {error}.") from error


def _named_once(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for written, value in pairs:
        if (name := plain(written)) in settings:
            raise UserError(f"{name} is set twice.")
        settings[name] = value
    return settings


def _bounded(file: BinaryIO, path: Location) -> bytes:
    content = file.read(LARGEST_FILE + 1)
    _check_size(len(content), path)
    return content


def _check_size(size: int, path: Location) -> None:
    if size > LARGEST_FILE:
        raise UserError(f"{path.name} is over {LARGEST_FILE // 10**6} MB, too large for its kind.")
