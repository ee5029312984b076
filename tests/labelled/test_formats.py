import json
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from pretrain.data.labelled import Answer, Columns, TextColumn, read_examples, read_texts
from pretrain.errors import UserError
from pretrain.files import write_atomically

CONTEXT = " 𠮷野家 is in Tokyo,  not Kyoto. "
TOKYO = {"text": "Tokyo", "answer_start": 11}
WORDS, TAGS = ("#", "New", "York", "#tag"), ("O", "B-LOC", "I-LOC", "B-X")


def labels(examples):
    return [example.label for example in examples]


def python(task, records, **options):
    return list(read_examples(task, records, Columns(), **options))


@pytest.mark.parametrize(
    ("name", "frame"),
    [
        ("a.jsonl", "%s\n\n%s\r\n%s"),
        ("a.json", "%s\n%s\n%s\n"),
        ("a.json", "\ufeff[\n%s,\n%s,%s]"),
        ("a.json", '{"data": [%s,%s,%s]}\n'),
        ("a", "%s\n%s\n%s\n"),
    ],
)
def test_json_labels_stay_as_written(read, name, frame):
    records = tuple(f'{{"text": "a", "label": {label}}}' for label in ("1.0", "1", "true"))
    assert labels(read("classify", name, frame % records)) == ["1.0", "1", "true"]


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ('{"text": "b"}', "no column is named 'label'"),
        ('{"text": "b", "category": 1}', "this record has"),
        ('{"text": "b", "text_pair": "c", "label": 1}', "this record has"),
        ('{"text": "b", "label": NaN}', "'label' is empty"),
        ('{"text": ["b"], "label": 1}', "where one text"),
        ('{"text": "\\ud83d", "label": 1}', "not valid Unicode"),
        ('{"text": "b", ', "not valid JSON"),
        ("[" * 100_000, "nested too deeply"),
        ("[1]", "expected a record"),
    ],
    ids=range(9),
)
def test_a_bad_record_is_named_by_its_line(read, second, message):
    with pytest.raises(UserError, match=f"^a.jsonl, line 2.*{message}"):
        read("classify", "a.jsonl", f'{{"text": "a", "label": 0}}\n{second}\n')


def test_parquet_brings_the_names_of_its_classes(tmp_path):
    import pyarrow as pa
    import pyarrow.parquet

    names = {"names": ["O", "I-LOC"], "_type": "ClassLabel"}
    features = {"ner_tags": {"feature": names, "_type": "List"}, "mood": {"names": ["bad", "good"]}}
    content = {"tokens": [["in", "Rome"], ["a"]], "ner_tags": [[0, 1], [0]], "mood": [1, -1]}
    notes = {"huggingface": json.dumps({"info": {"features": features}})}
    path, skipped = tmp_path / "a.parquet", Counter()
    pyarrow.parquet.write_table(pa.table(content | {"text": ["x", "y"]}, metadata=notes), path)
    assert labels(read_examples("tag", path, Columns())) == [("O", "B-LOC"), ("O",)]
    moods = read_examples("classify", path, Columns(label_column="mood"), skipped=skipped)
    assert (labels(moods), skipped) == (["good"], {"no gold label": 1})
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(UserError, match=r"Cannot read .* as Parquet"):
        next(read_examples("tag", path, Columns()))


@pytest.mark.slow
def test_tfds_brings_the_names_of_its_classes(tmp_path, monkeypatch):
    import tensorflow_datasets as tfds

    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    kinds = tfds.features
    features = {
        "sentence": kinds.Text(),
        "label": kinds.ClassLabel(names=["bad", "good"]),
        "tokens": kinds.Sequence(kinds.Text()),
        "ner": kinds.Sequence(kinds.ClassLabel(names=["O", "B-X"])),
        "question": kinds.Text(),
        "context": kinds.Text(),
        "answers": kinds.Sequence({"text": kinds.Text(), "answer_start": np.int32}),
    }
    record = {"sentence": "好", "label": 1, "tokens": ["a", "好"], "ner": [0, 1]}
    record |= {"question": "Where?", "context": CONTEXT, "answers": [TOKYO]}
    with tfds.core.registered.skip_registration():

        class Mixed(tfds.core.GeneratorBasedBuilder):
            VERSION = tfds.core.Version("1.0.0")
            pkg_dir_path, code_path = tmp_path, None

            def _info(self):
                return tfds.core.DatasetInfo(builder=self, features=kinds.FeaturesDict(features))

            def _split_generators(self, _):
                return {"validation": self._generate_examples()}

            def _generate_examples(self):
                return enumerate([record] * 2)

    config = tfds.download.DownloadConfig(try_download_gcs=False)
    Mixed(data_dir=tmp_path, file_format="array_record").download_and_prepare(
        download_config=config
    )
    source = "tfds:mixed@validation"
    assert labels(python("classify", source)) == ["good"] * 2
    assert labels(read_examples("tag", source, Columns(label_column="ner"))) == [("O", "B-X")] * 2
    assert labels(python("qa", source)) == [(Answer("Tokyo", 11),)] * 2


