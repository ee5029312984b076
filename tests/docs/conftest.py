import importlib
import io
import os
import subprocess
from contextlib import redirect_stdout
from functools import wraps
from pathlib import Path

import pytest

from pretrain import cli, settings
from pretrain.recipes import RECIPES

# bash reads the block, and hands each `pretrain` to this process, where JAX is loaded already.
PRELUDE = """
set -euo pipefail
pretrain() {
    local call status
    call=$(mktemp -d -p "$CALLS")
    printf '%s\\0' "$@" >"$call/words"
    cat >"$call/in"
    echo "$call" >&"$ASK"
    read -r status <&"$ANSWER"
    cat "$call/out"
    return "$status"
}
"""
VOCAB_SIZE = 400


@pytest.fixture
def shell(tmp_path_factory, monkeypatch):
    """Runs a script, and returns its exit status."""

    def carry_out(call):
        words = (call / "words").read_text().split("\0")[:-1]
        with monkeypatch.context() as patch, (call / "in").open() as given:
            patch.setattr("sys.stdin", given)
            with (call / "out").open("w") as printed, redirect_stdout(printed):
                return cli.run(words)

    def run(script):
        (calls, ask), (answer, answers) = os.pipe(), os.pipe()
        names = {"CALLS": tmp_path_factory.mktemp("calls"), "ASK": ask, "ANSWER": answer}
        bash = subprocess.Popen(
            ["bash", "-c", PRELUDE + script],
            stdin=subprocess.DEVNULL,
            env=os.environ | {name: str(value) for name, value in names.items()},
            pass_fds=(ask, answer),
        )
        os.close(ask)
        os.close(answer)
        with bash, io.FileIO(calls) as asked, io.FileIO(answers, "w") as answered:
            for line in asked:
                answered.write(b"%d\n" % carry_out(Path(line.decode().strip())))
        return bash.returncode

    return run


@pytest.fixture
def tiny(monkeypatch):
    """Shrinks the size of what is trained, and changes nothing else."""

    def shrink(name, change):
        module = importlib.import_module(f"pretrain.api.{name}")
        function = getattr(module, name)

        @wraps(function)
        def shrunk(*words, **changes):
            return function(*words, **change(changes))

        monkeypatch.setattr(module, name, shrunk)

    def short(changes):
        limits = {"vocab_size": VOCAB_SIZE, "take_layers": [1]}
        limited = {name: limits.get(name, value) for name, value in changes.items()}
        return limited | {"steps": 2, "epochs": None, "eval_batches": 1}

    def find_recipe(recipe, changes):
        if recipe in RECIPES:
            sizes = {"vocab_size": VOCAB_SIZE, "model.layers": 1}
            recipe = settings.changed(RECIPES[recipe.rpartition("-")[0] + "-tiny"], sizes)
        return found(recipe, changes)

    found = importlib.import_module("pretrain.api.train").find_recipe
    monkeypatch.setattr("pretrain.api.train.find_recipe", find_recipe)
    shrink("train", short)
    shrink("finetune", short)
    shrink("prepare", lambda changes: changes | {"vocab_size": VOCAB_SIZE})
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
