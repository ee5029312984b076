"""The blocks of code in the manual, and which of them can run in a test."""

import ast
import inspect
import re
import shlex
import textwrap
from pathlib import Path
from typing import NamedTuple

import pretrain

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]

# A block that matches one of these is not run. Its flags are checked all the same.
NOT_RUN = {
    "installs": r"\b(pip3?|venv|uv|micromamba|apt-get|install\.sh)\b",
    "needs a cloud or a cluster": r"gs://|\b(launch\.tpu|gcloud|sbatch|srun|docker|kubectl)\b",
    "starts other processes, at full size": r"\blaunch\.local\b|\bpython3? examples/",
    "is a benchmark": r"\bbenchmarks/",
    "runs these tests": r"\bpytest\b|\.ci/run",
    "needs a browser": r"^(xdg-)?open ",
    "is a synopsis": r" \[?(RECIPE|TASK|MODEL|RUN|SOURCE|FILE|FOLDER)\b",
}

_FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
# The launchers take the words of a command after `--`, or after the script's name.
_COMMAND = re.compile(r"(?:(?:^|(?<=[\s/']))pretrain| --|\.sbatch) +(?=[a-z-])(.*)")


class Block(NamedTuple):
    place: str
    language: str
    """`sh` or `python`."""
    code: str

    @property
    def can_run(self):
        code = re.sub("#.*", "", self.code)
        return not any(re.search(rule, code, re.MULTILINE) for rule in NOT_RUN.values())

    def commands(self):
        """The words after each `pretrain` of a shell block."""
        lines = self.code.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        for line in (re.sub(r"(^|\s)#.*", "", line) for line in lines):
            for part in re.split(r" (?:\||&&|;) ", re.sub(r"--wrap '(.*)'", r"\1", line)):
                if found := _COMMAND.search(re.split(r" 2?[<>]", part)[0]):
                    yield shlex.split(found[1])

    def calls(self):
        """The name and the arguments of each `pretrain.NAME(...)` of a Python block."""
        for node in ast.walk(ast.parse(self.code if self.language == "python" else "")):
            if isinstance(node, ast.Call) and re.fullmatch(
                r"pretrain\.\w+", ast.unparse(node.func)
            ):
                signature = inspect.signature(getattr(pretrain, node.func.attr))
                keywords = {each.arg: each.value for each in node.keywords}
                yield node.func.attr, signature.bind(*node.args, **keywords).arguments

    def outputs(self):
        """The paths that it writes."""
        named = (arguments.get("out") for _, arguments in self.calls())
        written = re.findall(r"(?:--out|-output| >>?) +(\S+)", self.code)
        return {*written, *(node.value for node in named if isinstance(node, ast.Constant))}


def blocks_of(page):
    text, found = page.read_text(), []
    for fence in _FENCE.finditer(text):
        language, code = fence[1], textwrap.dedent(fence[2])
        if language == "console":
            code = "\n".join(re.findall(r"^\$ (.*)", code, re.MULTILINE))
        if language in ("bash", "console") or (not language and code.startswith("pretrain ")):
            language = "sh"
        if language in ("sh", "python"):
            line = text.count("\n", 0, fence.start()) + 1
            found.append(Block(f"{page.relative_to(ROOT)}:{line}", language, code))
    return found


def spans_of(page):
    """The code in a page's prose and tables."""
    return [" ".join(span.split()) for span in re.findall("`([^`]+)`", prose_of(page))]


def prose_of(page):
    return _FENCE.sub("", page.read_text())
