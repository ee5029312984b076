"""Whatever is written in a format is read back, however the file was saved."""

import csv
import gzip
import io
import json
from pathlib import Path

import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from pretrain.data.labelled import TASKS, Answer, Columns, read_examples
from pretrain.errors import UserError

pytestmark = pytest.mark.quick
seeded = settings(
    max_examples=20,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


def some(strategy, fewest=1):
    return st.lists(strategy, min_size=fewest, max_size=4)


LINES = st.text('ab ",;\t\\好\u2028𠮷', max_size=8).map("x{}y".format)
TEXTS = some(LINES).map("\n".join)
WORDS = st.sampled_from(["a", "#", '"', ",", "好", "7", "O", "\u3000"])
NAMES = st.sampled_from(["NA", "007", "1.0", "1", "null", "-", "true", "好"])
WAYS = st.sets(st.sampled_from(["mark", "crlf", "unended", "gzip", "utf-16"]))


@pytest.fixture
def saved(read):
    """Reads text that was saved in several `ways` at once."""

    def run(task, name, text, ways, **options):
        text = text.removesuffix("\n") if "unended" in ways else text
        text = text.replace("\n", "\r\n") if "crlf" in ways else text
        encoding = "utf-16" if "utf-16" in ways else "utf-8"
        content = ("\ufeff" * ("mark" in ways and encoding == "utf-8") + text).encode(encoding)
        if "gzip" in ways:
            name, content = f"{name}.gz", gzip.compress(content)
        return read(task, name, content, encoding=encoding, **options)

    return run


def table(rows, **dialect):
    csv.writer(written := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return written.getvalue()


def jsonl(records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def pairs(examples):
    return [(example.text, example.label) for example in examples]


@seeded
@given(
    some(st.tuples(TEXTS, NAMES)),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([[], [[]], [["Reviews"], ["May, 2020", ""], []]]),
    WAYS,
)
def test_tables(saved, rows, delimiter, quoting, title, ways):
    # A tab and then a line break can look like two whole rows with a stray quote in each.
    is_ambiguous = delimiter == "\t" and quoting == csv.QUOTE_MINIMAL
    assume(not (is_ambiguous and any("\t" in text and "\n" in text for text, _ in rows)))
    text = table([*title, ("Text", " label"), *rows, []], delimiter=delimiter, quoting=quoting)
    assert pairs(saved("classify", "a.csv", text, ways)) == rows


@seeded
@given(st.lists(st.sampled_from(['"a', 'a"', '"a"', '"a" b', "a", '"']), min_size=1, max_size=6))
def test_stray_quotes_in_tsv_swallow_no_row(read, texts):
    content = "text\tlabel\n" + "".join(f"{text}\t1\n" for text in texts)
    assert [example.text for example in read("classify", "a.tsv", content)] == texts


@seeded
@given(some(st.floats(-1e20, 1e20)), st.sampled_from([",.", ";.", ";,"]), WAYS)
def test_numbers(saved, numbers, marks, ways):
    rows = [("a", str(number).replace(".", marks[1])) for number in numbers]
    text = table([("text", "score"), *rows], delimiter=marks[0])
    assert [example.label for example in saved("regress", "a.csv", text, ways)] == numbers


@seeded
@given(some(st.tuples(TEXTS, NAMES)), st.sampled_from(["a.jsonl", "a.json", "a"]), WAYS)
def test_json(saved, rows, name, ways):
    records = [{"text": text, "Label": label} for text, label in rows]
    text = json.dumps(records, indent=1) if name == "a.json" else jsonl(records)
    assert pairs(saved("classify", name, text, ways)) == rows


@seeded
@given(some(st.tuples(TEXTS, NAMES)))
def test_parquet(read, rows):
    import pyarrow as pa
    import pyarrow.parquet

    columns = pa.table(list(zip(*rows, strict=True)), ["text", "label"])
    pyarrow.parquet.write_table(columns, written := io.BytesIO())
    for name in ("a.parquet", "-"):
        assert pairs(read("classify", name, written.getvalue())) == rows


@seeded
@given(some(some(st.tuples(WORDS, st.sampled_from(["O", "B-X"])))), st.sampled_from("\t "), WAYS)
def test_conll(saved, sentences, space, ways):
    text = "\n".join("".join(f"{word}{space}{tag}\n" for word, tag in s) for s in sentences)
    examples = saved("tag", "a.conll", text, ways)
    assert [list(zip(e.words, e.label, strict=True)) for e in examples] == sentences


@seeded
@given(some(st.tuples(TEXTS, TEXTS, TEXTS)), WAYS)
def test_squad(saved, parts, ways):
    right = [(before + text + after, Answer(text, len(before))) for before, text, after in parts]
    paragraphs = [
        {"context": c, "qas": [{"question": "?", "answers": [{"text": a, "answer_start": start}]}]}
        for c, (a, start) in right
    ]
    text = json.dumps({"data": [{"paragraphs": paragraphs}]}, ensure_ascii=False, indent=1)
    assert [(e.pair, *e.label) for e in saved("qa", "a.json", text, ways)] == right


@seeded
@given(some(st.tuples(st.permutations("0129"), st.integers(0, 3))), st.booleans(), WAYS)
def test_choices_get_the_right_label_or_are_refused(saved, rows, by_text, ways):
    cells = [("?", *choices, choices[index] if by_text else index) for choices, index in rows]
    text = table([("question", *"ABCD", "answer"), *cells])
    try:
        found = saved("choose", "a.csv", text, ways)
    except UserError as error:
        assert "place of a choice or its text" in str(error)
    else:
        assert [(list(example.choices), example.label) for example in found] == rows


@seeded
@given(some(st.tuples(TEXTS, TEXTS)), WAYS)
def test_chats(saved, rows, ways):
    turns = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in rows]
    examples = saved("instruct", "a.jsonl", jsonl({"messages": each} for each in turns), ways)
    assert [(example.text, *example.label) for example in examples] == rows


@seeded
@given(some(st.tuples(LINES, NAMES)), WAYS)
def test_fasttext(saved, rows, ways):
    text = "".join(f"__label__{label} {line}\n" for line, label in rows)
    assert pairs(saved("classify", "a.train", text, ways)) == rows


@seeded
@given(some(st.tuples(LINES, LINES)), st.sampled_from(["", "\n", "\n\n"]))
def test_aligned_files(read, rows, ending):
    inputs, targets = zip(*rows, strict=True)
    Path("a.en").write_text("\n".join(inputs) + ending, "utf-8-sig")
    Path("a.de").write_text("\n".join(targets), "utf-8", newline="\r\n")
    examples = read_examples("text2text", "a.en,a.de", Columns())
    assert [(example.text, *example.label) for example in examples] == rows


@seeded
@given(some(LINES | st.just("")), LINES, WAYS)
def test_plain_text(saved, lines, last, ways):
    examples = saved("classify", "a.txt", "\n".join([*lines, last, ""]), ways, labelled=False)
    assert [example.text for example in examples] == [*lines, last]


PIECES = ["text", "label", "tags", "a", "1", "Total", "O", *',;\t\n\n" #[]{}:', "text,label\n"]


@settings(seeded, max_examples=100)
@given(
    st.lists(st.sampled_from(PIECES), max_size=20).map("".join),
    st.sampled_from(["a.csv", "a.tsv", "a.txt", "a.conll", "a.json"]),
    st.sampled_from(TASKS),
    st.booleans(),
    st.sampled_from([(), ("text",), ("text", "label")]),
)
def test_anything_else_is_read_or_refused_by_name(read, text, name, task, labelled, header):
    try:
        read(task, name, text, labelled=labelled, header=header)
    except UserError as error:
        assert str(error).startswith(name)
