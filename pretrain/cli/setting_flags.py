"""Turns the fields of settings into flags. The API converts and checks their values.

`pretrain.settings` brings in pydantic, so it too is imported only for a command that needs it.
"""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

from pretrain.cli.command import Command
from pretrain.cli.flags import Flag


class Offer(NamedTuple):
    """Settings of one kind that a command takes."""

    kind: type
    defaults: dict[str, Any]
    """By dotted name. None is no default that could be shown."""

    @classmethod
    def of(cls, given: Any) -> "Offer":
        from pretrain.settings import values

        return cls(type(given), values(given))

    @property
    def flags(self) -> dict[str, Flag]:
        return {name: flag for name, flag in _flags(self.kind).items() if name in self.defaults}


def offers(command: Command) -> Iterator[Offer]:
    yield from map(Offer.of, command.settings())
    if command.remembered:
        from pretrain.tasks import TASKS
        from pretrain.use import may_change

        for kind in (task.Settings for task in TASKS.values()):
            names = (n for n in Offer.of(kind()).defaults if n.split(".")[0] in may_change(kind))
            yield Offer(kind, dict.fromkeys(names))


@cache
def _flags(kind: type) -> dict[str, Flag]:
    from pretrain import settings

    return {
        name: Flag(settings.flag(name), _value(schema), schema["description"])
        for name, schema in settings.describe(kind).items()
        if "description" in schema
    }


def _value(schema: dict[str, Any]) -> str:
    if "enum" in schema:
        return "|".join(schema["enum"])
    if schema["type"] == "array":
        return _value(schema["items"]) + "..."
    return {"boolean": "", "string": "TEXT"}.get(schema["type"], "N")
