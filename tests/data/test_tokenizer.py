import io
import json
import re

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.data import vocabulary
from pretrain.data.characters import find_ideograph
from pretrain.data.formats import read_documents
from pretrain.data.settings import Reading
from pretrain.data.tokenizer import Tokenizer, train_tokenizer
from pretrain.errors import UserError
from pretrain.hf.tokenizer import write_tokenizer

AWKWARD = [
    "",
    "Plain English, isn't it ?",
    "这是中文，没有空格。𠮷野家",
    "def f(x):\n\tif x:\n        return  [x,   x]\r\n",
    "👩‍👩‍👧 🙂 é e\u0301 ﬁ Ａ",
    " leading",
    "trailing ",
    " " * 37 + "\t" * 5 + "\n" * 9,
    "▁",
    "▁a▁▁ b ▁",
    "\0a\0",
    "<0x41>",
    "\ufeff\ufffd▅\ufdd0\x0c\x85\u3000",
    "a" * 23,
    " ".join(vocabulary.SPECIAL_PIECES),
    *vocabulary.SPECIAL_PIECES[:7],
]
TEXTS = st.lists(st.text() | st.text("ab ke\n\t的一,") | st.sampled_from(AWKWARD)).map("".join)
PROPERTY = settings(deadline=None, derandomize=True, database=None, max_examples=200)


def exported(tokenizer, folder):
    from transformers import AutoTokenizer

    write_tokenizer(tokenizer, folder, max_length=10**9)
    (folder / "config.json").write_text(json.dumps({"model_type": "gpt2"}))
    return AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def theirs(tokenizer, tmp_path_factory):
    return exported(tokenizer, tmp_path_factory.mktemp("exported"))


@pytest.mark.quick
@pytest.mark.parametrize("text", AWKWARD)
def test_awkward_text_comes_back_and_is_never_special(tokenizer, text):
    ids = tokenizer.encode(text)
    assert tokenizer.decode(ids) == text
    assert not set(ids) & set(tokenizer.special_ids)


@PROPERTY
@given(text=TEXTS)
def test_any_text_comes_back_and_is_never_special(tokenizer, text):
    test_awkward_text_comes_back_and_is_never_special(tokenizer, text)


@PROPERTY
@given(texts=st.lists(TEXTS, max_size=5))
def test_bulk_encoding_equals_plain_encoding(tokenizer, texts):
    expected = [token for text in texts for token in [*tokenizer.encode(text), tokenizer.end_id]]
    assert tokenizer.encode_documents([text.encode() for text in texts]).tolist() == expected


@pytest.mark.parametrize("text", AWKWARD)
def test_transformers_agrees_on_awkward_text(tokenizer, theirs, text):
    ids = theirs(text).input_ids
    assert ids == tokenizer.encode(text)
    assert theirs.decode(ids) == text


@PROPERTY
@given(text=TEXTS)
def test_transformers_agrees_on_any_text(tokenizer, theirs, text):
    test_transformers_agrees_on_awkward_text(tokenizer, theirs, text)


def test_transformers_agrees_on_special_tokens(tokenizer, theirs):
    assert len(theirs) == tokenizer.vocab_size
    assert theirs.bos_token_id == theirs.eos_token_id == tokenizer.end_id
    for name in ("pad", "unk", "cls", "sep", "mask"):
        assert getattr(theirs, f"{name}_token_id") == getattr(tokenizer, f"{name}_id")
    assert theirs.convert_tokens_to_ids("<extra_id_0>") == tokenizer.sentinel_ids[0]
    assert theirs.decode(tokenizer.special_ids, skip_special_tokens=True) == ""


@pytest.mark.parametrize(
    ("name", "bytes_per_token"),
    [pytest.param("enwiki", 3.9, marks=pytest.mark.slow), ("zhwiki", 3.4)],
)
def test_real_text_compresses_well_and_alike_everywhere(
    shared_data, tmp_path, name, bytes_per_token
):
    train, valid = (shared_data / name / f"{part}.txt.gz" for part in ("train", "valid"))
    tokenizer = train_tokenizer(read_documents(train, Reading()), 8192)
    documents = list(read_documents(valid, Reading()))
    ids = [tokenizer.encode(document) for document in documents]
    assert len("".join(documents).encode()) / sum(map(len, ids)) > bytes_per_token
    assert [tokenizer.decode(each) for each in ids] == documents

    bulk = tokenizer.encode_documents([document.encode() for document in documents])
    assert bulk.tolist() == [token for each in ids for token in [*each, tokenizer.end_id]]
    theirs = exported(tokenizer, tmp_path)
    assert theirs(documents).input_ids == ids
    assert theirs.decode(ids) == documents


