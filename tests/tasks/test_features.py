"""ELMo, word vectors and a translator's encoder as features for a task."""

import gzip
import json

import jax
import numpy as np
import pytest

import pretrain
from pretrain import fasttext
from pretrain.data.tokenizer import Tokenizer
from pretrain.vector_files import read_table

slow = pytest.mark.slow
EXACT = {"compute": {"precision": "float32"}}
WORDS = ["red", "green", "golden", "apple", "forest", "river", "stone", "北京", "Stone", "#", "7"]
VECTORS = np.random.default_rng(0).normal(size=(len(WORDS), 8)).round(3).astype("float32")
LINES = [f"{word} {' '.join(map(str, row))}\n" for word, row in zip(WORDS, VECTORS, strict=True)]
HEADER = f"{len(WORDS)} 8\n"


def word2vec(between):
    rows = (word.encode() + b" " + row.tobytes() for word, row in zip(WORDS, VECTORS, strict=True))
    return HEADER.encode() + between.join(rows) + between


FILES = {
    "glove.txt": "".join(LINES).encode(),
    "windows.txt": "".join(["\ufeff", *LINES, "\n"]).replace("\n", "\r\n").encode(),
    "words.vec": "".join([HEADER, *LINES]).encode(),
    "word2vec.bin": word2vec(b"\n"),
    "gensim.bin.gz": gzip.compress(word2vec(b"")),
}


@pytest.fixture
def vectors(tmp_path):
    (tmp_path / "glove.txt").write_bytes(FILES["glove.txt"])
    return tmp_path / "glove.txt"


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_words_and_vectors(name, tmp_path):
    (tmp_path / name).write_bytes(FILES[name])
    tokenizer, table = read_table(tmp_path / name)
    tokenizer = Tokenizer.from_bytes(tokenizer.to_bytes())
    assert (table[tokenizer.encode(" ".join(WORDS))] == VECTORS).all()
    assert (table[tokenizer.encode("RED北京Stone")] == VECTORS[[0, 7, 8]]).all()
    np.testing.assert_allclose(table[tokenizer.encode("blue")][0], VECTORS.mean(0), atol=1e-6)


def test_a_glove_word_may_have_spaces_and_the_first_of_two_copies_counts(vectors):
    vectors.write_text("a 1 2\n. . . 3 4\na 5 6\n")
    tokenizer, table = read_table(vectors)
    ((ids, _),) = tokenizer.encode_words([["a", ". . ."]])
    assert table[ids].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a 1 2\nb 3\n", "the word 'b' is not followed by 2"),
        (b"a 1 2\nb 0.5 3 4\n", "is not followed by 2"),
        (b"a 1 2\nb nan 4\n", "the word 'b' is not followed by 2 finite"),
        (word2vec(b"\n")[:-9], "damaged or cut short"),
        (b"0 8\n", "holds no vectors"),
        (b"text,label\nred apple,1\n", "is none of these"),
    ],
    ids=["short", "long", "nan", "cut", "empty", "table"],
)
def test_a_damaged_file_is_refused(content, message, vectors):
    vectors.write_bytes(content)
    with pytest.raises(pretrain.UserError, match=message):
        pretrain.load(vectors)


@slow
def test_a_fasttext_model_gives_its_vectors_with_their_subwords(stories, tmp_path):
    model = fasttext.train_unsupervised(stories, dim=8, bucket=100, epoch=1, verbose=0)
    model.save_model(tmp_path / "model.bin")
    found = pretrain.embed(tmp_path / "model.bin", ["apple", "red apple"])
    right = [model["apple"], (model["red"] + model["apple"]) / 2]
    np.testing.assert_allclose(found, right, atol=1e-6)


@slow
@pytest.mark.parametrize("frozen", [True, False])
def test_a_tagger_starts_from_the_vectors_and_changes_them_unless_they_are_frozen(
    frozen, vectors, finetune, records, tmp_path
):
    changes = {"freeze.all": frozen, "lstm.width": 4, "learning_rate": 0.05, "steps": 30}
    assert finetune("tag", tmp_path / "run", model=vectors, **changes)["f1"] == 1
    vectors.unlink()
    model = pretrain.load(tmp_path / "run")
    moved = (model.params["token_table"][-len(WORDS) :] != VECTORS).any(1)
    assert moved.tolist() == [not frozen] * 8 + [False] * 3


