"""Help, the list of recipes, and results on an awkward stdout."""

import io
import json
import os
import re
import shlex
import subprocess
import sys

import pytest

import pretrain
from pretrain import cli, tasks
from pretrain.cli.entry import COMMANDS
from pretrain.cli.parser import parse
from pretrain.cli.setting_flags import offers
from pretrain.cli.training import TASKS
from pretrain.recipes import FAMILIES, RECIPES

HELPS = [
    "",
    *COMMANDS,
    *(f"finetune {task}" for task in tasks.TASKS),
    *(f"train {family}-mini" for family in FAMILIES if f"{family}-mini" in RECIPES),
]


def rows_of(text):
    """Each flag of a help, with its text."""
    rows = re.findall(r"^  (--\S+)(.*(?:\n {4,}.*)*)", text.partition("\n\n")[2], re.MULTILINE)
    return {flag: " ".join(rest.split()) for flag, rest in rows}


@pytest.mark.parametrize("words", HELPS)
def test_help_fits_two_screens_and_starts_with_examples_that_parse(words, command):
    result = command(*words.split(), "--help")
    assert (result.returncode, result.stderr) == (0, "")
    lines = result.stdout.splitlines()
    assert len(lines) <= 60
    assert max(map(len, lines)) <= 80
    assert lines[0].startswith(f"pretrain {words.partition(' ')[0]}")
    for example in result.stdout.partition("\n\n")[0].replace("\\\n", "").splitlines():
        _, name, *rest = shlex.split(example)
        parse(COMMANDS[name], rest)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_is_in_help_all_and_help_says_so(name, command):
    flags = [flag for offer in offers(COMMANDS[name]) for flag in offer.flags.values()]
    names = {flag.name for flag in [*COMMANDS[name].flags, *flags] if not flag.is_positional}
    assert rows_of(command(name, "--help-all").stdout).keys() == names
    short = command(name, "--help").stdout
    assert ("--help-all" in short) == (rows_of(short).keys() != names)
    common = {f"--{each.replace('_', '-')}" for each in COMMANDS[name].common or ()}
    assert common <= rows_of(short).keys()


def test_a_recipes_help_has_its_own_settings_and_values(command, tmp_path):
    rows = rows_of(command("train", "xlnet-base", "--help-all").stdout)
    assert rows["--memory"].endswith("Default: 384.")
    assert rows["--model.width"].endswith("Default: 768.")
    assert "--pairs" not in rows
    assert "--model.epsilon" in rows_of(command("train", "electra-tiny", "--help-all").stdout)
    (tmp_path / "config.json").write_text('{"family": "gpt", "vocab_size": 450}')
    rows = rows_of(command("help", "train", tmp_path / "config.json").stdout)
    assert rows["--vocab-size"].endswith("Default: 450.")

    rows = rows_of(command("train", "--help-all").stdout)
    assert "Default" not in rows["--model.width"]
    assert "Only for xlnet." in rows["--memory"]


def test_a_tasks_help_has_its_own_example_and_flags(command):
    assert list(TASKS) == list(tasks.TASKS)
    text = command("finetune", "qa", "--help").stdout
    assert text.startswith("pretrain finetune qa ")
    assert "--stride" in rows_of(text)
    assert "--threshold" not in rows_of(command("finetune", "qa", "--help-all").stdout)
    assert "is one of classify" in command("finetune", "sort", "--help").stderr


def test_help_starts_before_the_heavy_libraries_are_imported():
    code = """if True:
        import sys; from pretrain import cli
        sys.modules.update(jax=None, numpy=None, pydantic=None)
        for words in ("--help", "demo -h", "recipes -h", "export -h", "report -h", "train -h"):
            cli.run(words.split())
    """
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "--tokenizer" in result.stdout
    assert "ModuleNotFoundError" in result.stderr


def test_recipes_are_listed_with_their_shapes_and_sizes(command):
    (recipe,) = pretrain.list_recipes("gpt-base")
    assert (recipe["layers"], recipe["width"], recipe["parameters"]) == (12, 768, 124_439_808)
    assert json.loads(command("recipes", "gpt-base", "--json").stdout) == recipe
    titles, row = map(str.split, command("recipes", "gpt-base").stdout.splitlines())
    assert dict(zip(titles, row, strict=True))["parameters"] == "124.4M"
    assert "They start with gpt, " in command("recipes", "llama").stderr


@pytest.mark.parametrize("encoding", ["ascii", "latin-1", "gbk", "utf-8"])
def test_results_survive_any_encoding(encoding, monkeypatch):
    text = "é 北京 😀 \ud800"
    monkeypatch.setattr("pretrain.api.generate.generate", lambda model, prompt: prompt)
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), encoding))
    assert cli.run(["generate", "model", "--prompt", text]) == 0
    assert cli.run(["generate", "model", "--prompt", text, "--prompt", text]) == 0
    plain, record, _ = written.getvalue().splitlines()
    assert plain == text.encode(encoding, "backslashreplace")
    assert json.loads(record) == {"text": text}


def test_a_reader_that_has_gone_is_no_error_and_a_full_disk_is(start):
    reader, writer = os.pipe()
    os.close(reader)
    process = start(["--help"], stdout=writer)
    os.close(writer)
    assert (process.communicate()[1], process.returncode) == ("", 0)
    process = start(["--help"], "import os; os.dup2(os.open('/dev/full', os.O_WRONLY), 1)")
    said = "Error: [Errno 28] No space left on device\n"
    assert (process.communicate()[1], process.returncode) == (said, 1)