CONLL = {
    "a.conll": "#\tO\nNew\tB-LOC\nYork\tI-LOC\n#tag\tB-X\n \t\n\nend\tO",
    "iob1.txt": "-DOCSTART- -X- O\n\n# N O\nNew N I-LOC\nYork N I-LOC\n#tag N I-X\n\nend N O\n",
    "bioes.tsv": "# id = 1\r\n#\tO\r\nNew\tB-LOC\r\nYork\tE-LOC\r\n#tag\tS-X\r\n\r\nend\tO\r\n",
    "header.tsv": "Word\tTag\n#\tO\nNew\tB-LOC\nYork\tI-LOC\n#tag\tB-X\n\nWord\tTag\nend\tO\n",
    "quoted.tsv": re.sub(
        r"\S+", r'"\g<0>"', "word\ttag\n#\tO\nNew\tB-LOC\nYork\tI-LOC\n#tag\tB-X\n"
    )
    + '\n"end"\t"O"',
    "title.txt": "My corpus\n\nToken Label\n# O\nNew B-LOC\nYork I-LOC\n#tag B-X\n\nend O\n",
    "ids.tsv": "# a note\nid\tword\ttag\n7\t#\tO\n7\tNew\tB-LOC\n"
    "7\tYork\tI-LOC\n7\t#tag\tB-X\n\n8\tend\tO\n",
    "numbered.txt": "# a note\n1\t#\tO\n2\tNew\tB-LOC\n3\tYork\tI-LOC\n4\t#tag\tB-X\n\n1\tend\tO\n",
    "rows.tsv": "tokens\ttags\n# New York #tag\tO B-LOC I-LOC B-X\nend\tO\n",
    "lists.csv": f"tokens,ner_tags\n\"{list(WORDS)}\",\"{list(TAGS)}\"\n['end'],['O']\n",
    "a.jsonl": [{"tokens": WORDS, "ner_tags": TAGS}, {"tokens": ["end"], "ner_tags": ["O"]}],
}


@pytest.mark.parametrize("name", CONLL)
def test_every_form_of_tagged_words_gives_the_same(read, name):
    examples = read("tag", name, CONLL[name])
    assert [(e.words, e.label) for e in examples] == [(WORDS, TAGS), (("end",), ("O",))]
    bare = read("tag", name, CONLL[name], labelled=False)
    assert [(e.words, e.label) for e in bare] == [(WORDS, None), (("end",), None)]


def test_a_hash_with_a_tag_is_no_comment(read):
    assert read("tag", "a.conll", "# O\n")[0].words == ("#",)


def test_a_blank_can_be_a_word(read):
    [example] = read("tag", "a.bmes", "北 B-LOC\n  M-LOC\n京 E-LOC\n\u3000 O\n")
    assert example.words == ("北", " ", "京", "\u3000")
    assert example.label == ("B-LOC", "I-LOC", "I-LOC", "O")


def test_conllu_leaves_out_ranges_and_empty_nodes(read):
    rows = ["1-2 don't _ _ _", "1 do do AUX VBP", "2 n't not PART RB", "2.1 go go VERB VB"]
    content = "# sent_id = s1\n" + "".join("\t".join([*r.split(), *"_____"]) + "\n" for r in rows)
    [example] = read("tag", "a.txt", content)
    assert (example.words, example.label, example.id) == (("do", "n't"), ("AUX", "PART"), "s1")
    assert labels(read("tag", "a.conllu", content, label_column="XPOS")) == [("VBP", "RB")]
    with pytest.raises(UserError, match="line 3: 'do' has no tag"):
        read("tag", "a.conllu", content, label_column="feats")


