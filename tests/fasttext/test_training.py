import bz2
import gzip
import itertools
import lzma
from pathlib import Path

import jax
import numpy as np
import pytest

import pretrain
import pretrain.fasttext as fasttext
from pretrain.data.subwords import END
from pretrain.fasttext import dictionary, examples, storage, training
from pretrain.fasttext.matrices import fill_randomly
from pretrain.fasttext.sampling import Bags, Sampler
from pretrain.models import hogwild

LOSSES = ["softmax", "hs", "ns", "ova"]


def assert_same(model, other, tolerance=0.0):
    assert (model.words, model.labels) == (other.words, other.labels)
    np.testing.assert_allclose(model.get_input_matrix(), other.get_input_matrix(), 0, tolerance)
    np.testing.assert_allclose(model.get_output_matrix(), other.get_output_matrix(), 0, tolerance)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("thread", [1, 2])
def test_every_loss_learns(classify, held_out, loss, thread):
    lines, precision, _ = classify(loss=loss, thread=thread, wordNgrams=2, maxn=3).test(held_out)
    assert lines == 200
    assert precision > 0.95


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("model", ["skipgram", "cbow"])
def test_words_of_one_topic_are_neighbours(embed, topics, model, loss):
    vectors = embed(model=model, loss=loss, maxn=0, epoch=40, lr=0.1)
    found = [
        vectors.get_nearest_neighbors(word, 1)[0][1] in topic for topic in topics for word in topic
    ]
    assert np.mean(found) > 0.9


def test_only_subwords_give_an_unseen_word_a_vector(embed):
    assert embed().get_nearest_neighbors("espressos", 1)[0][1] == "espresso"
    plain = embed(maxn=0)
    assert plain.get_input_matrix().shape == (len(plain.words), 10)
    assert not plain["espressos"].any()


@pytest.mark.parametrize("loss", LOSSES)
def test_the_back_ends_train_the_same_classifier(classify, loss):
    # With one negative no row is met twice in a step, where the back ends may differ.
    settings = {"loss": loss, "epoch": 2, "neg": 1, "wordNgrams": 2}
    assert_same(classify(**settings), classify(**settings, backend="jax", batch=1), 1e-4)


@pytest.mark.parametrize("model", ["skipgram", "cbow"])
def test_the_back_ends_train_the_same_vectors(embed, write, model):
    # Numba's cbow is late to see a change to a row that another word in the window shares.
    path = write([" ".join(f"w{number % 50}" for number in range(400))])
    settings = {"model": model, "loss": "hs", "epoch": 1, "maxn": 0, "lr": 0.3}
    ours = embed(path, **settings)
    assert_same(ours, embed(path, **settings, backend="jax", batch=1), 1e-4)
    assert np.abs(ours.get_output_matrix()).max() > 0.01


@pytest.mark.quick
def test_the_jax_back_end_learns_the_same_on_a_mesh(classify, held_out):
    alone = classify(loss="hs", backend="jax", epoch=3)
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        assert_same(classify(loss="hs", backend="jax", epoch=3), alone, 1e-4)
    assert alone.test(held_out)[1] > 0.9


@pytest.mark.parametrize("settings", [{"thread": 1}, {"thread": 2, "backend": "jax"}])
def test_a_seed_fixes_the_model(classify, settings):
    first, again, other = (classify(loss="hs", seed=seed, **settings) for seed in (40, 40, 41))
    assert_same(first, again)
    assert not np.array_equal(first.get_output_matrix(), other.get_output_matrix())


def test_the_last_jobs_of_many_threads_all_have_a_rate_near_zero(classify, monkeypatch):
    rates = []
    monkeypatch.setattr(training, "usable_threads", lambda _: 16)
    monkeypatch.setattr(hogwild, "train", lambda *job: rates.append(job[2].first_rate) or 0.0)
    classify(lr=1)
    assert max(sorted(rates)[:16]) < 0.05


@pytest.mark.parametrize("on_disk", [False, True])
def test_a_file_sorted_by_label_trains_as_well(
    classify, write, lines, held_out, monkeypatch, on_disk
):
    if on_disk:
        monkeypatch.setattr(examples, "LOAD", 2000)
        monkeypatch.setattr(examples, "PIECE", 50)
    assert classify(write(sorted(lines * 3)), epoch=1).test(held_out)[1] > 0.97


