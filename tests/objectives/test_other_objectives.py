"""The objectives that `--objective` selects."""

import json
import math

import jax
import numpy as np
import pytest

import pretrain
from pretrain.data.packing import find_documents
from pretrain.decoding.prompts import continue_ids
from pretrain.decoding.search import Sampling
from pretrain.errors import UserError
from pretrain.objectives.infoword import _means
from pretrain.recipes import find_recipe
from pretrain.training.paths import map_with_path
from pretrain.training.plan import Plan
from pretrain.training.sharding import make_mesh, place_batch
from pretrain.training.step import loss_and_gradients, make_scorer

short = pytest.mark.parametrize("stream", [(400, (1, 6))], indirect=True, ids=[""])
ONE_LAYER = {"model.layers": 1, "model.start": "random"}


def shapes_of(task):
    return jax.eval_shape(task.init, jax.random.key(0))


def texts_of(batch, name, segments, row):
    segments = batch[segments][row]
    return [batch[name][row][segments == n] for n in range(1, segments.max() + 1)]


# The prefix language model.


def test_no_scored_position_sees_its_target_and_a_prefix_sees_itself(make_task, text_for):
    task = make_task("gpt-tiny", objective="prefix", seq_len=48)
    batch = task.read(text_for(task), range(200))
    visible = np.asarray(task.mask(batch).visible())[:, 0]
    sees_ahead = np.triu(visible, 1).any(-1) & (batch["segments"] > 0)
    assert not (sees_ahead & batch["scored"]).any()
    assert (sees_ahead | batch["scored"])[batch["segments"] > 0].all()
    # Half of the texts have a prefix, and that is half of one.
    assert sees_ahead.mean() == pytest.approx(0.25, abs=0.05)


@short
@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt-tiny", "gpt-modern-tiny"])
def test_generation_reads_a_prompt_as_training_reads_a_prefix(
    name, make_task, text_for, randomised
):
    task = make_task(name, objective="prefix", prefix_share=1.0, seq_len=32)
    params, batch = randomised(shapes_of(task), 0.5), task.read(text_for(task), range(32))
    # Random biases would drown the prompt, and then either reading gives the same token.
    params = map_with_path(lambda path, leaf: leaf * (not path.endswith("bias")), params)
    guess = jax.jit(lambda: task.guess(params, batch, None)[1])()
    best = np.asarray(guess.projection.logits(guess.outputs, task.model.compute).argmax(-1))
    ends = batch["ranks"][:, 0]
    prompts = [row[: end + 1].tolist() for row, end in zip(batch["tokens"], ends, strict=True)]
    written = [
        continue_ids(task.model, params, prompts, Sampling(1, temperature=0), None, (), 0, both)
        for both in (True, False)
    ]
    assert written[0] == best[np.arange(32), ends, None].tolist() != written[1]


# MASS and BART.


def noised_texts(batch, text, tokenizer):
    """Each document of the batch, its input, its target, and which of that was hidden."""
    for row in range(len(batch["tokens"])):
        window = text.read_tokens([row])
        bounds = find_documents(window, tokenizer.end_id).bounds
        documents = [window[0, start:stop] for start, stop in bounds]
        inputs = texts_of(batch, "tokens", "segments", row)
        targets, hidden = (
            texts_of(batch, n, "target_segments", row) for n in ("targets", "hidden")
        )
        yield from zip(documents, inputs, targets, hidden, strict=True)


def test_mass_hides_one_run_and_asks_for_just_that(make_task, text_for, tokenizer):
    task = make_task("t5-tiny", objective="mass", seq_len=64)
    text = text_for(task)
    batch = task.read(text, range(100))
    for whole, shown, target, flags in noised_texts(batch, text, tokenizer):
        size, shown = len(target) - 1, shown[:-1]
        assert size == max(round(len(whole) / 2), 1) and target[-1] == tokenizer.end_id
        assert any(
            np.array_equal(np.r_[shown[:n], target[:-1], shown[n + size :]], whole)
            and np.array_equal(shown[n : n + size] == task.corrupter.mask_id, flags[:-1])
            for n in range(len(whole))
        )
    real = batch["scored"] & (batch["targets"] != tokenizer.end_id)
    assert batch["hidden"].sum() / real.sum() == pytest.approx(0.8, abs=0.03)