def test_text_to_tag_is_split_at_spaces_and_chinese_by_character(read):
    examples = read("tag", "a.txt", "I love  Rome\n\n我在MIT读书。\n", labelled=False)
    expected = [("I", "love", "Rome"), (), ("我", "在", "MIT", "读", "书", "。")]
    assert [example.words for example in examples] == expected


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.conll", "a\tO\nb\nc\tO\n", "line 2: 'b' has 1 columns, not 2"),
        ("a.conll", "a\tO\nb\tO\n\n#c\nd\tO\n", "line 4: '#c' has 1 columns, not 2"),
        ("a.conll", "My corpus\n\n" + "a B-X\nb O\n" * 3, "line 1: 'corpus' is no tag"),
        ("a.conll", "a\nb\n", "line 1: 'a' has no tag"),
        (
            "a.jsonl",
            [{"tokens": ["a", "b"], "tags": ["O"]}],
            "line 1: there are 2 words but 1 tags",
        ),
        ("a.jsonl", [{"tokens": ["a"], "tags": [[0, 1, "X"]]}], "line 1: 'tags' holds"),
    ],
)
def test_words_and_tags_that_do_not_match_are_refused(read, name, content, message):
    with pytest.raises(UserError, match=message):
        read("tag", name, content)


def squad(*questions):
    return json.dumps({"data": [{"paragraphs": [{"context": CONTEXT, "qas": questions}]}]})


def test_every_form_of_squad_gives_the_same(read):
    asked = [{"id": "a", "question": "Where?"}, {"id": "b", "question": "Why?"}]
    nested = squad(asked[0] | {"answers": [TOKYO]}, asked[1] | {"is_impossible": True})
    flat = [
        asked[0] | {"context": CONTEXT, "answers": {"text": ["Tokyo"], "answer_start": [11]}},
        asked[1] | {"context": CONTEXT, "answers": {"text": [], "answer_start": []}},
    ]
    cells = [record["answers"] for record in flat]
    head, rows = "id,question,context", [f'{q["id"]},{q["question"]},"{CONTEXT}"' for q in asked]
    for name, content in {
        "a.json": nested,
        "a.jsonl": flat,
        "a.csv": f"{head},answer,answer_start\n{rows[0]},Tokyo,11\n{rows[1]},,\n",
        "b.csv": f'{head},answers\n{rows[0]},"{cells[0]}"\n{rows[1]},"{cells[1]}"',
    }.items():
        assert [(e.id, e.text, e.pair, e.label) for e in read("qa", name, content)] == [
            ("a", "Where?", CONTEXT, (Answer("Tokyo", 11),)),
            ("b", "Why?", CONTEXT, ()),
        ]
    cell = "{'text': array(['Tokyo'], dtype=object), 'answer_start': array([11], dtype=int32)}"
    [example] = read("qa", "c.csv", f'{head},answers\n{rows[0]},"{cell}"')
    assert example.label == (Answer("Tokyo", 11),)
    [example] = read("text2text", "a.json", nested)
    assert example.text == f"question: Where? context: {CONTEXT.strip()}"
    assert example.label == ("Tokyo",)


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (TOKYO | {"answer_start": 12}, "not at its offset 12.*It is at character 11"),
        (TOKYO | {"answer_start": -19}, "not a count of characters"),
        (TOKYO | {"text": "Osaka"}, "not in its context"),
    ],
)
def test_an_answer_must_be_at_its_offset(read, answer, message):
    content = squad({"id": "q7", "question": "Where?", "answers": [TOKYO, answer]})
    with pytest.raises(UserError, match=f"^a.json, .*question q7: .*{message}"):
        read("qa", "a.json", content)
    assert labels(read("qa", "a.json", content, labelled=False)) == [None]


@pytest.mark.parametrize(
    "record",
    [
        {"sent1": "Go.", "sent2": "He", "ending1": "runs", "ending0": "sits", "label": 1},
        {"question": "Go.", "choices": ["He sits", "He runs"], "answer": "B"},
        {"context": "Go.", "A": "He sits", "B": "He runs", "C": "", "answer": "He runs"},
    ],
)
def test_every_form_of_choices_gives_the_same(record):
    [example] = python("choose", [record])
    assert (example.text, example.choices, example.label) == ("Go.", ("He sits", "He runs"), 1)