def test_a_corpus_on_the_disk_gives_each_line_once_a_pass_in_bounded_loads(monkeypatch):
    monkeypatch.setattr(examples, "LOAD", 300)
    monkeypatch.setattr(examples, "PIECE", 20)
    stored = examples.Examples()
    for first in range(0, 1000, 100):
        stored.add(
            np.array([[line, line, END] for line in range(first, first + 100)], "i4").ravel()
        )
    loads = list(itertools.islice(stored.shuffled(np.random.default_rng(0)), 20))
    stored.close()
    seen = np.concatenate([stream[spans[:, 0]] for stream, spans in loads]).reshape(2, 1000)
    assert (np.sort(seen) == np.arange(1000)).all()
    assert not np.array_equal(*seen)
    assert max(len(stream) for stream, _ in loads) < 400


def test_unused_buckets_are_initialised_but_take_no_memory(classify, tmp_path):
    model = classify(wordNgrams=2, bucket=500_000)
    model.save_model(tmp_path / "model.bin")
    for each in (model, fasttext.load_model(tmp_path / "model.bin")):
        assert len(each.weights.inputs.table) < 10_000
        for tenth in np.array_split(each.get_input_matrix(), 10):
            quantiles = np.quantile(tenth, [0.1, 0.5, 0.9])
            np.testing.assert_allclose(quantiles, [-0.08, 0, 0.08], atol=0.003)


SAVED = {
    "lines.gz": gzip.compress,
    "lines.BZ2": bz2.compress,
    "lines.xz": lzma.compress,
    "marked": lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\n\xef\xbb\xbf", 1),
    "windows": lambda text: text.replace(b"\n", b"\r\n"),
    "old-mac": lambda text: text.replace(b"\n", b"\r"),
    "blank": lambda text: b"\n" + text.replace(b"\n", b"\n \r\n\n"),
    "unended": lambda text: text[:-1],
    "tabs": lambda text: text.replace(b" ", b"\t "),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_file_as_people_save_it_gives_the_same_model(classify, labelled, tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name](Path(labelled).read_bytes()))
    model = classify(tmp_path / name, wordNgrams=2)
    assert_same(model, classify(wordNgrams=2))
    assert model.test(tmp_path / name) == model.test(labelled)


def test_a_text_without_line_breaks_streams(embed, write, monkeypatch):
    monkeypatch.setattr(storage, "LONGEST_RECORD", 300_000)
    path = write(["__label__a " + "one two three " * 50_000])
    words, counts = embed(path, epoch=1, t=1e-4).get_words(include_freq=True)
    assert dict(zip(words, counts, strict=True)) == dict.fromkeys(["one", "two", "three"], 50_000)
    with pytest.raises(ValueError, match="a line of over 300,000 bytes"):
        fasttext.train_supervised(path)


def test_counting_forgets_rare_words_when_there_are_too_many(classify, write, monkeypatch):
    monkeypatch.setattr(dictionary, "MOST_ENTRIES", 100)
    model = classify(write(f"__label__a often once{number}" for number in range(1000)))
    words, counts = model.get_words(include_freq=True)
    assert (words[:2], list(counts[:2])) == (["often", "</s>"], [1000, 1000])
    assert len(words) < 100
    assert model.weights.dictionary.total == 4000


def test_sampling_follows_the_counts(embed):
    known = embed(maxn=0, t=0.002, epoch=1).weights.dictionary
    sampler, counts = Sampler(known, Bags.of(np.empty(0, np.int32))), known.class_counts
    stream = np.tile(np.arange(known.words, dtype=np.int32), 3000)
    updates = sampler.draw(stream, np.array([[0, len(stream)]]), (1.0, 1.0), 0)
    rarity = 0.002 * known.total / counts
    kept = np.minimum(np.sqrt(rarity) + rarity, 1)
    np.testing.assert_allclose(np.bincount(updates.rows) / 3000, kept, atol=0.04)
    assert np.diff(updates.target_starts).mean() == pytest.approx(6, abs=0.05)
    targets, negatives = updates.paths[:, :1] // 2, updates.paths[:, 1:] // 2
    assert (negatives != targets).all()
    shares = np.bincount(negatives.ravel()) / negatives.size
    np.testing.assert_allclose(shares, np.sqrt(counts) / np.sqrt(counts).sum(), rtol=0.05)


