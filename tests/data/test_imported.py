import json
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.data.corpus import load_corpus, load_text, prepare_corpus
from pretrain.data.formats import read_documents
from pretrain.data.settings import Reading
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.hf.hub import find_folder
from pretrain.hf.tokenizer import write_tokenizer

TEXTS = [
    "",
    "The cat isn't Naïve, is it ?  No\u00a0  more.",
    "这是中文，没有空格。𠮷野家 的一是 in 2019",
    "def f(x):\n\tif x:\n        return  [x,   x]\r\n",
    " 👩‍👩‍👧 e\u0301 \u0301ﬁ Ａ\0 ",
    "ba" * 70,
]
SPECIALS = "a [SEP] [CLS][MASK] <s> </s><pad> <mask> <|endoftext|> <0x41>\n</w>"
MASKED = ["the {} cat", "{}", "the  {}{}.", "的{}是\n{} ", "the\x1c{}"]
PUBLISHED = [
    "openai-community/gpt2",
    "openai-community/openai-gpt",
    "google-bert/bert-base-uncased",
    "google-bert/bert-base-cased",
    "google-bert/bert-base-chinese",
    "google-bert/bert-base-multilingual-cased",
    "distilbert/distilbert-base-uncased",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "google-t5/t5-small",
    "google/flan-t5-small",
]
FRAMES = {
    **dict.fromkeys(("bert", "distilbert", "electra"), "bert"),
    **dict.fromkeys(("roberta", "xlm-roberta"), "roberta"),
    **dict.fromkeys(("gpt2", "openai-gpt"), "none"),
    "t5": "t5",
    "xlnet": "xlnet",
}


def auto(folder):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(folder)


def bare(theirs, texts):
    return theirs(texts, add_special_tokens=False).input_ids


def assert_agree(ours, theirs, texts=TEXTS):
    expected = bare(theirs, texts)
    assert [ours.encode(text) for text in texts] == expected
    bulk = ours.encode_documents([text.encode() for text in texts])
    assert bulk.tolist() == [token for ids in expected for token in [*ids, ours.end_id]]
    assert ours.vocab_size == len(theirs)
    for role in ("pad_id", "cls_id", "sep_id", "mask_id"):
        assert getattr(ours, role) == getattr(theirs, role.replace("_", "_token_"))


def assert_masks_agree(ours, theirs):
    for text in MASKED:
        expected = bare(theirs, text.replace("{}", theirs.mask_token))
        assert expected.count(ours.mask_id) == text.count("{}")
        for spelling in ("[MASK]", "<mask>"):
            assert ours.encode_masked(text.replace("{}", spelling)) == expected


@pytest.mark.parametrize("kind", ["electra", "gpt2", "roberta", "openai-gpt", "xlm-roberta"])
def test_an_import_and_its_export_behave_as_the_original(folders, export, kind):
    ours, theirs = Tokenizer.load(folders[kind]), auto(folders[kind])
    assert_agree(ours, theirs)
    exported = export(ours, kind, FRAMES[kind])
    assert type(exported) is type(theirs)
    assert exported(TEXTS, TEXTS[::-1]) == theirs(TEXTS, TEXTS[::-1])


@pytest.mark.parametrize("kind", ["electra", "gpt2", "roberta"])
def test_older_files_and_their_settings_are_honoured(folders, tmp_path, kind):
    folder = shutil.copytree(folders[kind], tmp_path / "model")
    size = Tokenizer.load(folder).vocab_size
    (folder / "tokenizer.json").unlink()
    for name, content in {
        "tokenizer_config.json": {"do_lower_case": False, "add_prefix_space": True},
        "special_tokens_map.json": {"pad_token": {"content": "<filler>"}},
        "added_tokens.json": {"isn": size},
    }.items():
        (folder / name).write_text(json.dumps(content))
    ours = Tokenizer.load(folder)
    assert ours.pad_id == size + 1
    assert size in ours.encode(TEXTS[1])
    assert_agree(ours, auto(folder))


def test_our_export_imports_without_its_own_file(tokenizer, tmp_path):
    write_tokenizer(tokenizer, tmp_path, 512)
    (tmp_path / "tokenizer.model").write_bytes(b"another project's")
    imported = Tokenizer.load(tmp_path)
    assert_agree(imported, auto(tmp_path), [*TEXTS, SPECIALS])
    assert imported.special_ids == tokenizer.special_ids
    tokenizer.save(tmp_path)
    assert Tokenizer.load(tmp_path).digest == tokenizer.digest


def test_text_is_never_special(each):
    assert each.end_id in each.special_ids
    assert each.end_id != each.unk_id
    for text in (SPECIALS, *(each.pieces[index] for index in each.special_ids)):
        assert set(each.encode(text)).isdisjoint(each.special_ids)
    assert each.decode(each.special_ids) == ""


