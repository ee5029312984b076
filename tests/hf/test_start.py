"""`train --init`."""

import logging
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import pretrain
from pretrain.api.plan import figures
from pretrain.errors import UserError
from pretrain.recipes import find_recipe
from pretrain.start import Start
from pretrain.training.catalogue import CHIPS
from pretrain.training.plan import SAFE_SHARE
from pretrain.training.step import State

RUN = {"seq_len": 32, "batch_size": 8, "eval_batches": 2, "log_every": 1}


@pytest.fixture
def messages(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("pretrain"), "propagate", True)
    caplog.set_level(logging.INFO, "pretrain")
    return caplog


@pytest.fixture
def first_weights(tmp_path):
    """The recipe, tokenizer and weights that a run would start with. Fresh ones are all 7."""

    def begin(model, recipe, words=(), **changes):
        (file := tmp_path / "words.txt").write_text("\n".join(words), encoding="utf-8")
        start = Start.find(pretrain.export(model, tmp_path / "model"), file if words else None)
        recipe = start.adapt(find_recipe(recipe, changes), changes)
        fresh = jax.tree.map(lambda x: jax.device_put(np.full(x.shape, 7, "f")), recipe.shapes())
        state = State(**dict.fromkeys(State._fields) | {"params": fresh})
        params = start.loader(SimpleNamespace(init=lambda: state))().params
        assert jax.tree.map(np.shape, params) == jax.tree.map(np.shape, fresh)
        return recipe, start.tokenizer, jax.device_get(params)

    return begin


def test_a_run_starts_at_the_models_loss_and_resumes(trained, stories, metrics_of, tmp_path):
    folder, run = pretrain.export(trained, tmp_path / "model"), tmp_path / "run"
    options = {"init": folder, "learning_rate": 1e-30, **RUN}
    result = pretrain.train("gpt-tiny", stories, run, steps=2, **options)
    own = [entry for entry in metrics_of(trained) if "valid_loss" in entry][-1]
    assert result["valid_loss"] == pytest.approx(own["valid_loss"], rel=1e-4)
    assert metrics_of(run)[0]["loss"] == pytest.approx(own["loss"], abs=0.2)

    # A resume that read the model again would meet these.
    model = pretrain.load(folder)
    shutil.rmtree(folder)
    pretrain.export(model.changed(model.recipe, jax.tree.map(np.zeros_like, model.params)), folder)
    result = pretrain.train("gpt-tiny", stories, run, steps=4, **options)
    assert result["valid_loss"] == pytest.approx(own["valid_loss"], rel=1e-4)
    assert [entry["step"] for entry in metrics_of(run) if "loss" in entry] == [1, 2, 3, 4]


@pytest.mark.parametrize("name", ["bert-tiny", "roberta-tiny"])
def test_a_longer_model_repeats_the_positions_that_were_learnt(name, untrained, first_weights):
    model = untrained(name)
    recipe, _, params = first_weights(model, name, seq_len=512)
    old = model.params["embeddings"]["position_table"][model.recipe.model.position_offset :]
    new = params["embeddings"]["position_table"][recipe.model.position_offset :]
    np.testing.assert_array_equal(new, np.tile(old, (4, 1)))
    jax.tree.map(np.testing.assert_array_equal, params["encoder"], model.params["encoder"])


def test_a_shorter_run_keeps_every_position(untrained, first_weights):
    model = untrained("gpt-tiny")
    recipe, _, params = first_weights(model, "gpt-mini", seq_len=16)
    assert (recipe.seq_len, recipe.module()) == (16, model.module)
    jax.tree.map(np.testing.assert_array_equal, params, model.params)


@pytest.mark.parametrize("spare_rows", [0, 2, 9])
def test_an_added_word_starts_as_the_mean_of_its_pieces(spare_rows, untrained, first_weights):
    model = untrained("t5-1.1-tiny", vocab_size=450 + spare_rows)
    recipe, tokenizer, params = first_weights(model, "t5-tiny", ["quartz", "", "上海"])
    assert recipe.vocab_size == max(453, 450 + spare_rows)
    for table in ("token_table", "output_table"):
        np.testing.assert_array_equal(params[table][:450], model.params[table][:450])
        for word in (" quartz", "上海"):
            (token,) = tokenizer.encode(word)
            right = model.params[table][model.tokenizer.encode(word)].mean(0)
            np.testing.assert_allclose(params[table][token], right, atol=1e-6)