def test_sentinels_count_down(tokenizer):
    first = tokenizer.sentinel_ids[0]
    assert tokenizer.sentinel_ids == tuple(range(first, first - 100, -1))
    assert set(tokenizer.sentinel_ids) < set(tokenizer.special_ids)


def test_line_breaks_and_indentation_merge(tokenizer):
    assert len(tokenizer.encode("\n\n")) == 1
    assert len(tokenizer.encode(" " * 8)) <= 2


def test_training_is_silent_and_ignores_order(sentences, capfd):
    texts = sentences(300)
    assert train_tokenizer(texts, 700).digest == train_tokenizer(texts[::-1], 700).digest
    assert capfd.readouterr() == ("", "")


def test_the_sample_reaches_the_end_of_one_long_line(sentences, monkeypatch):
    monkeypatch.setattr(vocabulary, "SAMPLE_BYTES", 60_000)
    early, late = " ".join(sentences(2000)), " ".join(sentences(2000, seed=1)).upper()
    learnt = train_tokenizer([early + late], 900).pieces[vocabulary.RESERVED :]
    assert sum(map(str.islower, learnt)) > 100
    assert sum(map(str.isupper, learnt)) > 100


def test_more_characters_than_tokens_fall_back_to_bytes():
    text = "".join(chr(0x4E00 + number * number % 3001) for number in range(20_000))
    tokenizer = train_tokenizer([text, "的的一一是是的一是" * 50, text[::7]], 400)
    assert tokenizer.vocab_size == 400
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("text", ["the cat sat on the mat", "".join(map(chr, range(20000, 20300)))])
def test_too_little_text_names_a_size_that_works(text):
    with pytest.raises(UserError, match="too little text") as refusal:
        train_tokenizer([text], 8192)
    size = int(re.search(r"--vocab-size (\d+)", str(refusal.value))[1])
    assert train_tokenizer([text], size).vocab_size == size


def test_impossible_requests_are_refused(tokenizer):
    with pytest.raises(UserError, match="--vocab-size 100 is too small"):
        train_tokenizer(["text"], 100)
    with pytest.raises(UserError, match="no text"):
        train_tokenizer([], 1000)
    with pytest.raises(UserError, match="not valid Unicode"):
        tokenizer.encode("\ud800")


def test_loads_from_its_file_or_folder(tokenizer, tmp_path):
    with pytest.raises(UserError, match=r"tokenizer\.model"):
        Tokenizer.load(tmp_path)
    tokenizer.save(tmp_path)
    for path in (tmp_path, tmp_path / "tokenizer.model"):
        assert Tokenizer.load(path).digest == tokenizer.digest


def test_foreign_and_damaged_models_are_refused(tokenizer, sentences):
    foreign = io.BytesIO()
    sentencepiece.SentencePieceTrainer.Train(
        sentence_iterator=iter(sentences(200)), model_writer=foreign, vocab_size=150, minloglevel=2
    )
    with pytest.raises(UserError, match=r"no byte fallback.*rewrites text"):
        Tokenizer.from_bytes(foreign.getvalue())
    for damaged in (b"", b"text", tokenizer.to_bytes()[:5000]):
        with pytest.raises(UserError, match="SentencePiece model"):
            Tokenizer.from_bytes(damaged)


def test_split_chinese_joins_no_ideograph(sentences):
    def joined(tokenizer):
        return [piece for piece in tokenizer.pieces if len(piece) > 1 and find_ideograph(piece)]

    texts = [text.replace("。", "x。") for text in sentences(500)]
    assert joined(train_tokenizer(texts, 1200))
    split = train_tokenizer(texts, 1200, split_chinese=True)
    assert not joined(split)
    assert len(split.encode("的一是")) == 3


def test_split_chinese_can_fill_the_vocabulary_with_characters():
    text = "".join(map(chr, range(0x4E00, 0x4E00 + 500)))
    tokenizer = train_tokenizer([text], vocabulary.RESERVED + 500, split_chinese=True)
    assert len(tokenizer.encode(text)) == 500
