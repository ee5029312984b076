import bz2
import csv
import gzip
import io
import logging
import lzma
from collections import Counter

import pytest

from pretrain.data.labelled import TextColumn, read_texts
from pretrain.errors import UserError

ROWS = [('He said "no", twice', "NA"), ("很好；\n真的", "007"), ("a;b\tc", "1.0"), ("null", "-")]


def table(rows=ROWS, header=("text", "label"), **dialect):
    written = io.StringIO()
    csv.writer(written, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return written.getvalue()


def pairs(examples):
    return [(example.text, example.label) for example in examples]


SAVED = {
    "clean.csv": table(),
    "mark.csv": "\ufeff" + table(),
    "crlf.csv": table().replace("\n", "\r\n"),
    "unended.csv": table().rstrip(),
    "blank.csv": "\n" + table([[], *ROWS[:2], ["", ""], [" "], *ROWS[2:], []]),
    "title.csv": 'Reviews,\n"Exported: 1 May, 2020"\nBy,me\n\n' + table(),
    "one-word-title.csv": "Review\n\n" + table(),
    "wrapped.csv": table([(*row, "") for row in ROWS], ("text", "label", "Free\nnotes")),
    "total.csv": table([*ROWS, ("Total:", "8")]),
    "hint.csv": "sep=;\n" + table(delimiter=";"),
    "names.csv": table(header=(" Text ", "LABEL")),
    "tabs.csv": table(delimiter="\t"),
    "spreadsheet.tsv": table(delimiter="\t"),
    "quoted.txt": table(quoting=csv.QUOTE_ALL),
    "trailing.csv": table([(*row, "") for row in ROWS], ("text", "label", "")),
    "indexed.csv": table([(n, *row) for n, row in enumerate(ROWS)], ("", "review", "sentiment")),
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "packed.CSV.gz": gzip.compress(table().encode(), mtime=0),
    "packed.csv.bz2": bz2.compress(table().encode()),
    "packed.tsv.xz": lzma.compress(table(delimiter="\t").encode()),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_clean_result(read, name):
    for source in (name, "-"):
        assert pairs(read("classify", source, SAVED[name])) == ROWS
        bare = read("classify", source, SAVED[name], labelled=False)
        assert pairs(bare) == [(text, None) for text, _ in ROWS]


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16"])
def test_another_encoding_is_named_not_guessed(read, encoding):
    content = table().encode(encoding)
    assert pairs(read("classify", "a.csv", content, encoding=encoding)) == ROWS
    with pytest.raises(UserError, match="--encoding"):
        read("classify", "a.csv", content)


def test_where_is_the_line_on_which_a_record_begins(read):
    examples = read("classify", "a.csv", "A title\n" + table())
    assert [example.where for example in examples] == [f"a.csv, line {n}" for n in (3, 4, 6, 7)]


@pytest.mark.parametrize(
    ("content", "values"),
    [
        ("text;score\na;4,750\nb;3\n", [4.75, 3]),
        ('text,score\na,"4,750"\nb,"-2,5"\n', [4.75, -2.5]),
        ("text\tscore\na\t4.750\nb\t−1e2\n", [4.75, -100]),
    ],
)
def test_decimal_commas(read, content, values):
    assert [example.label for example in read("regress", "a.csv", content)] == values


@pytest.mark.parametrize(
    ("task", "content", "message"),
    [
        ("classify", "Title\ntext,mood\na,b\n", "line 2: no column .* 'text', 'mood'.*--label-col"),
        ("classify", "1,nice\n0,comment\n", "line 1: .*--header"),
        (
            "classify",
            "review,body,label\na,b,1\n",
            "line 1: the text could be in 'review' or 'body'",
        ),
        ("classify", "text,label,label\na,1,2\n", "2 columns are named 'label'"),
        ("classify", "text,label\na,1\nb, c,1\n", "line 3: there are 3 cells"),
        ("classify", "text\tlabel\na\t1\nb\n", "line 3: there are 1 cells"),
        ("classify", 'text,label\n"a,1\nb,0\n', "line 2: a quote"),
        ("classify", 'text,label\n"a,1\n"b",0\n', "line 2: a quote"),
        ("classify", "text,label\na,1\nlabel,text\n0,b\n", "line 3: .* another order"),
        ("classify", "text,label\na,\n", "line 2: 'label' is empty"),
        ("classify", "text,label\n,1\n", "holds no examples. Skipped for empty text: 1"),
        ("classify", "", "holds no examples"),
        ("regress", "text,score\na,nan\n", "line 2: .* not a finite number"),
        ("regress", "text,score\na,1e999\n", "line 2: .* not a finite number"),
        ("regress", 'text,score\na,"1,234"\n', "line 2: .* 1.234 or 1234"),
        ("regress", "text;score\na;2,5\nb;1.234\n", "line 3: .* decimal comma"),
    ],
)
def test_a_fault_is_named_with_its_place(read, task, content, message):
    with pytest.raises(UserError, match=f"^a.csv.*{message}"):
        read(task, "a.csv", content)


def test_flags_name_the_columns(read):
    content = "text,My Title,Mood,label\nx,a,good,1\n"
    [example] = read(
        "classify",
        "a.csv",
        content,
        text_column="my_title",
        pair_column="text",
        label_column="mood",
    )
    assert (example.text, example.pair, example.label) == ("a", "x", "good")
    with pytest.raises(UserError, match=r"no column 'body'.*'text', 'My Title'"):
        read("classify", "a.csv", content, text_column="body")


@pytest.mark.parametrize(
    "first", ["", "label,text\n", "Class Index,Review\n", "News,\n\nlabel,text\n"]
)
def test_a_given_header_replaces_the_files_own(read, first):
    examples = read("classify", "a.csv", f"{first}1,a\n0,b\n", header=("label", "text"))
    assert pairs(examples) == [("a", "1"), ("b", "0")]


def test_several_labels_in_a_cell(read):
    content = "text,tags\na,x| y|x\nb,\nc,z\n"
    expected = [("a", ("x", "y")), ("b", ()), ("c", ("z",))]
    assert pairs(read("classify", "a.csv", content, label_separator="|")) == expected
    for cell in ("['x', 'y']", "['x' 'y']", '["x","y"]'):
        saved = table([("a", cell), ("b", "[]"), ("c", "['z']")])
        assert pairs(read("classify", "a.csv", saved)) == expected


def test_harmless_rows_are_counted_and_only_where_labels_are_read(read):
    content = "sentence1\tsentence2\tgold_label\na\tb\t-\n \t\tneutral\nc\t\tneutral\n"
    assert pairs(read("classify", "a.tsv", content, skipped=(skipped := Counter()))) == [
        ("c", "neutral")
    ]
    assert skipped == {"no gold label": 1, "empty text": 1}
    assert len(read("classify", "a.tsv", content, labelled=False)) == 3


@pytest.mark.parametrize("dialect", [{"delimiter": "\t"}, {"delimiter": ";", "quoting": 1}])
def test_cola_needs_no_header_however_it_was_saved(read, dialect):
    rows = [("gj04", "1", "", "Good, this."), ("l-93", "0", "*", "Bad this.")] * 2
    assert pairs(read("classify", "a.tsv", table(rows, ["CoLA"], **dialect))) == [
        (row[3], row[1]) for row in rows
    ]
    with pytest.raises(UserError, match="line 6: 'label' is empty"):
        read("classify", "a.tsv", table([*rows, ("gj04", "", "", "No.")], ["CoLA"], **dialect))


def test_a_first_row_with_a_line_break_is_no_title(read):
    rows = [("o", text, *"abcd", "1") for text in ("One\nmore", "Two", "Three", "Four")]
    examples = read("choose", "a.tsv", table(rows[1:], rows[0], delimiter="\t"))
    assert [example.text for example in examples] == [row[1] for row in rows]


MNLI = "index promptID pairID genre sentence1_binary_parse sentence2_binary_parse sentence1_parse"


@pytest.mark.parametrize(
    ("folder", "header", "prompt"),
    [
        ("CoLA", "index sentence", "cola sentence: A"),
        ("SST-2", "index sentence", "sst2 sentence: A"),
        ("MRPC", "index #1_ID #2_ID #1_String #2_String", "mrpc sentence1: A sentence2: B"),
        ("QQP", "id question1 question2", "qqp question1: A question2: B"),
        ("QNLI", "index question sentence", "qnli question: A sentence: B"),
        ("RTE", "index sentence1 sentence2", "rte sentence1: A sentence2: B"),
        ("MNLI", f"{MNLI} sentence2_parse sentence1 sentence2", "mnli hypothesis: B premise: A"),
        ("mine", "index sentence", "A"),
        ("mine", "index premise hypothesis", "hypothesis: B premise: A"),
    ],
)
def test_the_test_files_of_glue(read, folder, header, prompt):
    names, texts = header.split(), ["A", "B"][: 1 + ("B" in prompt)]
    content = table([["7"] * (len(names) - len(texts)) + texts], names, delimiter="\t")
    [example] = read("text2text", f"{folder}/test.tsv", content, labelled=False)
    assert (example.text, example.label, example.id) == (prompt, None, "7")


@pytest.mark.parametrize(
    "texts",
    [
        ["text", "", "a, b", " c\td"],
        ["Nice, text, thanks", "fine"],
        ["Well, question, then", "one, two, three"],
        ['{"so" he wrote', "[1] is a source"],
        ["I use __label__x in fastText", "and so on"],
        ["", ""],
    ],
)
def test_plain_text_is_a_text_a_line_whatever_it_looks_like(read, texts):
    examples = read("classify", "a.txt", "\n".join(texts) + "\n", labelled=False)
    assert [example.text for example in examples] == texts


def test_a_lone_column_keeps_its_commas_and_empty_cells(read):
    examples = read("classify", "a.csv", 'text\na, b\n""\n"c, d"\n\n', labelled=False)
    assert [example.text for example in examples] == ["a, b", "", "c, d"]


def test_a_lone_column_gets_no_commas_from_empty_ones_beside_it(read):
    examples = read("classify", "a.csv", 'text,,\na,,\n,,\n"b, c",,\n', labelled=False)
    assert [example.text for example in examples] == ["a", "b, c"]


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("a\nb\n", {}),
        ("a\nb\n", {"text_column": "body"}),
        ("Body\na\nb\n", {"text_column": "body"}),
        ("id,text\n1,a\n2,b\n", {}),
        ("Reviews\n\nstars,text\n1,a\n2,b\n", {}),
        ("day,text\n1,a\n2,b", {}),
        ('{"text":"a"}\n{"text":"b"}', {}),
    ],
)
def test_stdin_takes_every_text_format(read, content, columns):
    examples = read("classify", "-", content, labelled=False, **columns)
    assert [example.text for example in examples] == ["a", "b"]
    assert examples[0].where.startswith("stdin, line ")


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("id,text\n1,a\n2,b\n", {"text_column": "body"}, "line 1: there is no column 'body'"),
        ("id,remark\n1,a\n2,b\n", {}, "line 1: no column is named 'text'"),
        ("review,body\na,b\n", {}, "line 1: the text could be in"),
        ("id,text\n1,a, b\n2,c, d\n", {}, "line 2: there are 3 cells"),
        ("1,a, b\n2,c\n", {"header": ("id", "text")}, "line 1: there are 3 cells"),
        ("é\n".encode("latin-1"), {}, "line 1: .*--encoding"),
    ],
)
def test_a_faulty_table_on_stdin_is_not_taken_for_lines_of_text(read, content, columns, message):
    with pytest.raises(UserError, match=f"^stdin, {message}"):
        read("classify", "-", content, labelled=False, **columns)