def test_a_discriminator_alone_gets_a_fresh_generator(untrained, first_weights, messages):
    model = untrained("electra-tiny")
    _, _, params = first_weights(model, "electra-tiny")
    assert "model has no generator, which will start from random weights" in messages.text
    assert all((leaf == 7).all() for leaf in jax.tree.leaves(params.pop("generator")))
    jax.tree.map(np.testing.assert_array_equal, params, {n: model.params[n] for n in params})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "recipe"),
    [("discriminator", "electra-tiny"), ("xlnet", "xlnet-tiny"), ("flan-t5", "t5-tiny")],
)
def test_an_imported_model_goes_on_longer_and_with_new_words(
    architecture, recipe, saved, stories, metrics_of, tmp_path
):
    (words := tmp_path / "words.txt").write_text("上海\n", encoding="gb18030")
    options = RUN | {"init": saved(architecture)[1], "add_words": words, "seq_len": 64}
    options["words_encoding"] = "gb18030"
    pretrain.train(recipe, stories, tmp_path / "run", steps=20, **options)
    losses = [entry["loss"] for entry in metrics_of(tmp_path / "run") if "loss" in entry]
    assert losses[-1] < losses[0]
    exported = pretrain.load(pretrain.export(tmp_path / "run", tmp_path / "export"))
    assert exported.tokenizer.encode("上海") == [450]


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ("gpt-tiny", {}, "is a bert model, not gpt"),
        ("bert-tiny", {}, "roberta model cannot score pairs. Use --pairs none"),
        ("roberta-tiny", {"model": {"width": 64}}, "--model.width is 32 in --init"),
        ("roberta-tiny", {"tokenizer": "other"}, "brings its own tokenizer"),
        ("roberta-tiny", {"add_words": "/absent/words.txt"}, "absent/words.txt"),
    ],
)
def test_what_does_not_fit_the_model_is_refused(
    recipe, options, message, untrained, stories, tmp_path
):
    folder = pretrain.export(untrained("roberta-tiny"), tmp_path / "model")
    with pytest.raises(UserError, match=message):
        pretrain.train(recipe, stories, tmp_path / "run", init=folder, **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("architecture", "kind", "recipe"),
    [
        ("bert", "BertModel", "bert-tiny"),
        ("discriminator", "ElectraForTokenClassification", "electra-tiny"),
    ],
)
def test_a_model_without_its_pretraining_head_gets_a_fresh_one(
    architecture, kind, recipe, saved, first_weights
):
    model = pretrain.load(saved(architecture, kind=kind)[1])
    _, _, params = first_weights(model, recipe, seq_len=32)
    for name in model.params.keys() - {"head"}:
        jax.tree.map(np.testing.assert_array_equal, params.pop(name), model.params[name])
    assert params
    assert all((leaf == 7).all() for leaf in jax.tree.leaves(params))


def test_a_plan_takes_a_teachers_tokenizer_and_leaves_room_for_it(untrained, tmp_path, monkeypatch):
    teacher = pretrain.export(untrained("gpt-tiny", **{"model.width": 256}), tmp_path)
    alone = figures("gpt-tiny", "h100-1", {}, tokenizer=teacher)
    taught = figures("gpt-tiny", "h100-1", {}, teacher=teacher)
    assert taught["parameters"] == alone["parameters"]
    more = taught["memory"]["total"] - alone["memory"]["total"]
    assert more == taught["memory"]["teacher"] > (teacher / "model.safetensors").stat().st_size

    # A chip on which the student's first choice just fits.
    gibibytes = 1.01 * alone["memory"]["total"] / SAFE_SHARE / 2**30
    monkeypatch.setitem(CHIPS, "h100", CHIPS["h100"]._replace(gibibytes=gibibytes))
    taught = figures("gpt-tiny", "h100-1", {}, teacher=teacher)
    assert taught["memory"]["total"] - taught["memory"]["teacher"] < alone["memory"]["total"]
    with pytest.raises(UserError, match="The student predicts"):
        figures("bert-tiny", "h100-1", {}, teacher=teacher)
