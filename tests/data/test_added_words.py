import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.errors import UserError

WORDS = ["covid", "covid-19", "c++", "zoë", "中国人大", "龘", "x大"]
PARTS = [*WORDS, *"ab (.\n的", "  ", "<0x41>", "<pad>", "</s>", "<extra_id_7>"]


@pytest.fixture(scope="module")
def grown(each):
    return each.with_words(WORDS[:3]).with_words(WORDS)


@pytest.fixture(scope="module")
def theirs(grown, export, kind):
    return export(grown, kind)


@pytest.mark.parametrize("word", WORDS)
def test_a_word_is_one_new_token(each, grown, word):
    space = "" if word in ("中国人大", "龘") else " "
    *before, token = grown.encode(f"the{space}{word}")
    assert before == each.encode("the")
    assert token >= each.vocab_size
    assert max(grown.encode(f"({word})")) >= each.vocab_size


def test_other_text_keeps_its_ids(each, grown, sentences):
    assert grown.pieces[: each.vocab_size] == each.pieces
    assert (grown.special_ids, grown.end_id) == (each.special_ids, each.end_id)
    for text in ["covidiot longcovid acovida", *PARTS[len(WORDS) :], *sentences(30)]:
        assert grown.encode(text) == each.encode(text)


def test_decoding_keeps_words_apart(grown):
    assert grown.decode(grown.encode("the covid cat covid")) == "the covid cat covid"


@settings(deadline=None, derandomize=True, database=None, max_examples=100)
@given(text=st.lists(st.sampled_from(PARTS)).map("".join))
def test_text_comes_back_and_the_export_agrees(each, grown, theirs, kind, text):
    ids = grown.encode(text)
    assert set(ids).isdisjoint(grown.special_ids)
    assert grown.encode_documents([text.encode()]).tolist() == [*ids, grown.end_id]
    # Only BERT's and GPT-1's kinds put spaces around whatever they take for a word.
    if each.decode(each.encode(text)) == text and kind not in ("electra", "openai-gpt"):
        assert grown.decode(ids) == text
    if "<" not in text or kind == "ours":
        assert theirs(text, add_special_tokens=False).input_ids == ids


def test_known_words_are_skipped(each, grown):
    assert grown.with_words([*WORDS, "", " covid\r"]) is grown
    assert each.with_words(["covid"] * 2).digest == each.with_words(["covid"]).digest


def test_new_ids_are_spelt_in_old_pieces(each):
    grown = each.with_words(["covid", "中国人大"])
    pieces = grown.added_pieces(each)
    assert len(pieces) == grown.vocab_size - each.vocab_size
    assert pieces[0] == each.encode(" covid")
    assert pieces[-1] == each.encode("中国人大")


def test_what_is_no_word_is_refused(each):
    for word in ("two words", "a" * 101, "\ud800"):
        with pytest.raises(UserError, match=r"Cannot add|not valid Unicode"):
            each.with_words([word])
