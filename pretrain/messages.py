"""Progress and warnings go to stderr, through the logger named `pretrain`."""

import logging
import sys
from contextlib import suppress


class _Stderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(self.format(record))


def say(message: str) -> None:
    """A reader that has gone, such as `tee` after Ctrl-C, must not cost a run its last save."""
    if sys.stderr is None:  # It was closed at the start, and `print` would take stdout instead.
        return
    with suppress(OSError):
        # Looked up each time, since a progress bar replaces it in order to stay below the lines.
        print(message, file=sys.stderr, flush=True)


def show_messages() -> None:
    """Does nothing in a program that has given the logger a handler of its own."""
    logger = logging.getLogger("pretrain")
    if not logger.handlers:
        logger.addHandler(_Stderr())
        logger.setLevel(logger.level or logging.INFO)
        logger.propagate = False