@pytest.mark.parametrize("shuffle", [False, True])
def test_bart_asks_for_the_whole_text_and_shows_what_is_not_hidden(
    shuffle, make_task, text_for, tokenizer
):
    task = make_task("t5-tiny", objective="bart", seq_len=128, bart={"shuffle": shuffle})
    text, moved = text_for(task), 0
    batch = task.read(text, range(60))
    for whole, shown, target, flags in noised_texts(batch, text, tokenizer):
        assert target.tolist() == [*whole, tokenizer.end_id]
        assert flags.sum() == round(0.3 * len(whole))
        kept = shown[shown != task.corrupter.mask_id].tolist()
        assert sorted(kept) == sorted(target[~flags])
        moved += kept != target[~flags].tolist()
    assert (moved > 30) if shuffle else not moved
    masks = (batch["tokens"] == task.corrupter.mask_id).sum()
    assert batch["hidden"].sum() / masks == pytest.approx(2.7, abs=0.4)


@pytest.mark.parametrize("objective", ["mass", "bart"])
@pytest.mark.parametrize("rate", [0.01, 0.9])
def test_noise_fits_a_row_of_texts_of_any_length(objective, rate, make_task, tokenizer, generators):
    noise = make_task("t5-tiny", objective=objective, seq_len=16, **{objective: {"rate": rate}})
    random = np.random.default_rng(0)
    is_end = random.random((60, 15)) < random.random((60, 1))
    windows = np.where(is_end, tokenizer.end_id, 400).astype(np.int32)
    counts = np.diff(find_documents(windows, tokenizer.end_id).offsets)
    rows = zip(counts, *noise.corrupter.corrupt(windows, generators(60)), strict=True)
    for count, (tokens, segments), (_, target_segments), hidden in rows:
        assert segments.max() == count
        assert (tokens == tokenizer.end_id).sum() == segments.max() >= target_segments.max()
        assert not hidden[target_segments == 0].any()


# InfoWord.


def test_each_ngram_is_masked_whole_in_the_text_that_must_pick_it(make_task, text_for, tokenizer):
    task = make_task("roberta-tiny", objective="infoword", seq_len=128)
    batch, sizes = task.read(text_for(task), range(100)), []
    assert (np.take_along_axis(batch["tokens"], batch["places"], 1) == tokenizer.mask_id)[
        batch["hidden"]
    ].all()
    for row, slot in zip(*np.nonzero(batch["gram_present"]), strict=True):
        cls, *gram, sep = batch["gram_tokens"][row][batch["gram_segments"][row] == slot + 1]
        assert (cls, sep) == (tokenizer.cls_id, tokenizer.sep_id)
        assert batch["gram_tokens"][row, batch["gram_places"][row, slot]] == cls
        place = batch["text_places"][row, slot]
        assert batch["tokens"][row, place] == cls
        own = batch["segments"][row] == batch["segments"][row, place]
        masked = np.where(batch["tokens"][row] == tokenizer.mask_id, batch["original"][row], -1)
        windows = np.lib.stride_tricks.sliding_window_view(masked[own], len(gram))
        assert (windows == gram).all(1).any()
        sizes.append(len(gram))
    assert np.mean(sizes) == pytest.approx(5, abs=0.3)
    assert sum(sizes) / (batch["segments"] > 0).sum() == pytest.approx(0.15, abs=0.02)


@short
def test_equal_scores_cost_the_log_of_the_true_candidates(make_task, text_for):
    task = make_task("roberta-tiny", objective="infoword", seq_len=32)
    batch = task.read(text_for(task), [0, 1, 2])
    batch["gram_present"] = np.array([[1, 1], [1, 0], [1, 1]], bool)
    batch["text_places"] = np.array([[0, 0], [0, 0], [0, 9]])  # The first two share a text.
    batch["gram_digests"] = np.array([[1, 2], [3, 4], [3, 5]])  # Two others are the same words.
    figures = jax.jit(task._contrast)(np.ones((3, 2, 2, 4), "float32"), batch)[1]
    np.testing.assert_allclose(np.exp(figures["contrast"]), [[4, 4], [4, 1], [4, 5]], rtol=1e-5)
    np.testing.assert_allclose(figures["contrast"], figures["contrast_chance"], rtol=1e-5)