def test_a_row_of_totals_is_counted_and_a_text_that_says_total_is_kept(read, caplog, monkeypatch):
    content = "text;score;id\na;2,5;1\ntotal;3;9\nb;4;2\nSubtotal;9,5;\n合计;9,5;\n"
    examples = read("regress", "a.csv", content, skipped=(skipped := Counter()))
    assert (pairs(examples), skipped) == (
        [("a", 2.5), ("total", 3), ("b", 4)],
        {"row of totals": 2},
    )
    monkeypatch.setattr(logging.getLogger("pretrain"), "handlers", [caplog.handler])
    assert len(list(read_texts("a.csv", TextColumn()))) == 3
    assert "a.csv: 2 skipped (row of totals)" in caplog.text


def test_no_row_of_totals_is_left_out_where_that_would_shift_the_predictions(read):
    examples = read("classify", "a.csv", "text,n\na,1\ncount,2\nb,1\nTotal,4\n,\n", labelled=False)
    assert [example.text for example in examples] == ["a", "count", "b"]


def test_quotes_are_syntax_under_a_quoted_header_even_where_each_line_is_a_whole_row(read):
    rows = [("a\tb\nc", "1")]
    assert (
        pairs(read("classify", "a.tsv", table(rows, delimiter="\t", quoting=csv.QUOTE_ALL))) == rows
    )


def test_texts_are_no_title_to_a_last_line_that_has_a_known_word(read):
    lines = ["Cold and late", "Fine", "Never again", "review,please", "yes,sure"]
    examples = read("classify", "a.txt", "\n".join(lines), labelled=False)
    assert [example.text for example in examples] == lines


def test_a_line_inside_a_quoted_cell_is_not_a_header_to_replace(read):
    rows = [("line\n" * 12 + "hello, world\nend", "1"), ("b", "0"), ("c", "1")]
    content = table(rows[1:], header=rows[0])
    assert pairs(read("classify", "a.csv", content, header=("text", "label"))) == rows
