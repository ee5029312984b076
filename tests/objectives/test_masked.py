from collections import defaultdict

import jax
import numpy as np
import pytest

from pretrain.data.masking import Masker, MaskingSettings
from pretrain.data.pairs import NO_LABEL
from pretrain.models.compute import Compute
from pretrain.models.cross_entropy import Projection, cross_entropy
from pretrain.objectives import replaced_token
from pretrain.objectives.masked import inputs_of


def chosen_of(masked):
    chosen = np.zeros(masked.tokens.shape, bool)
    np.put_along_axis(chosen, masked.places, masked.scored, 1)
    return chosen


def examples_of(batch, tokenizer):
    """Each segment's texts, with its label."""
    for row in range(len(batch["tokens"])):
        labels = dict(zip(batch["pair_places"][row], batch["pair_labels"][row], strict=True))
        for segment in range(1, batch["segments"][row].max() + 1):
            (places,) = np.nonzero(batch["segments"][row] == segment)
            tokens, types = batch["original"][row, places], batch["types"][row, places]
            assert tokens[0] == tokenizer.cls_id
            assert batch["positions"][row, places].tolist() == list(range(len(places)))
            is_sep = tokens == tokenizer.sep_id
            assert types.tolist() == (is_sep.cumsum() - is_sep).tolist()
            texts = [tokens[1:][(~is_sep & (types == kind))[1:]].tolist() for kind in (0, 1)]
            yield *texts, labels.get(places[0], NO_LABEL), bool(is_sep[-1])


@pytest.mark.parametrize("unit", ["token", "span"])
def test_the_count_is_exact_and_only_targets_change(unit, tokenizer, plain_tokens, generators):
    tokens = np.array(plain_tokens[: 60 * 128]).reshape(60, 128)
    lengths = np.linspace(3, 128, 60).astype(int)
    tokens[np.arange(128) >= lengths[:, None]] = -1
    tokens[:, 0], tokens[np.arange(60), lengths - 1] = tokenizer.cls_id, tokenizer.sep_id
    masked = Masker(tokenizer, MaskingSettings(unit=unit))(tokens, generators(60))
    chosen = chosen_of(masked)
    assert chosen.sum(1).tolist() == [max(1, round(0.15 * length)) for length in lengths]
    assert (masked.tokens == tokens)[~chosen].all()
    assert masked.targets[masked.scored].tolist() == tokens[chosen].tolist()

    everything = chosen_of(Masker(tokenizer, MaskingSettings(1.0, unit))(tokens, generators(60)))
    assert (everything == (tokens > max(tokenizer.special_ids))).all()


def test_80_10_10_and_every_place_alike(tokenizer, plain_tokens, generators):
    tokens = np.tile(plain_tokens[:100], (2000, 1))
    masked = Masker(tokenizer, MaskingSettings())(tokens, generators(2000))
    chosen = chosen_of(masked)
    shown = masked.tokens[chosen]
    assert (shown == tokenizer.mask_id).mean() == pytest.approx(0.8, abs=0.01)
    assert (shown == tokens[chosen]).mean() == pytest.approx(0.1, abs=0.01)
    assert set(shown) & set(tokenizer.special_ids) == {tokenizer.mask_id}
    assert (masked.hidden[masked.scored] == (shown == tokenizer.mask_id)).all()
    np.testing.assert_allclose(chosen.mean(0), 0.15, atol=0.03)


def test_a_words_pieces_are_all_targets_or_none(tokenizer, plain_tokens, generators):
    tokens = np.array(plain_tokens[: 50 * 100]).reshape(50, 100)
    masker = Masker(tokenizer, MaskingSettings(unit="word"))
    chosen, starts = chosen_of(masker(tokens, generators(50))), masker.find_words(tokens)
    assert (chosen[:, 1:] == chosen[:, :-1])[~starts[:, 1:]].all()
    assert (chosen & ~starts).sum() > 100
    assert chosen.sum(1).tolist() == [15] * 50


