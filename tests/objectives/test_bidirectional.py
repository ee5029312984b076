"""ELMo's rows, and a whole run."""

import shutil

import numpy as np
import pytest

import pretrain
from pretrain.data.whole_words import TEXT_END, TEXT_START, WORD_END
from pretrain.recipes import find_recipe
from pretrain.training.task import Text

SMALL = {"model.cells": 16, "model.filters": 64, "model.classes": 450}


def words_of(letters):
    marks = {TEXT_START: "<S>", TEXT_END: "</S>"}
    return [
        marks.get(word[1]) or bytes(n - 1 for n in word[1 : word.index(WORD_END)]).decode()
        for word in letters.T.tolist()
    ]


def read(tokenizer, window, length, number=0):
    task = find_recipe("elmo-tiny", {"seq_len": length}).task(tokenizer)
    batch = task.read(Text(lambda _: np.array([window]), 1, None, 0), [number])
    real = batch["segments"][0] > 0
    return words_of(batch["letters"][0][:, real]), {n: a[0] for n, a in batch.items()}


def test_pieces_become_whole_words_and_each_predicts_its_neighbours_in_its_line(tokenizer):
    first, second = tokenizer.encode("ver and zebras.\nred apple"), tokenizer.encode("北京 fore")
    words, batch = read(tokenizer, [*first, tokenizer.end_id, *second], 16)
    lines = [["and", "zebras", ".", "</S>"], ["<S>", "red", "apple", "</S>"], ["<S>", "北", "京"]]
    assert words == [word for line in lines for word in line]
    assert batch["segments"].tolist() == [1] * 4 + [2] * 4 + [3] * 3 + [0] * 5
    classes, (ahead, back) = batch["tokens"].tolist(), batch["targets"].T.tolist()
    assert "zebras".startswith(tokenizer.decode(classes[1:2]).strip() or "?")
    assert ahead == [*classes[1:4], -1, *classes[5:8], -1, *classes[9:11], *[-1] * 6]
    assert back == [-1, *classes[:3], -1, *classes[4:7], -1, *classes[8:10], *[-1] * 5]


def test_words_that_do_not_fit_get_their_turn_and_padding_has_no_targets(tokenizer):
    window = [tokenizer.end_id, *tokenizer.encode("a b c d e f g h i j"), tokenizer.end_id]
    seen = {word for number in range(20) for word in read(tokenizer, window, 8, number)[0]}
    assert seen == {*"abcdefghij", "<S>", "</S>"}
    assert (read(tokenizer, [-1] * 13, 8)[1]["targets"] == -1).all()


@pytest.mark.slow
def test_a_run_learns_resumes_exactly_on_any_mesh_and_is_used(train, stories, tmp_path, metrics_of):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    options = {"steps": 60, "save_every": 30, "compute.precision": "float32", **SMALL}
    last = train(whole, "elmo-tiny", **options)
    assert max(last["valid_forward_loss"], last["valid_backward_loss"]) < 2.5

    shutil.copytree(whole, broken, ignore=shutil.ignore_patterns("60"))
    train(broken, "elmo-tiny", **options, mesh={"fsdp": 4}, compute={"remat": "full"})
    losses = [[entry["loss"] for entry in metrics_of(run)] for run in (whole, broken)]
    np.testing.assert_allclose(*losses, rtol=1e-2)

    assert pretrain.evaluate(whole, stories)["perplexity"] < 12
    with pytest.raises(pretrain.UserError, match="transformers has no elmo class"):
        pretrain.export(whole, tmp_path / "hf")
    exported = pretrain.export(whole, tmp_path / "orbax", "orbax")
    assert pretrain.embed(exported, ["red apple"]).shape == (1, 32)