@slow
def test_elmo_embeds_whole_words_alike_in_any_company_and_a_task_learns_only_its_mix(
    backbone, finetune, tmp_path
):
    def embed(model, texts=("A zebra's 北京.",), **changes):
        return pretrain.embed(model, list(texts), pooling="none", **changes, **EXACT)[-1]

    elmo = backbone("elmo")
    layers, mixed = np.stack([embed(elmo, layer=n)["vectors"] for n in range(3)]), embed(elmo)
    assert mixed["tokens"] == ["A", "zebra", "'s", "北", "京", "."]
    np.testing.assert_allclose(mixed["vectors"], layers.mean(0), atol=1e-5)
    among = embed(elmo, ["red apple and heavy stone", "", "A zebra's 北京."])
    np.testing.assert_allclose(among["vectors"], mixed["vectors"], atol=1e-5)

    finetune("tag", tmp_path, "elmo", steps=20, learning_rate=0.05, freeze={"all": True})
    tuned = pretrain.load(tmp_path)
    for part in ("words", "stack"):
        assert jax.tree.all(jax.tree.map(np.array_equal, tuned.params[part], elmo.params[part]))
    shares = jax.nn.softmax(tuned.params["mix"]["scores"]) * tuned.params["mix"]["scale"]
    assert np.ptp(shares) > 0.01
    np.testing.assert_allclose(embed(tuned)["vectors"], np.tensordot(shares, layers, 1), atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"prompt_tokens": 2}, "is for transformers"), ({"adapters.size": 2}, "has neither")],
)
def test_what_has_no_place_in_a_model_is_refused(changes, message, vectors, finetune, tmp_path):
    with pytest.raises(pretrain.UserError, match=message):
        finetune("classify", tmp_path / "run", model=vectors, **changes)


def test_a_model_with_no_limit_on_its_positions_has_ours(vectors, finetune, records, tmp_path):
    train = [*records("classify"), {"text": "red " * 70_000, "label": "red"}]
    with pytest.raises(pretrain.UserError, match=r"example 13 has 70,000 .* Lower --seq-len"):
        finetune("classify", tmp_path / "run", model=vectors, train=train, seq_len=10**6)


@slow
def test_a_translators_encoder_is_a_backbone(finetune, command, records, tmp_path):
    finetune("text2text", tmp_path / "translator", "t5", best_by="loss")
    (data := tmp_path / "data.json").write_text(json.dumps(records("classify")))
    words = ["--train", data, "--valid", data, "--out", tmp_path / "run", "--json", "--steps=100"]
    words += ["--freeze.all", "--lstm.width=8", "--lstm.layers=2", "--learning-rate=0.02"]
    said = command("finetune", "classify", "--model", tmp_path / "translator", *words)
    assert json.loads(said.stdout)["accuracy"] == 1
    before, after = (pretrain.load(tmp_path / name).params for name in ("translator", "run"))
    assert after.keys() == {"token_table", "encoder", "head"}
    assert jax.tree.all(jax.tree.map(np.array_equal, before["encoder"], after["encoder"]))


@slow
def test_a_bilstm_replaces_berts_pooler_and_is_not_exported_without_it(finetune, tmp_path):
    finetune("classify", tmp_path / "run", lstm={"width": 4})
    with pytest.raises(pretrain.UserError, match=r"--lstm\.width 4"):
        pretrain.export(tmp_path / "run", tmp_path / "hf")
    finetune("classify", tmp_path / "plain", model=tmp_path / "run")
    assert "lstm" not in pretrain.load(tmp_path / "plain").params["head"]


@slow
def test_no_answer_has_a_place_of_its_own_among_word_vectors(vectors, finetune, tmp_path):
    finetune("qa", tmp_path / "run", model=vectors)
    assert pretrain.load(tmp_path / "run").task().frame.after
