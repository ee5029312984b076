"""`pretrain demo`."""

import ast
import json
import logging
import sysconfig
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pretrain.api.generate import generate
from pretrain.api.train import train
from pretrain.files import PathLike, cache_folder, write_atomically

log = logging.getLogger(__name__)

PROMPT = "Return a"
# With the default `steps`, sized for under two minutes on 2 cores in float32, compilation included.
_SETTINGS: dict[str, Any] = {"batch_size": 8, "held_out": 0.03, "log_every": 50}
_NOT_LIBRARY = {"site-packages", "dist-packages", "test", "tests", "idle_test"}
_DOCUMENTED = (ast.Module, ast.ClassDef, ast.FunctionDef, ast.AsyncFunctionDef)


def demo(out: PathLike = "runs/demo", steps: int = 500) -> dict[str, Any]:
    """Trains a tokenizer and `gpt-modern-tiny` on Python's own documentation.

    Returns the last metrics, with a `prompt` and the `sample` that continues it.
    """
    log.info("Collecting the documentation that comes with Python")
    text = "".join(json.dumps({"text": page}) + "\n" for page in python_documentation()).encode()
    file = cache_folder("demo") / "python-documentation.jsonl"
    if not file.exists() or file.read_bytes() != text:
        file.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(file, text)
    metrics = train("gpt-modern-tiny", file, out, steps=steps, **_SETTINGS)
    # Docstrings are short, so the longest of a few samples shows more than one would.
    samples = generate(out, [PROMPT] * 8, max_new_tokens=80, temperature=0.7, top_k=40)
    return {**metrics, "prompt": PROMPT, "sample": max(samples, key=len)}


def python_documentation() -> Iterator[str]:
    """The language reference and the standard library's docstrings. No module is run."""
    from pydoc_data.topics import topics

    # The topics overlap, so whole ones would put the same text on both sides of the split.
    sections = (section for topic in topics.values() for section in topic.split("\n\n\n"))
    yield from dict.fromkeys(filter(None, map(str.strip, [*sections, *_docstrings()])))


def _docstrings() -> Iterator[str]:
    library = Path(sysconfig.get_path("stdlib"))
    for top in sorted(path for path in library.iterdir() if path.name not in _NOT_LIBRARY):
        for file in [top] if top.suffix == ".py" else sorted(top.rglob("*.py")):
            if _NOT_LIBRARY.isdisjoint(file.relative_to(library).parts):
                for node in ast.walk(ast.parse(file.read_bytes())):
                    if isinstance(node, _DOCUMENTED) and (text := ast.get_docstring(node)):
                        yield text.encode(errors="replace").decode()
