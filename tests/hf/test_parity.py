"""An imported model computes what transformers does: logits, our objectives' losses, gradients."""

from dataclasses import replace

import jax
import numpy as np
import optax

import pretrain
from pretrain import settings
from pretrain.hf.folder import read
from pretrain.hf.weights import as_tensors
from pretrain.models import bert, xlnet
from pretrain.training.task import MEMORY

TOLERANCE, IGNORED, LENGTH, SLOTS = 1e-4, -100, 24, 14
DRAW = np.random.default_rng(0)
REAL = (np.arange(LENGTH) < np.array([[24], [19], [14]])).astype(np.int32)
TOKENS = DRAW.integers(110, 450, REAL.shape) * REAL
TYPES = (np.arange(LENGTH) >= np.array([[9], [4], [11]])) * REAL
PLACES = np.array([[1, 5, 23, 7], [18, 2, 3, 0], [6, 13, 0, 1]])
SCORED = np.arange(4) < np.array([[4], [3], [2]])
TARGETS = DRAW.integers(110, 450, PLACES.shape)
STATES = DRAW.normal(size=(3, 3, SLOTS, 16)).astype(np.float32)
TEXT = {"input_ids": TOKENS, "attention_mask": REAL}
HIDDEN = {"places": PLACES, "targets": TARGETS, "scored": SCORED, "hidden": SCORED}


def spread(values, filler):
    """From the scored targets to their places in the rows."""
    rows = np.full(REAL.shape, filler)
    rows[np.nonzero(SCORED)[0], PLACES[SCORED]] = values[SCORED]
    return rows


RANKS = spread(np.array([[3, 1, 4, 2]] * 3), 0)


def text_for(model):
    has_types = getattr(model.recipe.model, "token_types", 2 * (model.recipe.family == "xlnet")) > 1
    return TEXT | ({"token_type_ids": TYPES} if has_types else {})


def objective(model, batch):
    task = model.recipe.task(model.tokenizer)
    counts = task.counts(batch)

    def loss(params):
        sums = task.sums(params, batch, None)
        return sum(weight * sums[term] / counts[term] for term, weight in task.term_weights.items())

    return loss


def causal(model):
    batch = model.recipe.task(model.tokenizer).collate(np.where(REAL, TOKENS, -1))
    return objective(model, batch), TEXT | {"labels": np.where(REAL, TOKENS, IGNORED)}


def encoder_inputs(model):
    return bert.Inputs.single(TOKENS)._replace(
        types=text_for(model).get("token_type_ids", 0 * REAL), segments=REAL
    )


def masked(model):
    follows = np.array([[0], [1], [1]])
    batch = encoder_inputs(model)._asdict() | HIDDEN
    batch |= {"pair_places": 0 * follows, "pair_labels": follows}
    given = text_for(model) | {"labels": spread(TARGETS, IGNORED)}
    if model.module.has_pair_head:
        given["next_sentence_label"] = follows[:, 0]
    return objective(model, batch), given


def detection(model):
    replaced = spread(SCORED, False)

    def loss(params):
        bound = model.module.bind({"params": params})
        logits = bound.logits(bound(encoder_inputs(model)))
        return optax.sigmoid_binary_cross_entropy(logits, replaced).mean(where=REAL > 0)

    return loss, text_for(model) | {"labels": replaced}


def permuted_text():
    # Their query may not see itself, and their content always may.
    blocked = (RANKS[:, None, :] >= RANKS[:, :, None]) & (RANKS[:, None, :] > 0)
    return TEXT | {
        "token_type_ids": TYPES,
        "perm_mask": blocked.astype(np.float32),
        "target_mapping": np.eye(LENGTH, dtype=np.float32)[PLACES],
        "mems": STATES.swapaxes(1, 2),
    }


def permutation(model):
    recipe = settings.changed(model.recipe, {"memory": SLOTS, "seq_len": LENGTH})
    batch = {"tokens": TOKENS, "types": TYPES, "segments": REAL, "ranks": RANKS} | HIDDEN
    batch |= {MEMORY: STATES.swapaxes(0, 1), "memory_segments": np.ones((3, SLOTS), np.int32)}
    labels = {"labels": np.where(SCORED, TARGETS, IGNORED)}
    return objective(replace(model, recipe=recipe), batch), permuted_text() | labels


def denoising(model):
    previous = np.pad(TARGETS[:, :-1], ((0, 0), (1, 0)))
    batch = {"tokens": TOKENS, "segments": REAL, "previous": previous} | HIDDEN
    batch["target_segments"] = SCORED.astype(np.int32)
    return objective(model, batch), TEXT | {"labels": np.where(SCORED, TARGETS, IGNORED)}


LOSSES = {
    "gpt": causal,
    "gpt-modern": causal,
    "bert": masked,
    "bert-modern": masked,
    "electra": detection,
    "xlnet": permutation,
    "t5": denoising,
}


def test_logits_loss_and_gradients(
    architecture, saved, logit_error, torch, jit, record_testsuite_property
):
    theirs, folder = saved(architecture)
    model = pretrain.load(folder)
    assert logit_error(model, theirs, text_for(model)) < TOLERANCE

    loss_of, given = LOSSES[model.recipe.family](model)
    right = theirs(**{name: torch.tensor(array) for name, array in given.items()}).loss
    right.backward()
    loss, gradients = jit(jax.value_and_grad(loss_of))(model.params)
    gradients = as_tensors(read(folder).layout.names(model.module), gradients)
    assert len(gradients) == len(list(theirs.parameters()))
    errors = {"loss": abs(float(loss) - right.item())}
    for name, gradient in gradients.items():
        errors[name] = np.abs(gradient - theirs.get_parameter(name).grad.numpy()).max()
    record_testsuite_property(f"loss and gradients of {architecture}", max(errors.values()))
    assert not {name: error for name, error in errors.items() if not error < TOLERANCE}


def test_xlnets_query_stream_and_new_memory(saved, torch, jit):
    theirs, folder = saved("xlnet", mem_len=SLOTS, reuse_len=LENGTH // 2)
    with torch.no_grad():
        right = theirs(**{name: torch.tensor(array) for name, array in permuted_text().items()})
    model = pretrain.load(folder)

    @jit
    def run(params):
        bound = model.module.clone(remembered=LENGTH // 2).bind({"params": params})
        memory = xlnet.Memory(STATES, np.ones((3, SLOTS), np.int32))
        _, queries, states = bound(xlnet.Inputs(TOKENS, TYPES, REAL, RANKS, PLACES), memory)
        return bound.logits(queries), states

    logits, states = run(model.params)
    np.testing.assert_allclose(logits[SCORED], right.logits.numpy()[SCORED], atol=TOLERANCE)
    np.testing.assert_allclose(states, np.stack(right.mems).swapaxes(1, 2), atol=TOLERANCE)


def test_t5_beyond_its_farthest_bucket(saved, logit_error):
    theirs, folder = saved("t5")
    tokens = np.random.default_rng(1).integers(110, 450, (1, 150))
    text = {"input_ids": tokens, "attention_mask": np.ones_like(tokens)}
    assert logit_error(pretrain.load(folder), theirs, text) < TOLERANCE
