"""How raw files are read. `--help` imports this, so it imports nothing heavy."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Reading:
    """How raw files become documents."""

    text_column: str = "text"
    """The field or column that holds the text in JSONL, Parquet, CSV and TFDS records."""
    documents: Literal["file", "paragraph", "line"] = "file"
    """What a document is in plain text. Blank lines separate paragraphs."""
    encoding: str = "utf-8"
    """The encoding of text, JSONL and CSV files, such as gb18030, latin-1 or utf-16."""
