import subprocess
import sys

import numpy as np
import pytest

from pretrain.data.tokenizer import Tokenizer, train_tokenizer
from pretrain.data.words import WordFinder
from pretrain.errors import UserError


@pytest.fixture(scope="module")
def by_character(sentences):
    return train_tokenizer(sentences(200), 600, split_chinese=True)


def words_of(tokenizer, text, dictionary=None):
    ids = np.array(tokenizer.encode(text), np.int32)
    begins = WordFinder(tokenizer, dictionary)(ids[None])[0]
    words = np.split(ids, np.flatnonzero(begins))[1:]
    return [tokenizer.decode(word).replace(" ", "") for word in words]


def test_words_are_whole_and_signs_apart(each):
    text = "the antidisestablishment (cat), 2019 xyzzy-cat"
    expected = ["the", "antidisestablishment", "(", "cat", ")", ",", "2019", "xyzzy", "-", "cat"]
    assert len(each.encode("antidisestablishment")) > 3
    assert words_of(each, text) == expected


def test_added_words_are_words(each):
    assert words_of(each.with_words(["covid"]), "a covid covid b") == ["a", "covid", "covid", "b"]


def test_specials_padding_and_rows_begin_words(each):
    _, *rest = each.encode("antidisestablishment")
    tokens = np.array([[*rest[:2], each.end_id, rest[0], -1, -1], rest[:6], rest[:6]], np.int32)
    begins = WordFinder(each)(tokens)
    assert begins.astype(int).tolist() == [[1, 0, 1, 1, 1, 1], *[[1, 0, 0, 0, 0, 0]] * 2]


def test_any_tokens_are_taken_and_rows_are_independent(each):
    tokens = np.random.default_rng(0).integers(-1, each.vocab_size, (40, 64), np.int32)
    find = WordFinder(each)
    np.testing.assert_array_equal(find(tokens), [find(row[None])[0] for row in tokens])


def test_the_bytes_of_a_character_stay_together(by_character, folders):
    for tokenizer in (by_character, Tokenizer.load(folders["gpt2"])):
        text = "zürich🙂Привет 研究经济。e\u0301x"
        assert words_of(tokenizer, text) == [
            "zürich",
            "🙂",
            "Привет",
            "研究",
            "经济",
            "。",
            "e\u0301x",
        ]


def test_chinese_follows_the_segmenter_and_the_dictionary(by_character, folders, tmp_path):
    file = tmp_path / "words.txt"
    file.write_bytes("\ufeff人在中国 100000 n\r\n\r\n生动X\r\n".encode())
    text = "我们人在中国 the cat 生动x"
    for tokenizer in (by_character, Tokenizer.load(folders["electra"])):
        assert words_of(tokenizer, text) == ["我们", "人", "在", "中国", "the", "cat", "生动", "x"]
        assert words_of(tokenizer, text, file) == ["我们", "人在中国", "the", "cat", "生动x"]


def test_the_digest_follows_the_entries(tokenizer, tmp_path):
    def digest(content):
        (tmp_path / "words.txt").write_bytes(content.encode())
        return WordFinder(tokenizer, tmp_path / "words.txt").digest

    assert digest("中国\n") == digest("\ufeff中国\r\n\r\n")
    assert (
        len({digest("中国"), digest("中国 5"), digest("大国"), WordFinder(tokenizer).digest}) == 4
    )


def test_unreadable_dictionaries_are_refused(tokenizer, tmp_path):
    file = tmp_path / "words.txt"
    with pytest.raises(UserError, match=r"Cannot read .*words\.txt"):
        WordFinder(tokenizer, file)
    file.write_bytes("中国".encode("gbk"))
    with pytest.raises(UserError, match=r"line 1: .*--words-encoding"):
        WordFinder(tokenizer, file)
    assert WordFinder(tokenizer, file, "gb18030").digest != WordFinder(tokenizer).digest
    file.write_text("word " * 300)
    with pytest.raises(UserError, match="not a list of words"):
        WordFinder(tokenizer, file)


def test_entries_that_can_match_nothing_are_pointed_out(tokenizer, tmp_path, caplog):
    (file := tmp_path / "words.txt").write_bytes("中国\t5\tn\n大国,5\n人大 n 5\n".encode())
    WordFinder(tokenizer, file)
    assert "2 of the lines" in caplog.text
    assert "'大国,5'" in caplog.text


def test_the_segmenter_is_silent_and_loaded_only_for_chinese(folders):
    code = """
import sys, numpy
from pretrain.data.tokenizer import Tokenizer
from pretrain.data.words import WordFinder
tokenizer = Tokenizer.load(sys.argv[1])
for text in ("the cat", "中国"):
    WordFinder(tokenizer)(numpy.array([tokenizer.encode(text)]))
    print("rjieba" in sys.modules, "transformers" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code, folders["gpt2"]], capture_output=True)
    assert (done.stdout, done.stderr) == (b"False False\nTrue False\n", b"")
