"""A word to a line and a blank line after each sentence: CoNLL and CoNLL-U."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from pretrain.data.fields import plain
from pretrain.data.labelled.example import Columns, Row
from pretrain.data.labelled.limits import MOST_WORDS
from pretrain.data.labelled.tags import has_entities, is_entity_tag
from pretrain.data.labelled.text_file import TITLE_LINES, TextFile
from pretrain.data.labelled.values import shown
from pretrain.errors import UserError

SUFFIXES = {".conll", ".conllu", ".iob", ".iob2", ".bio", ".bmes"}
UNIVERSAL = ("id", "form", "lemma", "upos", "xpos", "feats", "head", "deprel", "deps", "misc")
WORD_NAMES = ("word", "token", "form", "text", "words", "tokens")
TAG_NAMES = ("label", "tag", "ner", "labels", "tags", "ner_tag", "ner_tags", "upos", "pos")
# `#` and `#tag` are also words.
COMMENT = re.compile(r"#\s*(?:[\w.: -]+ =(?: |$)|id \S+\s)")
# Ranges such as 3-4 repeat their words, and 3.1 is a word that the sentence leaves out.
NOT_A_WORD = re.compile(r"\d+[-.]\d+")
QUOTED_TAG = re.compile(r'"[\t ]"[^\s"]+"$')


class _Opening(NamedTuple):
    """What the first lines show."""

    header: list[str]
    first_line: int
    """After any header."""
    rows: dict[int, list[str]]
    """The cells of those lines that are sure to be meant as words."""
    has_tabs: bool

    @classmethod
    def of(cls, file: TextFile) -> "_Opening":
        others = ("#", "-DOCSTART-", " ", "\t")
        rows = {number: _split(line) for number, line in file.head if not line.startswith(others)}
        header, top = list[str](), 0
        for number, cells in itertools.islice(rows.items(), TITLE_LINES):
            if (names := set(map(plain, cells))) & {*WORD_NAMES} and names & {*TAG_NAMES}:
                if not _has_words_above(rows, number):
                    header, top = cells, number
                break
        lines = [line for number, line in file.head if number > top]
        untabbed = [line for line in lines if "\t" not in line]
        has_tabs = untabbed != lines and all(line.startswith(others[:2]) for line in untabbed)
        return cls(header, top + 1, {n: cells for n, cells in rows.items() if n > top}, has_tabs)


def _has_words_above(rows: dict[int, list[str]], top: int) -> bool:
    """`text POS` can be a word and its tag. A title does not end in one of the file's tags."""
    below = {(len(cells), *cells[-1:]) for number, cells in rows.items() if number > top}
    return any((len(cells), *cells[-1:]) in below for number, cells in rows.items() if number < top)


def is_conll(file: TextFile) -> bool:
    """Whether a file that might be plain text has a word and its tags on each line."""
    if file.suffix in SUFFIXES:
        return True
    opening = _Opening.of(file)
    widths = set(map(len, rows := opening.rows.values()))
    if len(widths) != 1 or min(widths) < 2:
        return False
    return opening.has_tabs or all(is_entity_tag(cells[-1]) for cells in rows)


def conll_rows(file: TextFile, columns: Columns, labelled: bool) -> Iterator[Row]:
    header, first_line, sample, has_tabs = _Opening.of(file)
    width = Counter(map(len, sample.values())).most_common(1)[0][0] if sample else 2
    numbers = [cells[0] for cells in sample.values() if not NOT_A_WORD.fullmatch(cells[0])]
    is_numbered = width > 2 and numbers[:1] in (["0"], ["1"]) and all(map(str.isdigit, numbers))
    is_universal = file.suffix == ".conllu" or (is_numbered and width == len(UNIVERSAL))
    names = UNIVERSAL if is_universal else tuple(map(plain, columns.header or header))
    width = len(names) or width
    word = _column(file, names, columns.text_column, WORD_NAMES, int(is_numbered))
    tag = _column(file, names, columns.label_column, TAG_NAMES, width - 1) if labelled else None
    file.note_title(first_line - 1)
    _refuse_title(file, sample)

    for is_blank, group in itertools.groupby(file.lines(first_line), lambda at: not at[1].strip()):
        if is_blank:
            continue
        fields: dict[str, list[str] | str] = {}
        words: list[str] = []
        tags, start = [], 0
        for number, line in group:
            cells = _split(line, width)
            if (
                not words
                and line[0] == "#"
                and (is_universal or _is_comment(line, width, has_tabs))
            ):
                if found := re.match(r"#\s*(?:sent_)?id = (.+)", line):
                    fields["id"] = found[1]
                continue
            is_marker = cells == header or cells[0] == "-DOCSTART-"
            if is_marker or (is_universal and NOT_A_WORD.fullmatch(cells[0])):
                continue
            if len(cells) != width:
                raise UserError(
                    f"{file.at(number)}: {shown(line)} has {len(cells)} columns, not {width}. "
                    "Each line must be one word and its tags."
                )
            if tag is not None:
                if tag == word or not cells[tag] or (is_universal and cells[tag] == "_"):
                    raise UserError(
                        f"{file.at(number)}: {shown(cells[word])} has no tag after a tab or space."
                    )
                tags.append(cells[tag])
            words.append(cells[word])
            start = start or number
            if len(words) > MOST_WORDS:
                raise UserError(
                    f"{file.at(start)}: this sentence has over {MOST_WORDS:,} words. Put a blank "
                    "line after each sentence."
                )
        if words:
            yield Row(file.at(start), fields | {"words": words, "tags": tags}, has_own_names=False)


def _refuse_title(file: TextFile, sample: dict[int, list[str]]) -> None:
    """A title of two words, or a header with unusual names, would pass for a word and its tag."""
    first, *others = [cells[-1] for cells in sample.values()] or ["O"]
    are_entities = len(others) >= 5 and has_entities(others) and all(map(is_entity_tag, others))
    if are_entities and not is_entity_tag(first):
        raise UserError(
            f"{file.at(min(sample))}: {shown(first)} is no tag like those below it. If this line "
            "is a title or a header, remove it."
        )


def _is_comment(line: str, width: int, has_tabs: bool) -> bool:
    is_word = "\t" in line if has_tabs else len(_split(line)) == width
    return bool(COMMENT.match(line)) or (" " in line and not is_word)


def _split(line: str, width: int = 0) -> list[str]:
    """Only tabs, or else ASCII spaces, separate: a word can be another blank, or even a space."""
    line = line.rstrip(" \t")
    delimiter = "\t" if "\t" in line else " "
    # A word can be in quotes as it stands, but a tag is so only where a spreadsheet put them.
    is_quoted = line.endswith('"') and QUOTED_TAG.search(line)
    cells = next(csv.reader([line], delimiter=delimiter)) if is_quoted else line.split(delimiter)
    cells = list(filter(None, (cell.strip(" ") for cell in cells)))
    return [" ", *cells] if line[0] in " \t" and len(cells) == width - 1 else cells


def _column(
    file: TextFile, names: tuple[str, ...], given: str | None, usual: tuple[str, ...], default: int
) -> int:
    if not given:
        return next((names.index(name) for name in usual if name in names), default)
    if plain(given) not in names:
        advice = f"The columns are {', '.join(names)}" if names else "Name them all with --header"
        raise UserError(f"{file.name}: there is no column {given!r}. {advice}.")
    return names.index(plain(given))
