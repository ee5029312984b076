import json

import pytest

from pretrain.api.plan import figures
from pretrain.api.plan_text import describe
from pretrain.errors import UserError
from pretrain.recipes import RECIPES
from pretrain.training.catalogue import named_hardware
from pretrain.training.plan import make_plan

SHALLOW = {"model.layers": 1}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("gpt-xl", marks=pytest.mark.quick),
        pytest.param("t5-11b", marks=pytest.mark.quick),
        *(
            pytest.param(name, marks=pytest.mark.slow)
            for name in [
                "bert-large",
                "roberta-large",
                "electra-large",
                "xlnet-large",
                "t5-1.1-xxl",
            ]
        ),
    ],
)
def test_the_largest_recipes_lower_and_fit_on_256_chips_with_the_choices_of_train(name):
    found, recipe = figures(name, "v5e-256", {}), RECIPES[name]
    assert (found["fits"], found["lowered_attention"]) == (True, "splash")
    trained = make_plan(recipe.workload(), recipe.batch_size, named_hardware("v5e-256"))
    assert tuple(found["mesh"].values()) == trained.mesh_shape
    assert (found["micro_batch"], found["compute"]) == (trained.micro_batch, vars(trained.compute))


@pytest.mark.quick
def test_the_command_starts_no_accelerator_and_gives_the_time_by_the_formula(command, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "tpu")  # JAX would fail, wherever it started with this.
    flags = "--hardware v4-16 --slices 2 --mfu 0.5 --steps 1000 --compute.micro-batch 4 --json"
    result = command("plan", "gpt-tiny", "--batch-size", "512", *flags.split())
    found = json.loads(result.stdout)
    flops = 1000 * 512 * 128 * (6 * found["parameters"] + 12 * 2 * 128 * 128)
    assert found["seconds"] == pytest.approx(flops / (0.5 * 16 * 275e12))
    assert (found["mesh"]["data"], found["micro_batches"]) == (16, 8)
    assert found["lowered_attention"] == "splash"


def test_a_model_that_does_not_fit_is_shown_with_its_figures():
    found = figures("t5-11b", "h100-1", {"tokens": "1e9"})
    assert not found["fits"]
    assert found["memory"]["parameters"] == 4 * found["parameters"] == 4 * 11_307_321_344
    assert "does not fit" in describe(found)
    assert "15,259 steps" in describe(found)


@pytest.mark.slow
def test_a_kernel_that_does_not_lower_is_dropped_as_train_would_drop_it():
    # Flash refuses this head size once the keys take several blocks.
    odd = {"model.head_size": 160, "seq_len": 1024, **SHALLOW}
    assert figures("t5-small", "v4-8", odd)["compute"]["attention"] == "xla"
    with pytest.raises(UserError, match="splash kernel does not lower"):
        figures("t5-small", "v4-8", odd | {"compute.attention": "splash"})


@pytest.mark.slow
def test_a_starting_model_or_tokenizer_gives_its_sizes_and_epochs_need_a_corpus(trained):
    started = figures("gpt-small", "v6e-4", {"epochs": 2}, init=trained)
    assert started["parameters"] < 100_000
    assert started["seconds"] is None
    assert "--tokens" in describe(started)
    found = figures("gpt-tiny", "v6e-4", {"epochs": 2, "tokens": 20480}, tokenizer=trained)
    assert found["parameters"] == RECIPES["gpt-tiny"].workload().parameters - (4096 - 450) * 128
    assert found["steps"] == 20


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mfu": 40}, "--mfu cannot be 40"),
        ({"tokens": "1e9", "steps": 5}, "not both"),
        ({"slices": 0}, "--slices cannot be 0"),
        ({"batch_size": 20}, "--batch-size 16 or 32"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(UserError, match=message):
        figures("gpt-tiny", "v5e-16", changes)


@pytest.mark.slow
def test_a_mistake_reaches_the_user_as_one_message(command):
    result = command("plan", "gpt-tiny", "--hardware", "v7-8")
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("Error: --hardware is a chip and a number")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["t5-small", "xlnet-base"])
def test_the_kernel_with_a_bias_lowers_where_devices_accumulate_apart(name):
    found = figures(name, "v4-8", {"compute.micro_batch": 4, **SHALLOW})
    assert (found["mesh"]["data"], found["lowered_attention"]) == (4, "splash")


@pytest.mark.slow
def test_a_model_without_attention_is_given_no_kernel():
    said = describe(figures("elmo-tiny", "v5e-8", {}))
    assert "splash" not in said and "no attention" in said
