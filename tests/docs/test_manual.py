"""The manual's code runs as it is written, and its flags and links exist."""

import ast
import importlib.util
import io
import re
from contextlib import redirect_stdout

import made_up
import pytest
from manual import PAGES, ROOT, blocks_of, prose_of, spans_of

from pretrain import cli, settings
from pretrain.cli.entry import COMMANDS
from pretrain.cli.parser import find_flags, parse
from pretrain.cli.setting_flags import offers
from pretrain.recipes import find_recipe
from pretrain.tasks import find_tuning

README = PAGES[0]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[] if page == README else [pytest.mark.slow])
        for page in PAGES
        if any(block.can_run for block in blocks_of(page))
    ],
)
def test_the_blocks_run_in_order(page, shell, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    written, names = set(), {"pretrain": importlib.import_module("pretrain")}
    for block in (block for block in blocks_of(page) if block.can_run):
        written |= block.outputs()
        # The README's reader has nothing but files.
        made_up.make_inputs(block, written, models=page != README)
        code = re.sub(r"(autotuneDuration=|-autotune-duration )\d+", r"\g<1>3", block.code)
        if block.language == "sh":
            assert shell(code) == 0, block.place
        elif "transformers import" not in code or importlib.util.find_spec("torch"):
            exec(compile(code, block.place, "exec"), names)


def check_names(name, words):
    """Of a synopsis, or of a part of a command."""
    if name == "fasttext":
        with redirect_stdout(io.StringIO()) as text:
            assert cli.run([name, *(word for word in words[:1] if word.islower()), "-h"]) == 0
        assert {word for word in words if re.match("-[a-z]{2}", word)} <= {*text.getvalue().split()}
    elif name not in ("COMMAND", "--help", "--version"):
        flags = re.findall(r"--[\w.-]*\w", " ".join(words))
        find_flags(COMMANDS[name], [flag for flag in flags if not flag.startswith("--help")])


def check_values(name, words):
    arguments = parse(COMMANDS[name], words)
    if choose := {"train": find_recipe, "plan": find_recipe, "finetune": find_tuning}.get(name):
        subject = arguments.get("recipe") or arguments["task"]
        if not subject.endswith(".json"):
            own = settings.values(choose(subject, {}))
            choose(subject, {key: value for key, value in arguments.items() if key in own})


@each_page
def test_every_command_parses(page):
    for block in blocks_of(page):
        for name, *words in block.commands():
            check_names(name, words)
            whole = not re.search(r" (--help|\[|[A-Z]{3,}(\.\.\.)?( |$))", " ".join(["", *words]))
            if name in COMMANDS and whole:
                check_values(name, words)
        for name, arguments in block.calls():
            for key, value in arguments.get("changes", {}).items():
                inner = [f".{k.value}" for k in value.keys] if isinstance(value, ast.Dict) else [""]
                check_names(name, [settings.flag(key + each) for each in inner])


@pytest.fixture(scope="module")
def all_flags():
    """Those of every command, and of the scripts in the checkout."""
    flags = [flag for command in COMMANDS.values() for flag in command.flags]
    flags += [f for c in COMMANDS.values() for offer in offers(c) for f in offer.flags.values()]
    folders = ("launch", "benchmarks", "examples")
    scripts = "".join(p.read_text() for name in folders for p in (ROOT / name).rglob("*.py"))
    own = {"--help", "--help-all", *re.findall('"(--[a-z-]+)"', scripts)}
    return own | {spelling for flag in flags for spelling in flag.spellings}


@each_page
def test_every_flag_in_the_prose_exists(page, all_flags):
    for span in spans_of(page):
        if span.startswith("pretrain "):
            check_names(span.split()[1], span.split()[2:])
        elif span.startswith("--"):
            for flag in re.findall(r"(?<!\S)--[\w.-]*\w", span):
                # A group, such as --mesh.*, counts by its members.
                assert flag in all_flags or any(f.startswith(f"{flag}.") for f in all_flags), span


@each_page
def test_every_link_leads_somewhere(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", prose_of(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            titles = re.findall("^#+ (.*)", prose_of(target), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            repeats = [f"{slug}-{slugs[:n].count(slug)}" for n, slug in enumerate(slugs)]
            assert anchor in slugs + repeats, link


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\| \[.*?\]\((.*?)\)", README.read_text(), re.MULTILINE)
    assert {str(page.relative_to(ROOT)) for page in PAGES[1:]} <= set(listed)


@pytest.mark.parametrize("package", ["models", "data", "pretrain"])
def test_the_layout_names_every_module(package):
    page = (ROOT / "docs/architecture.md").read_text()
    part = re.search(rf"^{package}/.*\n((?: .*\n)+)", page, re.MULTILINE)[1]
    paths = (path for path in (ROOT / package).glob("[a-z]*") if not path.is_symlink())
    modules = {path.stem for path in paths if path.suffix == ".py" or any(path.glob("*.py"))}
    assert modules - set(re.findall(r"\w+", part)) == set()