def test_a_choice_out_of_range_is_refused():
    with pytest.raises(UserError, match=r"example 1: the label '2' .* from 0 to 1"):
        python("choose", [{"text": "a", "choice1": "b", "choice2": "c", "label": 2}])


def sums(*labels):
    choices = [["2", "4", "0"], ["10", "12", "14"]]
    return [{"text": "?", "choices": c, "label": n} for c, n in zip(choices, labels, strict=False)]


@pytest.mark.parametrize(
    ("written", "right"), [((2, 1), [2, 1]), ((2, 12), [0, 1]), (("C", "B"), [2, 1]), ((4,), [1])]
)
def test_a_label_among_numbers_is_read_as_the_other_rows_must_be(written, right):
    assert labels(python("choose", sums(*written))) == right


@pytest.mark.parametrize("written", [(2,), (4, 1)])
def test_a_label_that_may_be_a_place_or_a_choice_is_refused(written):
    with pytest.raises(UserError, match=r"example 1: .* place of a choice or its text.* letters"):
        python("choose", sums(*written))


def test_a_table_of_chinese_sentences_to_tag_is_not_taken_for_conll(read):
    examples = read("tag", "a.tsv", "id\ttext\n1\t我在北京读书\n2\t他去上海工作\n", labelled=False)
    assert ["".join(example.words) for example in examples] == ["我在北京读书", "他去上海工作"]


def test_prompts_and_references(read):
    records = [
        {"instruction": "Add.", "input": "1 2", "output": " 3\n"},
        {"instruction": "Greet.", "input": "", "output": ["Hi", "Hello"]},
        {"instruction": "Stop.", "output": "OK"},
        {"instruction": "Say nothing.", "output": " "},
    ]
    examples = read("instruct", "a.jsonl", records, skipped=(skipped := Counter()))
    assert [example.text for example in examples] == ["Add.\n\n1 2", "Greet.", "Stop."]
    assert labels(examples) == [(" 3\n",), ("Hi", "Hello"), ("OK",)]
    assert skipped == {"empty target": 1}
    nested = [{"translation": {"en": "yes", "de": "ja"}}]
    flags = {"text_column": "translation.en", "label_column": "translation.de"}
    assert labels(read("text2text", "a.jsonl", nested, **flags)) == [("ja",)]


def chat(*roles):
    return {"messages": [{"role": role, "content": role.upper()} for role in roles]}


def test_one_exchange_of_a_chat(read):
    records = [chat("user", "assistant"), chat("system", "user", "assistant")]
    records = [record | {"prompt": "p", "category": "c", "id": 7} for record in records]
    examples = read("instruct", "a.jsonl", records)
    assert [e.text for e in examples] == ["USER", "SYSTEM\n\nUSER"]
    assert [(e.label, e.id) for e in examples] == [(("ASSISTANT",), "7")] * 2
    assert read("instruct", "a.jsonl", records, text_column="prompt")[0].label == ("c",)
    asked = python("instruct", [chat("user"), records[0]], labelled=False)
    assert [(e.text, e.label) for e in asked] == [("USER", None)] * 2


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (chat(*["user", "assistant"] * 2), "user, assistant, user, assistant. Only one exchange"),
        (chat("system", "user"), "are system, user. Only"),
        (chat(), "are none"),
        ({"messages": ["hi"]}, "needs a 'role' and a 'content'"),
    ],
)
def test_any_other_chat_is_refused(read, record, message):
    with pytest.raises(UserError, match=f"^a.jsonl, line 2: .*{message}"):
        read("instruct", "a.jsonl", [chat("user", "assistant"), record])


def test_a_cell_that_lists_numbers_is_several_labels(read):
    content = 'text,labels\na,"[2, 14]"\nb,[ 2 14]\nc,[7]\nd,[]\n'
    assert labels(read("classify", "a.csv", content)) == [("2", "14"), ("2", "14"), ("7",), ()]


@pytest.mark.parametrize("marks", [[0, 1, 0], [1.0, 1.0], [True, False, False], "[0. 1. 0.]"])
def test_a_mark_for_each_class_is_not_taken_for_the_classes_0_and_1(marks):
    with pytest.raises(UserError, match="example 1: 'labels' has a 0 or 1 for each class"):
        python("classify", [{"text": "a", "labels": marks}])