@settings(deadline=None, derandomize=True, database=None, max_examples=60)
@given(texts=st.lists(st.text("ab 's.\n\u00a0\u0301的") | st.sampled_from(TEXTS), max_size=4))
def test_bulk_encoding_equals_plain_encoding(each, texts):
    expected = [token for text in texts for token in [*each.encode(text), each.end_id]]
    assert each.encode_documents([text.encode() for text in texts]).tolist() == expected


def test_a_continuation_keeps_its_space(each):
    prompt, whole = each.encode("the"), each.encode("the cat")
    assert each.continuation(prompt, whole[len(prompt) :]) == " cat"
    assert each.continuation([each.end_id], prompt) == "the"


def test_saving_replaces_the_other_kind(tokenizer, folders, tmp_path):
    for saved in (tokenizer, Tokenizer.load(folders["gpt2"]), tokenizer):
        saved.save(tmp_path)
        (file,) = tmp_path.iterdir()
        copies = Tokenizer.load(tmp_path), Tokenizer.load(file)
        for copy in (*copies, Tokenizer.from_bytes(saved.to_bytes())):
            assert (copy.digest, copy.encode(TEXTS[1])) == (saved.digest, saved.encode(TEXTS[1]))


def test_a_corpus_counts_its_unknown_tokens(folders, write_jsonl, tmp_path):
    imported, out = Tokenizer.load(folders["electra"]), tmp_path / "corpus"
    train, valid = write_jsonl("a.jsonl", ["the 龘 cat 龘"]), write_jsonl("b.jsonl", ["龘 cat"])
    prepare_corpus(train, out, valid=valid, tokenizer=imported, vocab_size=0)
    corpus = load_corpus(out, vocab_size=0)
    assert corpus.tokenizer.digest == imported.digest
    assert (corpus.train[0].unknown_tokens, corpus.valid.unknown_tokens) == (2, 1)
    assert load_text([out, train], imported).unknown_tokens == 3

    manifest = out / "pretrain-corpus.json"
    manifest.write_text(manifest.read_text().replace("unknown_tokens", "absent"))
    assert load_corpus(out, vocab_size=0).valid.unknown_tokens == 0


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": "{"}, "tokenizer.json is not valid JSON"),
        ({"tokenizer.json": "[]"}, "damaged"),
        ({"vocab.txt": "a"}, "config.json"),
        ({"vocab.json": "{}", "config.json": '{"model_type": "gpt2"}'}, "merges.txt"),
        (
            {
                "vocab.json": '{"a": 0}',
                "merges.txt": "a b",
                "config.json": '{"model_type": "gpt2"}',
            },
            "cannot read",
        ),
        ({"tokenizer.json": '{"model": {"vocab": {"a": 0}}}'}, "between documents"),
        ({"pretrain-tokenizer.json": '{"format_version": 2}'}, "Upgrade"),
        ({"pretrain-tokenizer.json": '{"format_version": 1'}, "damaged"),
    ],
)
def test_unusable_folders_are_refused(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(UserError, match=message):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize("model_type", ["bert", "electra", "distilbert", "roberta", "xlm-roberta"])
@pytest.mark.parametrize("source", ["ours", "electra", "roberta"])
def test_exports_frame_as_asked(tokenizer, folders, export, source, model_type):
    ours = tokenizer if source == "ours" else Tokenizer.load(folders[source])
    frame = FRAMES[model_type]
    theirs = export(ours, model_type, frame)
    first = [ours.cls_id, *ours.encode(TEXTS[1]), ours.sep_id]
    second = [*ours.encode(TEXTS[2]), ours.sep_id]
    assert theirs(TEXTS[1]).input_ids == first
    pair = theirs(TEXTS[1], TEXTS[2])
    if frame == "bert":
        assert pair.input_ids == first + second
        assert pair.token_type_ids == [0] * len(first) + [1] * len(second)
    else:
        assert pair.input_ids == [*first, ours.sep_id, *second]
        assert "token_type_ids" not in pair
    assert_masks_agree(ours, theirs)


@pytest.mark.parametrize("kind", ["t5", "xlnet"])
def test_t5s_and_xlnets_tokenizers_are_imported_and_exported(folders, export, tmp_path, kind):
    import transformers

    learnt = json.loads((folders["xlm-roberta"] / "tokenizer.json").read_text())["model"]["vocab"]
    vocab = [(piece, score) for piece, score in learnt[5:]]
    if kind == "t5":
        first, last = ["<pad>", "</s>", "<unk>"], [f"<extra_id_{n}>" for n in range(99, -1, -1)]
    else:
        names = ("unk", "s", "/s", "cls", "sep", "pad", "mask", "eod", "eop")
        first, last = [f"<{name}>" for name in names], []
    vocab = [(piece, 0.0) for piece in first] + vocab + [(piece, 0.0) for piece in last]
    made = transformers.T5Tokenizer if kind == "t5" else transformers.XLNetTokenizer
    made(vocab=vocab).save_pretrained(tmp_path)
    ours, theirs, texts = Tokenizer.load(tmp_path), auto(tmp_path), [*TEXTS, "``the'' café"]
    assert_agree(ours, theirs, texts)
    assert set(ours.encode("<extra_id_0> <eod> </s>")).isdisjoint(ours.special_ids)
    gaps = "the <extra_id_0> cat<extra_id_1>."
    assert ours.encode_with_sentinels(gaps) == bare(theirs, gaps)

    for each in (ours, ours.with_words(["covid"])):
        exported = export(each, kind, kind)
        for pair in ((texts,), (texts, texts[::-1]), ([gaps],)):
            assert exported(*pair, padding=True).input_ids == theirs(*pair, padding=True).input_ids
        assert_agree(each, exported, ["the covid cat"])


def test_xlnets_frame_has_three_types_and_pads_on_the_left(tokenizer, export):
    first, second = (tokenizer.encode(text) for text in TEXTS[1:3])
    batch = export(tokenizer, "xlnet", "xlnet")([TEXTS[1], ""], [TEXTS[2], ""], padding=True)
    sep, cls = tokenizer.sep_id, tokenizer.cls_id
    assert batch.input_ids[0] == [*first, sep, *second, sep, cls]
    assert batch.token_type_ids[0] == [0] * (len(first) + 1) + [1] * (len(second) + 1) + [2]
    assert (batch.input_ids[1][0], batch.input_ids[1][-1]) == (tokenizer.pad_id, cls)


@pytest.mark.parametrize("source", ["electra", "roberta"])
def test_a_gpt_gains_no_frame_from_an_encoders_tokenizer(folders, export, source):
    ours = Tokenizer.load(folders[source])
    batch = export(ours, "gpt2", "none")(TEXTS)
    assert batch.input_ids == list(map(ours.encode, TEXTS))
    assert "token_type_ids" not in batch


def test_what_needs_a_missing_token_is_refused(folders, tmp_path):
    gpt2 = Tokenizer.load(folders["gpt2"])
    with pytest.raises(UserError, match="no mask token"):
        gpt2.encode_masked("a [MASK]")
    with pytest.raises(UserError, match="no cls_token"):
        write_tokenizer(gpt2, tmp_path, 512, "bert")


@pytest.mark.slow
def test_the_fill_mask_pipeline_finds_our_mask(tokenizer, export):
    pytest.importorskip("torch")
    from transformers import BertConfig, BertForMaskedLM, pipeline

    ours = tokenizer.with_words(["covid"])
    config = BertConfig(vocab_size=ours.vocab_size, hidden_size=24, num_hidden_layers=1)
    fill = pipeline("fill-mask", BertForMaskedLM(config), tokenizer=export(ours, "bert", "bert"))
    (best,) = fill("the <mask> cat", targets=[" covid"])
    assert best["sequence"] == "the covid cat"


@pytest.mark.slow
@pytest.mark.parametrize("name", PUBLISHED)
def test_published_tokenizers(shared_data, export, tmp_path, name):
    try:
        folder = find_folder(name, weights=False)
    except UserError as error:
        pytest.skip(str(error))
    files = (shared_data / corpus / "valid.txt.gz" for corpus in ("enwiki", "zhwiki"))
    texts = TEXTS + [text for file in files for text in list(read_documents(file, Reading()))[:4]]
    model_type = json.loads((folder / "config.json").read_text())["model_type"]
    ours, theirs = Tokenizer.load(folder), auto(folder)
    assert_agree(ours, theirs, texts)
    assert set(ours.encode(SPECIALS)).isdisjoint(ours.special_ids)
    if ours.mask_id is not None:
        assert_masks_agree(ours, theirs)

    grown = ours.with_words(["covidiot", "COVID-19", "龘靐齉"])
    exported = export(grown, model_type, FRAMES[model_type])
    assert exported(texts, texts[::-1]) == theirs(texts, texts[::-1])
    assert_agree(grown, exported, ["a covidiot (COVID-19) covidiots 是龘靐齉的"])

    if model_type not in ("xlm-roberta", "t5"):
        older = shutil.copytree(folder, tmp_path / "older")
        (older / "tokenizer.json").unlink()
        assert_agree(Tokenizer.load(older), theirs, texts)
