"""One cell as a text, a name, a number or a list. Errors do not yet say where."""

import ast
import math
import re
import unicodedata
from decimal import Decimal
from typing import Any

from pretrain.data.characters import UNSPACED
from pretrain.errors import UserError

NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
WHOLE_NUMBER = re.compile(r"-?\d{1,12}(\.0*)?")
WITH_COMMA = re.compile(r"[-+−]?\d*,\d+([eE][-+]?\d+)?")
MAYBE_THOUSANDS = re.compile(r"[-+−]?[1-9]\d{0,2},\d{3}")
# What pandas writes into a CSV cell for a list, or without the commas for an array.
_QUOTED = r"""'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+\""""
_STRINGS = re.compile(rf"\[\s*(?:(?:{_QUOTED})[,\s]*+)*+\]")
_NUMBERS = re.compile(r"\s*\[[\d.,\s]+\]\s*")

split_words = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+").findall


def shown(value: object) -> str:
    """Enough of a value for a message."""
    written = repr(value[:60] if isinstance(value, str) else value)
    return written if len(written) <= 60 else f"{written[:57]}..."


def as_text(value: Any, column: str) -> str:
    """A missing value is empty, and a number is as it was written."""
    try:
        if isinstance(value, str):
            if not value.isascii():
                value.encode()  # JSON can spell half of a surrogate pair, which UTF-8 cannot.
            return str(value)
        if isinstance(value, bytes):
            return value.decode()
    except UnicodeError as error:
        raise UserError(f"{column!r} is not valid Unicode: {error}.") from error
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, int | float | Decimal):
        return str(value)
    raise UserError(f"{column!r} holds {shown(value)}, where one text or number is needed.")


def as_name(value: Any, column: str) -> str:
    if not (name := as_text(value, column).strip()):
        raise UserError(f"{column!r} is empty. Give the row a label, or remove it.")
    return name


def as_number(value: Any, column: str) -> float:
    written = unicodedata.normalize("NFKC", as_name(value, column)).replace("−", "-")
    if MAYBE_THOUSANDS.fullmatch(written):
        decimal, whole = written.replace(",", "."), written.replace(",", "")
        raise UserError(f"{written} in {column!r} could be {decimal} or {whole}. Write it as one.")
    if WITH_COMMA.fullmatch(written):
        written = written.replace(",", ".")
    if not NUMBER.fullmatch(written) or not math.isfinite(number := float(written)):
        raise UserError(f"{column!r} holds {shown(value)}, which is not a finite number.")
    return number


def as_list(value: Any, column: str) -> list[str] | None:
    """The texts in a list, or in a cell that spells one. None for anything else."""
    if isinstance(value, str) and value.startswith("[") and _STRINGS.fullmatch(value.rstrip()):
        try:
            value = [ast.literal_eval(item) for item in re.findall(_QUOTED, value)]
        except (SyntaxError, ValueError):
            return None
    return [as_text(item, column) for item in value] if isinstance(value, list | tuple) else None


def as_labels(value: Any, column: str) -> list[str] | None:
    """As `as_list`, but a cell may also spell a list of numbers."""
    if isinstance(value, str) and _NUMBERS.fullmatch(value):
        return re.findall(r"[\d.]+", value)
    return as_list(value, column)


def as_tags(value: Any, column: str) -> list[str]:
    listed = as_labels(value, column)
    return (
        as_text(value, column).split() if listed is None else [as_name(t, column) for t in listed]
    )
