import itertools
import pickle
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import pretrain.fasttext as fasttext
from pretrain.fasttext import autotune
from pretrain.models import hierarchical_softmax
from pretrain.models.huffman import huffman_tree


@pytest.fixture(scope="module")
def many_labels(write):
    return write(f"__label__{n} w{n} v{n % 7}" for n in range(300) for _ in range(1 + n % 5))


@pytest.mark.parametrize("loss", ["hs", "softmax", "ova"])
def test_top_k_and_threshold_equal_brute_force(classify, many_labels, loss):
    model = classify(many_labels, loss=loss, epoch=20)
    texts = [f"w{n} v{n % 3}" for n in range(0, 300, 10)]
    hidden = np.array([model.get_sentence_vector(text) for text in texts])
    scores = hidden @ model.get_output_matrix().T
    if loss == "hs":
        tree = huffman_tree(model.get_labels(include_freq=True)[1])
        scores = hierarchical_softmax.log_probabilities(hidden, model.get_output_matrix(), tree)
    for text, row in zip(texts, np.asarray(scores), strict=True):
        labels, chances = model.predict(text, k=-1)
        assert len(labels) == 300
        assert (np.diff(row[[model.get_label_id(label) for label in labels]]) < 1e-4).all()
        assert loss == "ova" or chances.sum() == pytest.approx(1, abs=1e-4)
        assert model.predict(text, k=5)[0] == labels[:5]
        assert model.predict(text, k=400, threshold=0.01)[0] == labels[: (chances >= 0.01).sum()]


@pytest.mark.parametrize("loss", ["hs", "softmax", "ova", "ns"])
def test_probabilities_never_exceed_one(classify, write, loss):
    model = classify(write(["__label__a x", "__label__b y"] * 20), loss=loss, epoch=200, lr=1)
    assert 0.99 < model.predict("x x x")[1][0] <= 1


@pytest.mark.parametrize("limits", [(1, 0.0), (2, 0.0), (-1, 0.2), (1, 2.0)])
def test_many_texts_give_what_each_gives_alone(classify, texts, limits):
    model, many = classify(wordNgrams=2), texts * 5
    for text, labels, chances in zip(many, *model.predict(many, *limits), strict=True):
        alone, alone_chances = model.predict(text, *limits)
        assert (type(alone), type(labels)) == (tuple, list)
        assert (alone_chances.dtype, chances.dtype) == (np.float64, np.float32)
        assert (list(alone), list(alone_chances)) == (labels, list(chances))
    assert model.predict([]) == ([], [])


def test_a_line_break_in_a_text_is_a_space(classify):
    model = classify(wordNgrams=2)
    np.testing.assert_equal(model.predict("wine\ncork", 3), model.predict("wine cork", 3))
    assert model.get_line("wine\ncork") == (["wine", "cork", "</s>"], [])


def test_a_text_without_features_has_no_labels(classify, write):
    model = classify(write(["__label__a x x x", "__label__b y y y"]), minCount=3)
    assert model.predict(["unknown", "x"])[0] == [[], ["__label__a"]]
    assert model.test(write(["__label__a unknown", "__label__a x"])) == (1, 1, 1)


def test_bytes_that_are_not_utf8_survive(classify, tmp_path):
    (tmp_path / "input").write_bytes("__label__é crème\n__label__b x\n".encode("latin-1") * 20)
    model = classify(tmp_path / "input")
    with pytest.raises(UnicodeDecodeError):
        model.get_words()
    word = model.get_words(on_unicode_error="surrogateescape")[1]
    assert model.predict(word, on_unicode_error="replace")[0] == ("__label__\ufffd",)


def test_what_cannot_be_asked_is_refused(classify, embed):
    model = classify()
    with pytest.raises(ValueError, match="k must be"):
        model.predict("x", k=0)
    with pytest.raises(ValueError, match="no row"):
        model.get_input_vector(10**6)
    with pytest.raises(ValueError, match="must have the shapes"):
        model.set_matrices(np.zeros((2, 3)), np.zeros((5, 3)))
    with pytest.raises(ValueError, match="supervised"):
        embed(epoch=1).predict("x")
    with pytest.raises(TypeError, match="takes a list"):
        model.get_word_vectors("abc")
    assert model.get_subword_id("abc") == -1


def test_a_model_pickles_and_can_be_narrowed(classify, held_out, texts):
    model = classify(dim=20, wordNgrams=2)
    np.testing.assert_equal(model.predict(texts), pickle.loads(pickle.dumps(model)).predict(texts))
    assert fasttext.util.reduce_model(model, 6).get_dimension() == 6
    assert model.test(held_out)[1] > 0.95
    model.set_matrices(model.get_input_matrix(), -model.get_output_matrix())
    assert model.test(held_out)[1] < 0.05


