import jax
import numpy as np
import pytest

from pretrain.data.spans import Corrupter, SpanSettings
from pretrain.errors import UserError
from pretrain.models.mask import Mask
from pretrain.models.t5 import bucket
from pretrain.recipes import find_recipe


def spliced(inputs, targets, sentinels):
    spans = {}
    for token in targets[:-1]:
        if token in sentinels:
            span = spans[token] = []
        else:
            span.append(token)
    assert list(spans) == list(sentinels[: len(spans)])
    assert all(spans.values())
    return [token for shown in inputs[:-1] for token in spans.get(shown, [shown])]


@pytest.mark.parametrize(
    ("length", "raw", "target"),
    [(64, 70, 14), (128, 141, 29), (256, 284, 58), (512, 568, 114), (1024, 1137, 229)],
)
def test_lengths_are_t5s_for_every_seed_even_with_padding_ids_in_the_text(
    length, raw, target, tokenizer, generators
):
    settings = SpanSettings()
    assert settings.raw_length(length) == raw
    texts = np.random.default_rng(0).choice([tokenizer.pad_id, *range(200, 400)], (20, raw))
    rows = Corrupter(tokenizer, length, settings).corrupt(texts.astype(np.int32), generators(20))
    for text, *sides in zip(texts, *rows, strict=True):
        inputs, targets = (tokens[segments > 0].tolist() for tokens, segments in sides)
        assert (len(inputs), len(targets)) == (length, target)
        assert inputs[-1] == targets[-1] == tokenizer.end_id
        assert spliced(inputs, targets, tokenizer.sentinel_ids) == text.tolist()


@pytest.mark.parametrize("rate", [0.15, 0.5, 0.9])
def test_an_epoch_splices_back_into_all_the_text(
    rate, make_task, text_for, tokenizer, plain_tokens
):
    task = make_task("t5-tiny", spans={"rate": rate})
    text, restored = text_for(task), []
    batch = task.read(text, range(text.windows))
    for row in range(text.windows):
        for segment in range(1, batch["segments"][row].max() + 1):
            inputs = batch["tokens"][row, batch["segments"][row] == segment].tolist()
            places = batch["target_segments"][row] == segment
            targets = batch["targets"][row, places].tolist()
            assert batch["previous"][row, places].tolist() == [tokenizer.pad_id, *targets[:-1]]
            restored += spliced(inputs, targets, tokenizer.sentinel_ids)
    assert restored == plain_tokens
    assert batch["hidden"].sum() / len(plain_tokens) == pytest.approx(rate, abs=0.05)


def test_more_spans_than_sentinels_are_refused():
    with pytest.raises(UserError, match="114 spans"):
        find_recipe("t5-base", {"seq_len": 2048})


def test_buckets():
    encoder = {0: 0, -1: 1, 1: 17, -11: 8, -12: 9, 20: 26, -90: 14, -91: 15, 200: 31}
    decoder = {5: 0, -15: 15, -20: 17, -112: 30, -113: 31}
    assert {offset: bucket(offset, causal=False) for offset in encoder} == encoder
    assert {offset: bucket(offset, causal=True) for offset in decoder} == decoder


@pytest.mark.quick
def test_the_decoder_sees_its_past_and_its_own_input_alone(make_task, randomised):
    task = make_task("t5-1.1-tiny", model={"head_size": 4, "inner_width": 8})
    model = task.model.bind({"params": randomised(jax.eval_shape(task.init, jax.random.key(0)))})
    inputs, previous = np.full((4, 8), 200) + np.arange(8), np.full((4, 6), 300) + np.arange(6)
    inputs[1, 4], inputs[2, 7], previous[3, 1] = 400, 400, 400
    segments, theirs = (
        np.tile([1, 1, 1, 2, 2, 2, 2, 0], (4, 1)),
        np.tile([1, 1, 1, 2, 2, 2], (4, 1)),
    )

    @jax.jit
    def run(inputs, previous):
        return model.decode(previous, Mask.causal(theirs), model(inputs, segments), segments)[0]

    original, *edited = run(inputs, previous)
    changed = [np.flatnonzero((row != original).any(-1)).tolist() for row in edited]
    assert changed == [[3, 4, 5], [], [1, 2]]
