"""The commands that fit data to a target domain."""

from collections.abc import Iterator
from typing import Any

import pretrain
from pretrain.cli.command import Command
from pretrain.cli.flags import JSON, LABELLED, TEXTS, Flag, sources
from pretrain.cli.output import show_scores
from pretrain.cli.training import TASKS

_TOWARDS_TARGET = (
    TEXTS._replace(name="--target"),
    Flag("--out", "FILE.jsonl", "A new file.", required=True),
    JSON,
)


class Weigh(Command):
    name, summary = "weigh", "Weigh labelled examples by their likeness to a target domain."
    examples = ("classify --data hotels.csv --target takeaways.txt --out weighted.jsonl",)
    flags = (
        Flag("task", "TASK", f"One of {', '.join(TASKS)}.", required=True),
        sources("--data", LABELLED, required=True),
        *_TOWARDS_TARGET,
    )

    def settings(self) -> Iterator[Any]:
        from pretrain.api.weigh import Weighing

        yield Weighing()

    def run(self, json: bool = False, **arguments: Any) -> None:
        show_scores(pretrain.weigh(**arguments), json)


class Select(Command):
    name, summary = "select", "Pick the part of a corpus that is most like a target domain."
    examples = ("--data texts/ --target papers.txt --share 0.1 --out picked.jsonl",)
    flags = (sources("--data", "Raw text, as for train.", required=True), *_TOWARDS_TARGET)

    def settings(self) -> Iterator[Any]:
        from pretrain.api.select import Selection

        yield Selection()

    def run(self, json: bool = False, **arguments: Any) -> None:
        show_scores(pretrain.select(**arguments), json)


COMMANDS = (Weigh(), Select())
