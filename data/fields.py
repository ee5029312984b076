"""The names of records' fields, and of settings, as people write them."""

import re
from collections.abc import Collection

from pretrain.errors import UserError


def plain(name: str) -> str:
    """A name without what people vary: `Text Pair ` is `text_pair`."""
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().casefold())


def text_field(names: Collection[str], column: str, place: str) -> str:
    """The one of `names` that `--text-column` means: itself, or else its only other spelling."""
    found = [name for name in names if name == column]
    found = found or [name for name in names if plain(name) == plain(column)]
    if len(found) == 1:
        return found[0]
    fault = f"several fields could be {column!r}" if found else f"no field is named {column!r}"
    raise UserError(
        f"{place}: {fault}. There are {list(names)[:40]}. "
        "Name the one that holds the text with --text-column."
    )