def test_the_originals_inner_module_is_there(classify):
    from pretrain.fasttext.FastText import _FastText

    assert isinstance(classify(), _FastText)
    assert fasttext.FastText.load_model is fasttext.load_model


def test_predicting_does_not_import_jax(classify, tmp_path):
    classify(loss="hs").save_model(tmp_path / "model.bin")
    code = (
        "import sys, pretrain.fasttext as fasttext;"
        "print(fasttext.load_model(sys.argv[1]).predict('yeast dough')[0][0], 'jax' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, tmp_path / "model.bin"])
    assert printed == b"__label__bread False\n"


@pytest.mark.parametrize(
    "options", [{}, {"qnorm": True, "qout": True}, {"cutoff": 100, "retrain": True}]
)
def test_quantising_keeps_the_score_in_a_smaller_file(
    classify, labelled, held_out, tmp_path, options
):
    model = classify(wordNgrams=2, bucket=50_000)
    model.save_model(tmp_path / "model.bin")
    model.quantize(labelled, **options)
    model.save_model(tmp_path / "model.ftz")
    assert (tmp_path / "model.ftz").stat().st_size < (tmp_path / "model.bin").stat().st_size / 5
    assert fasttext.load_model(tmp_path / "model.ftz").test(held_out) == model.test(held_out)
    assert model.test(held_out)[1] > 0.97


def test_a_failed_retraining_leaves_the_model_as_it_was(classify, labelled, texts):
    model = classify()
    before = model.predict(texts)
    with pytest.raises(RuntimeError, match="learning rate"):
        model.quantize(labelled, cutoff=100, retrain=True, lr=1e6)
    np.testing.assert_equal(model.predict(texts), before)


@pytest.fixture
def tune(labelled, held_out, monkeypatch):
    """Under a clock that ticks when it is read, so that any machine makes the same trials."""
    ticks = itertools.count()
    monkeypatch.setattr(autotune, "time", SimpleNamespace(monotonic=lambda: next(ticks) / 100))

    def run(**changes):
        settings = {"autotuneValidationFile": held_out, "autotuneDuration": 1, "dim": 8}
        return fasttext.train_supervised(labelled, thread=1, verbose=0, **settings | changes)

    return run


@pytest.mark.parametrize(
    "metric", ["f1", "f1:__label__茶", "precisionAtRecall:50", "recallAtPrecision:90:__label__茶"]
)
def test_autotune_beats_its_first_trial_and_keeps_what_was_given(tune, classify, held_out, metric):
    model = tune(epoch=1, bucket=777, autotuneMetric=metric)
    assert model.test(held_out)[1] > classify(epoch=1, lr=0.1, dim=8).test(held_out)[1]
    assert (model.epoch, model.dim) == (1, 8)
    assert model.bucket == (777 if model.wordNgrams > 1 or model.maxn else 0)


def test_autotune_without_buckets_hashes_nothing(tune):
    # The original would divide by zero on such a file.
    assert tune(bucket=0, minn=2, epoch=1).maxn == 0


def test_autotune_fills_a_size_without_passing_it(tune, held_out, tmp_path):
    model = tune(autotuneModelSize="20k", wordNgrams=2, bucket=5000)
    model.save_model(tmp_path / "model.ftz")
    assert 19_950 < (tmp_path / "model.ftz").stat().st_size <= 20_000
    assert model.test(held_out)[1] > 0.95


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"autotuneModelSize": "1k", "bucket": 99}, "Raise autotuneModelSize"),
        ({"autotuneModelSize": "big"}, "500k, 2M or 1G"),
        ({"autotuneDuration": 0}, "Raise autotuneDuration"),
        ({"autotuneMetric": "f1:__label__new"}, "names the label"),
        ({"autotuneMetric": "accuracy"}, "must be f1"),
        ({"autotuneValidationFile": "missing"}, "Cannot read missing"),
    ],
)
def test_autotune_names_what_stops_it(tune, changes, message):
    with pytest.raises(ValueError, match=message):
        tune(**changes)


@pytest.mark.parametrize("cutoff", [0, 300], ids=["whole", "pruned"])
def test_subwords_are_spelt_as_they_are_hashed(classify, cutoff):
    model = classify(minn=1, maxn=3, epoch=1)
    model.quantize(cutoff=cutoff)
    for word in ["flour", "crème", "未知", "", "\udc80a\udcff", "</s>"]:
        pieces, rows = model.get_subwords(word, "surrogateescape")
        own = [model.get_word_id(word)] * (word in model)
        assert list(rows) == own + [model.get_subword_id(piece) for piece in pieces[len(own) :]]
        total = sum(map(model.get_input_vector, rows))
        np.testing.assert_allclose(model[word] * len(rows), total, atol=1e-5)