def test_a_table_with_a_word_in_each_row_is_not_taken_for_sentences(read):
    content = "sentence_id,words,labels\n" + "0,New,B-LOC\n0,York,I-LOC\n" * 5
    with pytest.raises(UserError, match=r"a\.csv: every sentence is one word"):
        read("tag", "a.csv", content)


def test_choices_that_are_named_from_1():
    choices = {"text": ["a", "b", "c"], "label": ["1", "2", "3"]}
    assert labels(python("choose", [{"question": "?", "choices": choices, "answerKey": "1"}])) == [
        0
    ]


def test_a_rating_of_minus_one_is_a_rating():
    assert labels(python("regress", [{"premise": "a", "hypothesis": "b", "score": -1}])) == [-1]


def test_one_text_of_a_pair_is_read_once_it_is_named():
    pairs = [{"text": "a", "text_pair": "b"}]
    with pytest.raises(UserError, match="example 1 has two texts"):
        next(read_texts(pairs, TextColumn()))
    assert next(read_texts(pairs, TextColumn(text_column="text"))).text == "a"


def test_one_fasttext_line_with_several_labels_makes_all_tuples(read):
    single = "__label__a one\n\ntwo __label__007\n"
    examples = read("classify", "a.train", single)
    assert [(e.text, e.label) for e in examples] == [("one", "a"), ("two", "007")]
    several = single + "__label__a __label__b three\n"
    assert labels(read("classify", "a.train", several)) == [("a",), ("007",), ("a", "b")]
    with pytest.raises(UserError, match="line 4: there is no __label__"):
        read("classify", "a.train", single + "three\n")


def test_aligned_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a,b.en").write_text("one\u2028line\n\nthree\n\n\n")
    Path("a.de").write_text("eins\nzwei\ndrei")
    examples = python("text2text", "a,b.en,a.de", skipped=(skipped := Counter()))
    assert (labels(examples), skipped) == ([("eins",), ("drei",)], {"empty text": 1})
    Path("a.de").write_text("eins\ndrei\n")
    with pytest.raises(UserError, match=r"a,b\.en has 5 lines and a\.de has 2"):
        next(read_examples("text2text", "a,b.en,a.de", Columns()))
    with pytest.raises(UserError, match=r"^a\.fr does not exist"):
        python("text2text", "a.de,a.fr")


@pytest.mark.slow
def test_files_in_a_bucket(bucket, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet

    pyarrow.parquet.write_table(pa.table({"input": ["a"], "target": ["b"]}), tmp_path / "a")
    files = {"a.parquet": (tmp_path / "a").read_bytes(), "a.tsv": b"input\ttarget\na\tb\n"}
    for name, content in (files | {"a.en": b"a\n", "a.de": b"b\n"}).items():
        write_atomically(bucket / name, content)
    for source in (bucket / "a.parquet", bucket / "a.tsv", f"{bucket}/a.en,{bucket}/a.de"):
        assert [(e.text, e.label) for e in python("text2text", source)] == [("a", ("b",))]


def test_python_values_are_read_lazily():
    def records():
        yield {"text": np.str_("a"), "label": np.array([3, 1])}
        raise AssertionError

    assert next(read_examples("classify", records(), Columns())).label == ("3", "1")
    assert [e.text for e in python("classify", ["a", ""], labelled=False)] == ["a", ""]
    assert python("tag", [["New York", "is"]], labelled=False)[0].words == ("New York", "is")
    assert python("classify", [("a", "b")], labelled=False)[0].pair == "b"
    with pytest.raises(UserError, match="example 1: this is only a text"):
        python("classify", ["a"])


def test_the_settings_import_nothing_heavy():
    code = "import sys, pretrain.data.labelled; print({'jax', 'numpy', 'pyarrow'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_a_word_and_tag_that_look_like_a_header_are_kept(read):
    content = "a O\nfine O\ntext POS\n\nthe O\ntext POS\n"
    assert [(example.words, example.label) for example in read("tag", "a.conll", content)] == [
        (("a", "fine", "text"), ("O", "O", "POS")),
        (("the", "text"), ("O", "POS")),
    ]
