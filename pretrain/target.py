"""What `weigh` and `select` share: unlabelled text of a target domain in, and records out."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any

from annotated_types import Interval

from pretrain.data.labelled import TextColumn, read_texts
from pretrain.errors import UserError
from pretrain.files import Location, PathLike, full_path, new_file

_FLAGS = {
    "--data": "--target",
    "--text-column": "--target-column",
    "--header": "--target-header",
    "--encoding": "--target-encoding",
}
"""Those that a reader's messages name, and those that do the same for the target."""


@dataclass(frozen=True, kw_only=True)
class Target:
    target_column: str | None = None
    """The column of the text in --target, if it has an unusual name."""
    target_header: tuple[str, ...] = ()
    """A name for each column of --target, if it is a table with no header row."""
    target_encoding: str = TextColumn.encoding
    """The encoding of --target."""
    seed: Annotated[int, Interval(ge=0, lt=2**31)] = 0
    """Decides the domain classifier's samples and first weights."""

    def texts(self, target: Any) -> list[str]:
        """Of a file, or of a list of texts or records."""
        given = TextColumn(
            text_column=self.target_column, header=self.target_header, encoding=self.target_encoding
        )
        try:
            return [example.text for example in read_texts(target, given) if example.text.strip()]
        except UserError as error:
            message = re.sub("--[a-z-]+", lambda flag: _FLAGS.get(flag[0], flag[0]), str(error))
            raise UserError(message) from error


def records_file(out: PathLike) -> Location:
    """Refused now, rather than after the work."""
    if (file := full_path(out)).suffix != ".jsonl" or file.exists():
        raise UserError(f"--out names a new .jsonl file, not {out}.")
    return file


def write_records(file: Location, records: Iterable[dict[str, Any]]) -> None:
    with new_file(file) as written:
        for record in records:
            written.write(json.dumps(record, ensure_ascii=False).encode() + b"\n")