def test_spans_have_spanberts_length_and_one_fate(tokenizer, generators):
    word = tokenizer.encode(" a")
    masked = Masker(tokenizer, MaskingSettings(0.02, "span"))(
        np.tile(word, (100, 4000)), generators(100)
    )
    chosen, hidden = chosen_of(masked), masked.tokens == tokenizer.mask_id
    spans = (chosen[:, 1:] & ~chosen[:, :-1]).sum()
    assert chosen.sum() / spans == pytest.approx(3.8, abs=0.25)
    assert (hidden[:, 1:] == hidden[:, :-1])[chosen[:, 1:] & chosen[:, :-1]].all()


@pytest.mark.parametrize("pairs", ["none", "order"])
def test_an_epoch_holds_all_the_text_once_and_undoing_swaps_restores_it(
    pairs, make_task, text_for, tokenizer, plain_tokens
):
    task = make_task("bert-tiny", pairs=pairs, seq_len=128)
    text = text_for(task)
    examples = list(examples_of(task.read(text, range(text.windows)), tokenizer))
    restored = [
        second + first if label == 1 else first + second for first, second, label, _ in examples
    ]
    assert [token for part in restored for token in part] == plain_tokens
    assert np.mean([closed for *_, closed in examples]) > 0.98
    labels = [label for _, _, label, _ in examples if label != NO_LABEL]
    assert np.mean(labels) == pytest.approx(0.5, abs=0.15) if pairs == "order" else not labels
    for *texts, label, _ in examples:
        assert label == NO_LABEL or all(
            tokenizer.decode(text).strip().endswith(".") for text in texts
        )


def test_a_pair_is_labelled_0_just_when_it_is_adjacent(
    make_task, text_for, tokenizer, plain_tokens
):
    task, source = make_task("bert-tiny", seq_len=128), "".join(map(chr, plain_tokens))
    examples = examples_of(task.read(text_for(task), range(200)), tokenizer)
    pairs = [(first, second, label) for first, second, label, _ in examples if len(second) > 5]
    assert np.mean([label for *_, label in pairs]) == pytest.approx(0.5, abs=0.15)
    wrong = [("".join(map(chr, a + b)) in source) == label for a, b, label in pairs if len(a) > 5]
    assert not any(wrong)


