"""Learning from a teacher, in pretraining and in finetuning."""

import shutil
from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import pretrain
from pretrain.data.items import Row, RowShape, collate
from pretrain.errors import UserError
from pretrain.handover import Handover
from pretrain.models.compute import Compute
from pretrain.models.cross_entropy import Projection
from pretrain.models.divergence import divergence, state_distance, taught_entropy
from pretrain.tasks import find_tuning
from pretrain.teacher import thinned
from pretrain.transfer.distill import Distilled
from pretrain.transfer.settings import DistillSettings

slow = pytest.mark.slow


@pytest.mark.parametrize("temperature", [1.0, 3.0])
def test_the_chunked_loss_and_its_gradient_are_the_textbooks(temperature):
    draw = np.random.default_rng(0)
    own = draw.normal(size=(2, 7, 4)), Projection(draw.normal(size=(11, 4)), draw.normal(size=11))
    theirs = draw.normal(size=(2, 7, 6)), Projection(draw.normal(size=(13, 6)))
    targets, weights = draw.integers(11, size=(2, 7)), draw.random((2, 7)) < 0.7

    def textbook(own):
        logits = own[0] @ own[1].table.T + own[1].bias
        soft = [each / temperature for each in (logits, theirs[0] @ theirs[1].table[:11].T)]
        apart = optax.losses.kl_divergence(jax.nn.log_softmax(soft[0]), jax.nn.softmax(soft[1]))
        hard = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return ((0.7 * hard + 0.3 * temperature**2 * apart) * weights).sum()

    def ours(own):
        compute = Compute(loss_chunk=3)
        return taught_entropy(own, theirs, targets, weights, 0.3, temperature, compute)[0]

    results = jax.jit(lambda own: [jax.value_and_grad(f)(own) for f in (textbook, ours)])(own)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-3, atol=1e-5), *results)


def test_nothing_is_learnt_from_a_teacher_that_agrees():
    draw = np.random.default_rng(0)
    states, segments = draw.normal(size=(1, 6, 4)), np.array([[1, 1, 1, 2, 2, 2]])
    # Each text is turned in its own way into a wider space, which keeps the cosines within it.
    turns = np.linalg.qr(draw.normal(size=(2, 9, 4)))[0][segments[0] - 1]
    wider = np.einsum("rlw,lvw->rlv", states, turns)

    @jax.jit
    def distances():
        same, other = ([x, y] for x, y in ((3 * states, wider), (states[:, ::-1], wider[:, ::-1])))
        found = [state_distance(states, each, segments, Compute()).sum() for each in same + other]
        shifted = divergence(jnp.array(states), jnp.array(states + 5), 2.0).sum()
        return jnp.array([shifted, *found])

    np.testing.assert_allclose(distances()[:3], 0, atol=1e-4)
    assert (distances()[3:] > 0.1).all()


def test_a_student_starts_from_the_layers_that_are_named(trained):
    whole = pretrain.load(trained)
    student = thinned(whole, [2])
    assert student.recipe.model.layers == 1
    layers = (model.params["stack"]["layers"] for model in (student, whole))
    jax.tree.map(lambda own, theirs: np.testing.assert_array_equal(own, theirs[1:]), *layers)
    np.testing.assert_array_equal(student.params["token_table"], whole.params["token_table"])