def test_a_pretrained_word_with_a_nul_does_not_spoil_the_file(classify, write, tmp_path):
    model = classify(pretrainedVectors=write(["1 2", "a\0b 1 2"]), dim=2)
    model.save_model(tmp_path / "model.bin")
    assert_same(fasttext.load_model(tmp_path / "model.bin"), model)


def test_pretrained_vectors_start_their_words_rows(classify, write):
    path = write(["2 3", "flour 1 2 3 ", "un\u00a0seen -1 0.5 1e-3"])
    model = classify(pretrainedVectors=path, dim=3, lr=0, minCount=2)
    assert model["flour"].tolist() == [1, 2, 3]
    np.testing.assert_allclose(model["un\u00a0seen"], [-1, 0.5, 1e-3])
    with pytest.raises(ValueError, match="have dim 3, but dim must be 10"):
        classify(pretrainedVectors=path)


@pytest.mark.parametrize("settings", [{"loss": loss} for loss in LOSSES] + [{"backend": "jax"}])
def test_a_huge_learning_rate_is_named(classify, settings):
    with pytest.raises(RuntimeError, match=r"learning rate .*1e\+06") as caught:
        classify(lr=1e6, **settings)
    assert isinstance(caught.value, pretrain.Diverged)


@pytest.mark.parametrize(
    ("content", "settings", "message"),
    [
        (b"", {}, "No word"),
        (b"just words\n", {}, "no labels that start with '__label__'"),
        (b"__label__a one\n", {"loss": "ns"}, "two or more classes"),
        (b"__label__a one\n", {"minCountLabel": 2}, "minCountLabel"),
        (b"__label__a\nb b b b\n", {"minCount": 3}, "both a known label and a known word"),
        (b"__label__a one\n", {"wordNgrams": 2, "bucket": 0}, "need buckets"),
        (b"__label__a one\n", {"dim": 0}, "dim must be from 1"),
        (b"__label__a one\n", {"lr": float("nan")}, "lr must be from"),
        (b"__label__a one\n", {"loss": "hinge"}, "one of hs, ns, softmax, ova"),
        ("__label__a one\n".encode("utf-16"), {}, "UTF-16"),
        (gzip.compress(b"__label__a one\n"), {}, "compressed"),
        (bz2.compress(b"__label__a one\n"), {}, "with .bz2"),
        (lzma.compress(b"__label__a one\n"), {}, "with .xz"),
        ("__label__a one\n".encode("utf-16-le"), {}, "as UTF-16 is"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mistake_is_named(classify, tmp_path, content, settings, message):
    (tmp_path / "input").write_bytes(content)
    with pytest.raises(ValueError, match=message) as caught:
        classify(tmp_path / "input", **settings)
    assert isinstance(caught.value, pretrain.UserError)


def test_arguments_go_by_position_name_or_alias(labelled):
    model = fasttext.train_supervised(
        labelled, 0.2, 7, word_ngrams=np.int64(2), bucket=9, verbose=0
    )
    assert (model.lr, model.dim, model.wordNgrams, model.loss) == (0.2, 7, 2, "softmax")
    for wrong in ({"epochs": 1}, {"minCount": 1, "min_count": 1}, {"dim": 2.5}, {"model": "cbow"}):
        with pytest.raises(TypeError):
            fasttext.train_supervised(labelled, **wrong)


def test_first_weights_are_uniform_and_the_same_for_any_number_of_threads():
    one, three = np.zeros((2, 50_000, 4), np.float32)
    fill_randomly(one, np.random.default_rng(0), threads=1)
    fill_randomly(three, np.random.default_rng(0), threads=3)
    np.testing.assert_array_equal(one, three)
    assert len(np.unique(one, axis=0)) == len(one)
    np.testing.assert_allclose(np.quantile(one, [0, 0.25, 1]), [-1 / 4, -1 / 8, 1 / 4], atol=0.003)
