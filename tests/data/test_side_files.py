"""Lists of words and vocabularies give the same, however they were saved."""

import gzip
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pretrain.data.side_files import read_words
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError


@settings(deadline=None, derandomize=True, database=None, max_examples=30)
@given(
    words=st.lists(st.text("aZé+文𠮷", min_size=1, max_size=5), max_size=5),
    between=st.sampled_from(["\n", "\r\n", "\r", " \n\t\n ", "\n\ufeff"]),
    ends=st.sampled_from(["{}", "{}\n", "\ufeff\n{}\n\n"]),
    encoding=st.sampled_from(["utf-8", "gb18030", "utf-16"]),
    suffix=st.sampled_from([".txt", ".gz"]),
)
def test_a_list_gives_its_words(tmp_path_factory, words, between, ends, encoding, suffix):
    content = ends.format(between.join(words)).encode(encoding)
    file = tmp_path_factory.getbasetemp() / f"words{suffix}"
    file.write_bytes(gzip.compress(content) if suffix == ".gz" else content)
    assert read_words(file, encoding) == words


@pytest.fixture(params=["electra", "gpt2"])
def older(request, folders, tmp_path):
    """A folder with vocab.txt, or with vocab.json and merges.txt."""
    folder = shutil.copytree(folders[request.param], tmp_path / "model")
    (folder / "tokenizer.json").unlink()
    return folder


@pytest.mark.parametrize(
    "change",
    [
        lambda clean: b"\xef\xbb\xbf" + clean,
        lambda clean: clean.replace(b"\n", b"\r\n"),
        lambda clean: clean.removesuffix(b"\n"),
        lambda clean: clean + b"\n \n",
    ],
    ids=["bom", "crlf", "no-final-newline", "blank-lines"],
)
def test_a_vocabulary_gives_the_same_tokenizer(older, change):
    expected = Tokenizer.load(older).digest
    for file in older.iterdir():
        file.write_bytes(change(file.read_bytes()))
    assert Tokenizer.load(older).digest == expected


def test_a_vocabulary_in_another_encoding_is_refused(older):
    (file,) = older.glob("*.txt")
    file.write_bytes(file.read_bytes().decode().encode("utf-16"))
    with pytest.raises(UserError, match=f"{file.name}, line 1: .*save it as utf-8"):
        Tokenizer.load(older)