@short
def test_infoword_has_the_same_negatives_and_gradient_however_a_batch_is_split(
    make_task, text_for, randomised
):
    changes = {"objective": "infoword", "seq_len": 32, "model.dropout": 0.1, **ONE_LAYER}
    task = make_task("roberta-tiny", **changes)
    params, batch = randomised(shapes_of(task), 0.5), task.read(text_for(task), range(8))
    keys, results = jax.random.split(jax.random.key(0), 8), []
    for plan in (Plan(micro_batch=8), Plan((2, 1, 1), 2)):
        mesh = make_mesh(plan.mesh_shape, jax.devices("cpu")[: plan.mesh_shape[0]])
        with jax.set_mesh(mesh):
            step = jax.jit(loss_and_gradients, static_argnums=(0, 1))
            results.append(jax.device_get(step(task, plan, params, place_batch(batch, mesh), keys)))
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5), *results)
    assert results[0][0][1]["contrast_chance"] / batch["gram_present"].sum() > math.log(6)


@short
@pytest.mark.slow
@pytest.mark.parametrize("plan", [Plan((2, 2, 2), 1), Plan((4, 2, 1), 1)], ids=str)
def test_infoword_scores_alike_on_any_mesh(plan, make_task, text_for, randomised):
    task = make_task("bert-tiny", objective="infoword", seq_len=32, **ONE_LAYER)
    params, batch = randomised(shapes_of(task), 0.5), task.read(text_for(task), range(8))
    expected = jax.jit(task.sums)(params, batch, None)["contrast"]
    with jax.set_mesh(mesh := make_mesh(plan.mesh_shape, jax.devices("cpu"))):
        sums, _ = make_scorer(task, plan)(params, place_batch(batch, mesh))
    assert float(sums["contrast"]) == pytest.approx(float(expected), rel=1e-4)


# All of them.


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("gpt-tiny", {"objective": "mass"}, "usual or prefix for gpt"),
        ("electra-tiny", {"objective": "infoword"}, "is usual for electra"),
        ("t5-tiny", {"bart.rate": 0.5}, "--bart is for --objective bart"),
        ("t5-tiny", {"objective": "mass", "spans.rate": 0.2}, "--spans is for --objective usual"),
        ("bert-tiny", {"infoword.weight": 2}, "is for --objective infoword"),
    ],
)
def test_a_setting_of_another_objective_is_refused(name, changes, message):
    with pytest.raises(UserError, match=message):
        find_recipe(name, changes).check()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "objective", "score"),
    [
        ("gpt-tiny", "prefix", "loss"),
        ("bert-modern-tiny", "infoword", "hidden_loss"),
        ("t5-tiny", "mass", "hidden_loss"),
        ("t5-tiny", "bart", "hidden_loss"),
    ],
)
def test_a_run_learns_and_can_be_scored_by_the_usual_objective(
    name, objective, score, train, stories, tmp_path
):
    last = train(tmp_path, name, objective=objective, steps=40, learning_rate=2e-2)
    assert last[f"valid_{score}"] < math.log(450) - 1
    own, usual = (pretrain.evaluate(tmp_path, stories, objective=n) for n in (None, "usual"))
    assert own["loss"] != usual["loss"]


@pytest.mark.slow
def test_infoword_learns_which_text_an_ngram_is_from(train, tmp_path):
    draw, data = np.random.default_rng(0), tmp_path / "topics.jsonl"
    topics = [[a + b for b in "aeiou"] for a in "bcdfghjklmnp"]
    texts = (" ".join(draw.choice(topics[n % 12], 60)) for n in range(300))
    data.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    options = {"objective": "infoword", "steps": 80, "held_out": 0.1, "batch_size": 16}
    last = train(tmp_path / "run", "roberta-tiny", data, learning_rate=1e-2, **options)
    assert last["valid_contrast_loss"] < last["valid_contrast_chance_loss"] - 1


def test_infoword_compares_the_means_of_whole_texts():
    states, segments = np.arange(6.0).reshape(1, 6, 1), np.array([[1, 1, 2, 2, 2, 0]])
    found = _means(states, segments, np.array([[2, 0]]))
    np.testing.assert_allclose(found.ravel(), [3, 0.5], rtol=1e-6)