@pytest.mark.parametrize(
    ("recipe", "changes", "message"),
    [
        ("bert-tiny", {}, "predicts masked tokens, and the --teacher the next token"),
        ("electra-tiny", {}, "in finetune, but not in train"),
        ("gpt-tiny", {"seq_len": 64}, "Give --seq-len 32"),
        ("gpt-tiny", {"distill.weight": 0}, "needs --distill.hidden"),
        ("gpt-tiny", {"take_layers": [1]}, "that --init names"),
        ("gpt-tiny", {"teacher": None, "distill.hidden": 1}, "--distill.hidden needs --teacher"),
        ("gpt-tiny", {"replay_rate": 0.5}, "--replay-rate needs --replay"),
        ("xlnet-tiny", {"memory": 8}, "need --memory 0"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(
    recipe, changes, message, train, trained, tmp_path
):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", recipe, **{"teacher": trained} | changes)
    assert not (tmp_path / "run").exists()


@slow
def test_a_student_learns_from_soft_targets_alone_and_is_a_plain_model(
    command, train_words, trained, tmp_path, metrics_of
):
    flags = ["--teacher", trained, "--distill.weight=1", "--distill.hidden=1", "--model.layers=1"]
    flags += ["--model.width=16", "--steps=60", "--learning-rate=2e-2"]
    assert command(*train_words(tmp_path, *flags)).returncode == 0
    first, *_, last = metrics_of(tmp_path)
    assert last["loss"] == pytest.approx(last["distill_loss"] + last["states_loss"], rel=1e-4)
    assert last["states_loss"] < first["states_loss"]
    assert last["valid_loss"] < first["label_loss"] - 3
    assert pretrain.load(tmp_path).params.keys() == pretrain.load(trained).params.keys()


@slow
def test_a_distilling_run_resumes_exactly_and_only_with_its_teacher(train, trained, tmp_path):
    options = {"steps": 6, "save_every": 3, "init": trained, "take_layers": [1], "mesh.fsdp": 2}
    last = train(whole := tmp_path / "whole", teacher=trained, **options)
    shutil.copytree(whole, broken := tmp_path / "broken", ignore=shutil.ignore_patterns("6"))
    for other in (None, trained / "checkpoints" / "100"):
        with pytest.raises(UserError, match="--teacher had other content"):
            train(broken, teacher=other, **options)
    assert train(broken, teacher=trained, **options)["valid_loss"] == last["valid_loss"]


@slow
@pytest.mark.parametrize(
    ("family", "changes"),
    [("bert", {"objective": "infoword"}), ("xlnet", {}), ("t5", {}), ("gpt-modern", {})],
)
def test_each_family_starts_at_no_distance_from_itself(
    family, changes, backbone, train, tmp_path, metrics_of
):
    pretrain.export(backbone(family), model := tmp_path / "model", format="orbax")
    options = {"init": model, "teacher": model, "distill.hidden": 1.0, "steps": 2, **changes}
    train(tmp_path / "run", f"{family}-tiny", **options, compute={"precision": "float32"})
    first, second = metrics_of(tmp_path / "run")
    assert abs(first["distill_loss"]) < 1e-4 and abs(first["states_loss"]) < 1e-4
    assert second["distill_loss"] > first["distill_loss"]


@slow
@pytest.mark.parametrize(
    ("task", "family"),
    [
        *((task, "bert") for task in ("classify", "regress", "tag", "qa")),
        *(("choose", "gpt"), ("instruct", "gpt"), ("text2text", "t5")),
    ],
)
def test_each_task_is_learnt_from_a_teacher_alone(task, family, finetune, tmp_path, metrics_of):
    teacher, student = tmp_path / "teacher", tmp_path / "student"
    options = {"steps": 40, "learning_rate": 5e-3}
    finetune(task, teacher, family, **options)
    distill = {"weight": 1.0, "hidden": 0.1}
    finetune(task, student, family, teacher=teacher, distill=distill, take_layers=[1], **options)
    first, *_, last = metrics_of(student)
    assert all(last[name] < first[name] for name in ("distill_loss", "label_loss", "states_loss"))
    assert pretrain.load(student).recipe.model.layers == 1


@slow
def test_a_student_takes_its_teachers_labels_and_can_be_frozen_in_part(
    finetune, records, backbone, tmp_path, metrics_of
):
    examples = [e | {"label": [e["label"], "red"]} for e in records("classify")]
    labels, teacher = ["red", "golden", "green"], tmp_path / "teacher"
    finetune("classify", teacher, train=examples, labels=labels)
    finetune("classify", out := tmp_path / "a", train=examples, teacher=teacher, lora={"rank": 2})
    assert list(pretrain.load(out).tuning.labels) == labels
    assert "teacher" not in pretrain.load(out).params
    with pytest.raises(UserError, match="--labels is"):
        finetune("classify", tmp_path / "b", teacher=teacher, labels=sorted(labels))
    with pytest.raises(UserError, match="not finetuned for tag"):
        finetune("tag", tmp_path / "b", teacher=teacher)

    # A model with no head for the task still has states to stay near.
    distill = {"weight": 0, "hidden": 1}
    finetune("tag", tmp_path / "c", teacher=backbone("bert"), distill=distill)
    assert abs(metrics_of(tmp_path / "c")[0]["states_loss"]) < 1e-4
    finetune("instruct", tmp_path / "d", "gpt", teacher=backbone("gpt"))
    assert abs(metrics_of(tmp_path / "d")[0]["distill_loss"]) < 1e-4


def test_a_thinned_elmo_mixes_the_layers_that_it_keeps(backbone):
    elmo = backbone("elmo")
    mix = {**elmo.params["mix"], "scores": np.arange(3.0, dtype="float32")}
    student = thinned(elmo.changed(elmo.recipe, elmo.params | {"mix": mix}), [2])
    assert student.params["mix"]["scores"].tolist() == [0, 2]


@slow
@pytest.mark.parametrize(("student", "teacher"), [("elmo", "bert"), ("bert", "elmo")])
def test_letters_and_pieces_do_not_mix_even_with_one_tokenizer(
    student, teacher, backbone, finetune, tmp_path
):
    distill = {"weight": 0, "hidden": 1}
    with pytest.raises(UserError, match="only another ELMo"):
        finetune("tag", tmp_path, student, teacher=backbone(teacher), distill=distill)


@slow
@pytest.mark.parametrize("more", [{}, {"adapters.size": 2}], ids=["whole", "adapters"])
def test_a_teacher_with_other_labels_still_gives_its_states(
    more, finetune, records, tmp_path, metrics_of
):
    examples = [e | {"label": [e["label"], "any"]} for e in records("classify")]
    finetune("classify", old := tmp_path / "old", train=examples, learning_rate=0.03, **more)
    options = {"model": old, "teacher": old, "distill": {"weight": 0, "hidden": 1}}
    finetune("classify", tmp_path / "new", **options, **more)
    assert abs(metrics_of(tmp_path / "new")[0]["states_loss"]) < 1e-4


@slow
@pytest.mark.parametrize("task", ["classify", "choose"])
def test_an_example_of_no_weight_teaches_no_states(task, backbone, records, randomised):
    tuning = find_tuning(task, {"weight_column": "weight"})
    problem = Handover.of(backbone("bert"), tuning, None).task
    made = [record | {"weight": w} for record, w in zip(records(task, 3), [1, 0, 1], strict=True)]
    examples = list(*problem.read([made], Counter()))
    problem = problem.fitted(examples)
    shapes = jax.eval_shape(problem.init, jax.random.key(0))
    taught = Distilled(problem, problem, shapes, DistillSettings(weight=0, hidden=1))
    params = randomised(shapes)
    params |= {"teacher": jax.tree.map(jnp.flip, params)}
    items = [item for (item,) in problem.items(examples, Counter())]
    batches = (
        collate([Row(own, RowShape(48, 3, 0, items[0]))]) for own in (items, items[::2], items[1:2])
    )
    states = jax.jit(lambda batch: taught.sums(params, batch, None)["states"])
    whole, without, alone = map(float, map(states, batches))
    assert whole == pytest.approx(without, rel=1e-4) and whole > alone == 0
