"""Results go to stdout, whatever its encoding is and whether or not anyone still reads it."""

import codecs
import json
import os
import sys
from typing import Any


class ReaderGone(Exception):
    """The reader of stdout, such as `head`, has seen enough. Any other broken pipe is an error."""


def show(text: str, end: str = "\n") -> None:
    """Prints at once. A character that the encoding lacks is written as an escape."""
    try:
        print(text.encode(_encoding(), "backslashreplace").decode(_encoding()), end=end, flush=True)
    except OSError as error:
        # Python would try to write the rest again as it exits, and complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            raise ReaderGone from None
        raise


def show_json(value: Any) -> None:
    """JSON is read as UTF-8, so in any other encoding it keeps to ASCII, and loses nothing."""
    show(json.dumps(value, ensure_ascii=_encoding() != "utf-8"))


def show_scores(scores: dict[str, float], as_json: bool) -> None:
    from pretrain.hosts import is_leader

    if not is_leader():
        return
    if as_json:
        show_json(scores)
        return
    for name, value in scores.items():
        show(f"{name.replace('_', ' '):14} {round(value, 4):,}")


def _encoding() -> str:
    return codecs.lookup(getattr(sys.stdout, "encoding", None) or "utf-8").name
