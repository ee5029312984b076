"""Several tasks over one frozen backbone."""

import gc
import io
import json
import shutil
import weakref
from dataclasses import replace

import jax
import numpy as np
import pytest

import pretrain
from pretrain.tasks.runner import Runner
from pretrain.training.hardware import find_hardware
from pretrain.training.sharding import own_mesh
from pretrain.transfer.sharing import shared
from pretrain.use import Use

EXACT = {"compute": {"precision": "float32"}}
TEXTS = ["red apple", "green stone 北京"]


def test_equal_weights_are_read_once_and_freed_with_their_last_user():
    reads = []

    def get(checksum, size):
        return shared(checksum, {"whole": np.zeros(size)}, lambda x: reads.append(checksum) or x)

    first, same, *others = get(1, 3), get(1, 3), get(2, 3), get(1, 4)
    assert first is same
    assert reads == [1, 2, 1]
    gone = weakref.ref(first)
    del first, same, others
    gc.collect()
    assert gone() is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "more"), [("bert", {}), ("gpt", {"freeze.layers": 1})], ids=["bert", "gpt"]
)
def test_tasks_take_turns_on_one_backbone_and_each_gives_what_it_gives_alone(
    family, more, finetune, command, monkeypatch, tmp_path
):
    methods = {"classify": {"lora.rank": 2, **more}, "tag": {"adapters.size": 4}}
    runs = {task: tmp_path / task for task in methods}
    for task, method in methods.items():
        finetune(task, runs[task], family, learning_rate=0.03, **method)
    alone = {task: list(pretrain.predict(run, TEXTS, **EXACT)) for task, run in runs.items()}

    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO("\n".join(TEXTS).encode())))
    said = command("predict", *runs.values(), "--data=-", "--compute.precision=float32")
    lines = [json.loads(line) for line in said.stdout.splitlines()]
    assert [line[str(runs["tag"])] for line in lines] == alone["tag"]

    models = {task: pretrain.load(run) for task, run in runs.items()}
    for run in runs.values():
        shutil.rmtree(run)
    for number, found in enumerate(pretrain.predict(models, iter(TEXTS), **EXACT, threshold=0.5)):
        assert found["tag"] == alone["tag"][number]
        assert found["classify"] == pytest.approx(alone["classify"][number], abs=1e-5)
    with pytest.raises(pretrain.UserError, match="--beams is for none"):
        pretrain.predict(models, TEXTS, beams=2)

    first, second = (Use.of(model, EXACT) for model in models.values())
    assert first.runner is not second.runner is Use.of(models["tag"], EXACT).runner
    if not more:
        ids = [{id(leaf) for leaf in jax.tree.leaves(use.params())} for use in (first, second)]
        (form,) = models["tag"].apart.shared.forms.values()
        assert ids[0] & ids[1] == set(map(id, jax.tree.leaves(form)))
    stacked = next(pretrain.predict(models["tag"], TEXTS, **EXACT, **{"compute.scan": True}))
    assert stacked == alone["tag"][0]


def test_a_loaded_model_is_prepared_once_and_again_when_its_weights_change(trained, monkeypatch):
    model, calls, ready = pretrain.load(trained), [], Runner.ready
    monkeypatch.setattr(Runner, "ready", lambda *given: calls.append(1) or ready(*given))
    monkeypatch.setattr("pretrain.use.find_hardware", lambda: replace(find_hardware(), devices=1))
    monkeypatch.setattr("pretrain.use.make_mesh", lambda shape: own_mesh())
    first = pretrain.embed(model, TEXTS)
    np.testing.assert_array_equal(pretrain.embed(model, TEXTS), first)
    assert len(calls) == 1
    model.params["final_norm"]["bias"] += 1
    np.testing.assert_allclose(pretrain.embed(model, TEXTS), first + 1, atol=1e-5)
