"""A flag, as both the parser and the help see it, and the flags that several commands share."""

from typing import NamedTuple


class Flag(NamedTuple):
    name: str
    """Such as `--data`. Without dashes, it is the keyword of an argument given by position."""
    value: str
    """What follows it: nothing for a switch, and a name with `...` for one or more."""
    text: str
    required: bool = False
    rare: bool = False
    """Whether only --help-all lists it."""
    action: str = "store"

    @property
    def is_positional(self) -> bool:
        return not self.name.startswith("-")

    @property
    def spellings(self) -> list[str]:
        return [self.name] if self.value else [self.name, f"--no-{self.name[2:]}"]

    def __str__(self) -> str:
        return self.value if self.is_positional else f"{self.name} {self.value}".strip()


def sources(name: str, text: str, required: bool = False, rare: bool = False) -> Flag:
    return Flag(name, "SOURCE...", text, required, rare, action="extend")


RAW_TEXT = "Text, JSONL, CSV or Parquet files, folders, globs, tfds:NAME or a prepared corpus."
LABELLED = "CSV, TSV, JSONL, Parquet, CoNLL, SQuAD JSON, aligned files A,B or tfds:NAME."
MODEL = Flag(
    "model",
    "MODEL",
    "A run folder, a checkpoint, an export, a Hugging Face folder or id, or word vectors.",
    required=True,
)
TEXTS = Flag("--data", "FILE", "A text on each line or in each record. - is stdin.", required=True)
JSON = Flag("--json", "", "Print the result as JSON.")