@pytest.mark.parametrize("pairs", ["next", "order"])
def test_neither_spacing_nor_length_tells_a_pairs_label(pairs, make_task, text_for, tokenizer):
    task, labels = make_task("bert-tiny", pairs=pairs, seq_len=128), defaultdict(list)
    batch = task.read(text_for(task), range(1000))
    for first, second, label, _ in examples_of(batch, tokenizer):
        if label != NO_LABEL:
            a, b = tokenizer.decode(first), tokenizer.decode(second)
            edges = tuple(sign if sign in " .\n" else "" for sign in (a[0], a[-1], b[0], b[-1]))
            labels[edges, (len(first) + len(second)) // 16].append(label)
    guessed = sum(max(each.count(0), each.count(1)) for each in labels.values())
    assert guessed / sum(map(len, labels.values())) < 0.6


@pytest.mark.parametrize("name", ["bert-tiny", "electra-tiny", "xlnet-tiny", "t5-tiny"])
def test_a_row_depends_on_its_number_alone_and_differs_in_the_next_epoch(name, make_task, text_for):
    task = make_task(name)
    text = text_for(task)
    together, alone = task.read(text, range(5)), task.read(text, [3])
    jax.tree.map(lambda both, one: np.testing.assert_array_equal(both[3:4], one), together, alone)
    assert (task.read(text, [3 + text.windows])["targets"] != alone["targets"]).any()


def test_an_encoder_sees_both_ways_and_no_other_text(make_task, text_for, randomised):
    task = make_task("roberta-tiny")
    params = randomised(jax.eval_shape(task.init, jax.random.key(0)), 0.5)
    tokens = np.tile(np.arange(200, 212), (3, 1))
    tokens[1, 6], tokens[2, 10:] = 300, 301
    segments, positions = (
        np.tile([1] * 4 + [2] * 6 + [0] * 2, (3, 1)),
        np.tile(np.arange(12), (3, 1)),
    )
    batch = {"tokens": tokens, "positions": positions, "types": 0 * tokens, "segments": segments}
    first, edited, padded = jax.jit(task.model.apply)({"params": params}, inputs_of(batch))
    assert (edited != first).any(-1).tolist() == (segments[0] == 2).tolist()
    np.testing.assert_array_equal(padded[:10], first[:10])


@pytest.fixture
def electra(make_task, text_for):
    task = make_task("electra-tiny", model={"generator_width": 8, "layers": 1})
    return task, jax.jit(task.init)(jax.random.key(0)), task.read(text_for(task), range(8))


def test_the_discriminators_loss_reaches_the_embeddings_and_not_the_generator(electra):
    task, params, batch = electra
    assert "embeddings" not in params["generator"]
    gradients = jax.jit(jax.grad(lambda params: task.sums(params, batch, None)["detection"]))(
        params
    )
    assert not any(leaf.any() for leaf in jax.tree.leaves(gradients["generator"]))
    assert all(leaf.any() for leaf in jax.tree.leaves(gradients["embeddings"]))


def test_samples_land_on_targets_alone_and_a_right_one_is_no_replacement(electra, tokenizer):
    _, _, batch = electra
    right = replaced_token.with_samples(batch, batch["targets"])
    np.testing.assert_array_equal(right, batch["original"])

    sampled = np.asarray(replaced_token.with_samples(batch, batch["targets"] + 1))
    changed = np.take_along_axis(sampled != batch["original"], batch["places"], 1)
    assert (sampled != batch["original"]).sum() == (changed & batch["scored"]).sum() > 40
    assert set(batch["tokens"][batch["tokens"] != batch["original"]]) == {tokenizer.mask_id}


def test_detection_is_scored_at_every_real_token(electra):
    task, params, batch = electra
    # A discriminator that gives every token a logit of 1.
    params = {**params, "verdict": {"kernel": 0 * params["verdict"]["kernel"], "bias": np.ones(1)}}
    sums = jax.device_get(jax.jit(task.sums)(params, batch, None))
    real = (batch["segments"] > 0).sum()
    kept = real - sums["replaced"]
    assert sums["detection"] == pytest.approx(real * np.log1p(np.exp(-1)) + kept, rel=1e-5)
    assert sums["histograms"][:, 256 + 16].tolist() == [kept, sums["replaced"]]
    assert (task.counts(batch)["detection"], sums["flagged"]) == (real, real)


def test_the_discriminators_scores(make_task):
    sums = dict.fromkeys(["masked_correct", "hidden", "hidden_count", "detection"], 0)
    sums |= {"caught": 1, "flagged": 4, "replaced": 2, "histograms": [[2, 1, 1, 0], [0, 1, 0, 1]]}
    metrics = make_task("electra-tiny").metrics(sums, {"masked": 0, "detection": 6})
    assert (metrics["precision"], metrics["recall"], metrics["auc"]) == (0.25, 0.5, 6.5 / 8)


def test_electra_draws_each_token_as_often_as_the_generator_says():
    chances, draws = np.zeros(300), 4000
    chances[[0, 127, 128, 299]] = 0.1, 0.2, 0.3, 0.4
    chance = np.random.default_rng(0).random((2, draws // 2, 2), "float32")
    chance[0, :2] = [[0, 0], [1 - 2**-24] * 2]
    odds = Projection(np.zeros((300, 1), "f"), np.log(chances + 1e-300).astype("f"))
    zeros, compute = np.zeros(chance.shape[:2], int), Compute(loss_chunk=300)
    scored = cross_entropy(chance[..., :1], odds, zeros, zeros, compute, chance)
    assert scored.samples[0, :2].tolist() == [0, 299]
    found = np.bincount(scored.samples.ravel(), minlength=300) / draws
    np.testing.assert_allclose(found, chances, atol=0.025)
    assert np.count_nonzero(found) == 4
