import json
import re
from html.parser import HTMLParser
from pathlib import Path

import pytest

import pretrain
from pretrain.files import make_folder, write_atomically
from pretrain.training.samples import Samples

STORED = Path(__file__).parents[1] / "stored" / "format-1" / "run"


@pytest.fixture(scope="session")
def old_run():
    """From a version that kept no samples. Never write to it."""
    return STORED


@pytest.fixture(scope="session")
def line():
    def make(step, **figures):
        usual = {"gradient_norm": 1.0, "learning_rate": 1e-3, "loss": 5 / step**0.1}
        speed = {"tokens": 128 * step, "tokens_per_second": 256.0}
        return json.dumps({"step": step, **usual, **speed, **figures}) + "\n"

    return make


@pytest.fixture(scope="session")
def made_up():
    """Writes the folder of a run that has no checkpoint, and so needs no model."""

    def make(folder, lines=None, samples=None, **changes):
        record = json.loads((STORED / "pretrain-run.json").read_text())
        record["recipe"] |= changes
        make_folder(folder)
        write_atomically(folder / "pretrain-run.json", json.dumps(record).encode())
        if lines is not None:
            write_atomically(folder / "metrics.jsonl", "".join(lines).encode())
        if samples:
            Samples(folder).write(1, lambda: samples)
        return folder

    return make


class Page(HTMLParser):
    """What a report says, and the data of its figures."""

    def __init__(self, source):
        super().__init__()
        self.text, self.figures, self._inside = "", [], None
        self.feed(source)
        self.text = re.sub(r"\s+", " ", self.text)

    def handle_starttag(self, tag, attributes):
        self._inside = dict(attributes).get("type", tag)

    def handle_endtag(self, tag):
        self._inside = None

    def handle_data(self, data):
        if self._inside == "application/json":
            self.figures.append(json.loads(data))
        elif self._inside not in ("script", "style"):
            self.text += f" {data}"

    def lines(self, title):
        return next(figure["lines"] for figure in self.figures if figure.get("title") == title)


@pytest.fixture
def page(tmp_path):
    def read(*runs):
        return Page(pretrain.report(runs, tmp_path / "report.html").read_text())

    return read
