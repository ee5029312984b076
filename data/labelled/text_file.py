"""A text file that can be looked into before it is read, and read more than once."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from pretrain.data import formats, text
from pretrain.files import Location

HEAD_LINES = 200
TITLE_LINES = 30
"""A header is among this many of the first lines that are not blank."""

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextFile:
    path: Location
    name: str
    """As the user gave it."""
    encoding: str

    @property
    def suffix(self) -> str:
        return formats.format_suffix(self.path)

    def at(self, line: int) -> str:
        return f"{self.name}, line {line}"

    def note_title(self, top: int) -> None:
        """Tells the user of any lines that are passed over, above the line `top`."""
        if top > self.head[0][0]:
            log.info("%s: taking what is above this as a title", self.at(top))

    def blocks(self) -> Iterator[str]:
        return text.read_blocks(self.path, self.encoding)

    def lines(self, first: int = 1) -> Iterator[tuple[int, str]]:
        numbered = text.numbered_lines(self.blocks(), self.path)
        return (line for line in numbered if line[0] >= first)

    @cached_property
    def opening(self) -> str:
        """About a block of the text, or all of it if that is less."""
        opening = ""
        for block in self.blocks():
            if len(opening := opening + block) >= text.BLOCK_BYTES // 4:
                break
        return opening

    @cached_property
    def head(self) -> list[tuple[int, str]]:
        """The first lines that are not blank, as far as the opening has them whole."""
        *whole, rest = self.opening.split("\n", 10 * HEAD_LINES)
        filled = [line for line in enumerate(whole or [rest], 1) if line[1].strip()]
        return filled[:HEAD_LINES]
