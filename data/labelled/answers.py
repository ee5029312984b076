"""The answers to a question, checked against their context. Errors do not yet say where."""

import ast
import re
from typing import Any

from pretrain.data.labelled.example import Answer
from pretrain.data.labelled.values import WHOLE_NUMBER, as_list, as_tags, as_text, shown
from pretrain.errors import UserError

# SQuAD's answers as pandas and `datasets` write them into a CSV cell.
SPELT_ANSWERS = re.compile(r"""\[?\{["'](text|answer_start)["']:""")
NUMPY_ARRAY = re.compile(r"array\((\[.*?\])(?:,\s+dtype=\w+)?\)", re.DOTALL)


def answer_text(answer: Any) -> Any:
    return answer.get("text", answer) if isinstance(answer, dict) else answer


def as_answers(value: Any, starts: Any, context: str, column: str) -> tuple[Answer, ...]:
    """From a list of records as in SQuAD, two lists as in `datasets`, or one text and offset."""
    if isinstance(value, str) and SPELT_ANSWERS.match(value):
        try:
            value = ast.literal_eval(NUMPY_ARRAY.sub(r"\1", value))
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError) as error:
            raise UserError(f"cannot read the answers {shown(value)}.") from error
        if isinstance(value, dict):
            value, starts = value.get("text", value), value.get("answer_start")
    listed = value if isinstance(value, list | tuple) else as_list(value, column)
    given = [value] if listed is None else listed
    if starts is None:
        starts = [item.get("answer_start") if isinstance(item, dict) else None for item in given]
    elif listed is None:
        starts = [starts]
    else:
        starts = starts if isinstance(starts, list | tuple) else as_tags(starts, "answer_start")
    if len(starts) != len(given):
        raise UserError(f"there are {len(given)} answers but {len(starts)} offsets.")
    texts = [as_text(answer_text(item), column) for item in given]
    return tuple(
        _located(text, as_text(start, "answer_start").strip(), context)
        for text, start in zip(texts, starts, strict=True)
        if text.strip()
    )


def _located(text: str, offset: str, context: str) -> Answer:
    if (first := context.find(text)) < 0:
        raise UserError(f"the answer {shown(text)} is not in its context.")
    if not offset:
        return Answer(text, first)
    if not WHOLE_NUMBER.fullmatch(offset) or (start := int(float(offset))) < 0:
        raise UserError(f"answer_start is {shown(offset)}, not a count of characters.")
    if not context.startswith(text, start):
        raise UserError(
            f"the answer {shown(text)} is not at its offset {start}, where the context has "
            f"{shown(context[start : start + len(text)])}. It is at character {first}."
        )
    return Answer(text, start)
