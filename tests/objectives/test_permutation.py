import jax
import numpy as np
import pytest

from pretrain.models.xlnet import Inputs, XLNet, XLNetConfig, by_key
from pretrain.training.task import MEMORY

MODEL = XLNet(XLNetConfig(3, 16, 2), vocab_size=5)


@pytest.fixture(scope="module")
def predict(randomised):
    params = randomised(jax.eval_shape(MODEL.initial_params, jax.random.key(0)), 0.5)

    @jax.jit
    def run(inputs):
        model = MODEL.bind({"params": params})
        return jax.nn.log_softmax(model.logits(model(inputs)[1]))

    def predict(tokens, ranks, places, types=0, segments=1):
        tokens = np.array(tokens)
        others = [np.broadcast_to(each, tokens.shape) for each in (types, segments, ranks)]
        return np.asarray(run(Inputs(tokens, *others, np.tile(places, (len(tokens), 1)))))

    return predict


@pytest.mark.quick
def test_a_target_is_seen_by_higher_ranks_alone(predict):
    ranks, places = [0, 3, 0, 1, 4, 0, 2], [3, 6, 1, 4]
    tokens = np.ones((5, 7), int)
    tokens[np.arange(4), places] = 2
    *edited, original = predict(tokens, ranks, places)
    for rank, row in enumerate(edited):
        assert (row != original).any(-1).tolist() == [other > rank for other in range(4)]


def test_the_joint_chance_of_two_targets_sums_to_one(predict):
    first, second = np.divmod(np.arange(25), 5)
    tokens = np.stack([0 * first + 3, second, 0 * first, first, 0 * first + 1], axis=1)
    chances = predict(tokens, [0, 2, 0, 1, 0], [3, 1])
    joint = np.exp(chances[np.arange(25), 0, first] + chances[np.arange(25), 1, second])
    assert joint.sum() == pytest.approx(1, abs=1e-5)


def test_a_query_with_nothing_to_see_does_not_read_its_answer(predict):
    first, second = predict([[1, 2, 3], [4, 0, 3]], [1, 0, 0], [0], segments=[1, 2, 2])
    np.testing.assert_array_equal(first, second)


def test_types_count_only_as_same_or_other(predict):
    arguments = ([[1, 2, 3, 4, 0]], [0, 1, 0, 0, 2], [1, 4])
    original = predict(*arguments, types=[0, 0, 1, 1, 2])
    np.testing.assert_array_equal(predict(*arguments, types=[7, 7, 0, 0, 1]), original)
    assert abs(predict(*arguments, types=[0, 1, 1, 1, 2]) - original).max() > 1e-4


@pytest.mark.parametrize("platform", ["cpu", "tpu"])
def test_the_shift_and_its_gradient_equal_a_lookup_by_distance(platform):
    length, slots, places = 5, 3, [4, 0]
    distances = np.arange(slots + length - 1, -length - 1, -1)
    scores = np.tile(distances, (1, 1, length + 2, 1)).astype("float32")
    shifted, back = jax.vjp(lambda x: by_key(x, np.array([places]), length, platform), scores)
    queries = slots + np.array([*range(length), *places])
    np.testing.assert_array_equal(shifted[0, 0], queries[:, None] - np.arange(slots + length))
    used = (scores[..., None] == np.asarray(shifted)[..., None, :]).any(-1)
    np.testing.assert_array_equal(back(shifted)[0], scores * used)


def test_rows_are_framed_and_ranked_and_hold_all_the_text(make_task, text_for, tokenizer, stream):
    task = make_task("xlnet-tiny", seq_len=61)
    text = text_for(task)
    batch = task.read(text, range(text.windows))
    tokens, real = batch["tokens"], batch["segments"] > 0
    marks = np.isin(tokens, [tokenizer.sep_id, tokenizer.cls_id])
    assert tokens[real & ~marks].tolist() == stream.read(0, len(stream)).tolist()
    assert (tokens[:-1, -2:] == [tokenizer.sep_id, tokenizer.cls_id]).all()
    assert (batch["types"][:-1, -2:] == [1, 2]).all()

    targets = np.zeros_like(real)
    np.put_along_axis(targets, batch["places"], batch["scored"], 1)
    assert (targets[:-1].sum(1) == 10).all()
    assert tokens[targets].tolist() == batch["targets"][batch["scored"]].tolist()
    assert not np.isin(tokens[targets], tokenizer.special_ids).any()
    for ranks, ranked in zip(batch["ranks"], targets | marks, strict=True):
        assert len(set(ranks[~ranked])) == 1
        assert len(set(ranks[ranked])) == ranked.sum()
        assert ranks[ranked].min() > ranks[~ranked].max()


def test_with_memory_each_row_continues_its_own_text(make_task, text_for, tokenizer, stream):
    task = make_task("xlnet-tiny", seq_len=16, memory=12, batch_size=4)
    steps = [task.read(text_for(task, seed=3), range(4 * n, 4 * n + 4)) for n in range(30)]
    source = "".join(map(chr, stream.read(0, len(stream)))) * 2
    lanes = np.concatenate([step["tokens"][:, :8] for step in steps], axis=1)
    starts = [source.index("".join(map(chr, lane))) for lane in lanes]
    assert (np.diff(sorted(starts)) > len(stream) / 4 - 2).all()

    for number, step in enumerate(steps):
        # Memory is visible as far back as the row's first document goes, and as it was filled.
        past = np.pad(lanes[:, : 8 * number], ((0, 0), (12, 0)), constant_values=tokenizer.end_id)
        same = (past[:, :-13:-1] == tokenizer.end_id).cumsum(1)[:, ::-1] == 0
        assert ((step["memory_segments"] == step["segments"][:, :1]) == same).all()


def test_memory_is_used_and_holds_nothing_of_the_next_steps_text(make_task, text_for, randomised):
    task = make_task("xlnet-tiny", seq_len=16, memory=12, batch_size=4)
    params, sums = randomised(jax.eval_shape(task.init, jax.random.key(0))), jax.jit(task.sums)
    batch = task.read(text_for(task), range(20, 24)) | {MEMORY: randomised(task.initial_memory())}
    result = sums(params, batch, None)
    np.testing.assert_array_equal(result[MEMORY][:, :, :4], batch[MEMORY][:, :, 8:])
    np.testing.assert_array_equal(
        result[MEMORY][:, 0, 4:], params["token_table"][batch["tokens"][:, :8]]
    )

    later = sums(
        params, batch | {"tokens": np.where(np.arange(16) < 8, batch["tokens"], 200)}, None
    )
    np.testing.assert_array_equal(later[MEMORY], result[MEMORY])
    assert later["masked"] != result["masked"]
    assert sums(params, batch | {MEMORY: 0 * batch[MEMORY]}, None)["masked"] != result["masked"]
