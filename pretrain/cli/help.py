"""A command's help: examples, its own flags, and then its common settings or all of them."""

import re
import shlex
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from pretrain.cli.command import Command
from pretrain.cli.flags import Flag
from pretrain.cli.setting_flags import Offer, offers

WIDTH = 80
_INDENT = 24
# Settings without a dot are grouped by the class that first declares them.
_TITLES = {
    "Reading": "Reading files",
    "Columns": "Reading files",
    "TextColumn": "Reading files",
    "LoopSettings": "Logs, scores and checkpoints",
    "Transfer": "Earlier models and data",
    "ClusterSettings": "Several hosts",
}


def help_for(command: Command, word: str | None, everything: bool) -> Iterator[str]:
    """In paragraphs, so that the first are on the screen before the settings import JAX.

    `word` is the first argument, such as a recipe or a task.
    """
    examples, summary = command.introduction(word)
    yield "\n".join(_wrapped(f"pretrain {command.name} {example}") for example in examples)
    yield textwrap.fill(summary, WIDTH)
    listed = [flag for flag in command.flags if everything or not flag.rare]
    for title, required in (("Required", True), ("Optional", False)):
        if flags := [flag for flag in listed if flag.required == required]:
            yield table(title, {str(flag): flag.text for flag in flags})
    for title, rows in command.lists(word).items():
        yield table(title, rows)

    for title, rows in _settings(command, word, everything).items():
        yield table(title, rows)
    if everything:
        yield "Each switch has an opposite, which starts with --no-."
    elif command.common is not None:
        yield textwrap.fill(f"--help-all lists every setting. {command.hint}", WIDTH)


def table(title: str, rows: Mapping[str, str], indent: int = _INDENT) -> str:
    lines = [f"{title}:"]
    for name, text in rows.items():
        start = f"  {name}  "
        if len(start) > indent:
            lines.append(start.rstrip())
            start = ""
        lines += textwrap.wrap(
            text,
            WIDTH,
            initial_indent=start.ljust(indent),
            subsequent_indent=" " * indent,
            break_on_hyphens=False,
        )
    return "\n".join(lines)


def _wrapped(example: str) -> str:
    """Broken only before a flag, and so that a shell still takes it."""
    first, *parts = re.split(" (?=--)", example.strip())
    lines = [first]
    for part in parts:
        if len(f"{lines[-1]} {part} \\") > WIDTH:
            lines.append("   ")
        lines[-1] += f" {part}"
    return " \\\n".join(lines)


def _settings(command: Command, word: str | None, everything: bool) -> dict[str, dict[str, str]]:
    """For each title, the flags and their texts."""
    offered = list(offers(command))
    families = [offer for offer in offered if hasattr(offer.kind, "family")]
    shared = {n for o in families[:1] for n in o.defaults if all(n in f.defaults for f in families)}
    chosen = offered
    if subject := command.subject(word) if word else None:
        chosen = [Offer.of(subject), *(offer for offer in offered if offer not in families)]
    names = list(dict.fromkeys(name for offer in chosen for name in offer.defaults))
    titles = dict.fromkeys(names, "Settings")
    if everything:
        titles = {name: _title(name, chosen) for name in names}
    elif command.common is not None:
        own = [n for n in chosen[0].defaults if n not in shared and "." not in n] if subject else []
        titles = dict.fromkeys(command.common, "Common settings")
        titles |= dict.fromkeys(own, f"Settings of {word}")

    groups: dict[str, dict[str, str]] = {"Settings": {}}
    for name, title in titles.items():
        # A class that inherits a group of settings has none of their texts, so another gives them.
        having = (offer.flags for offer in chosen + offered if name in offer.defaults)
        if flag := next((flags[name] for flags in having if name in flags), None):
            owners = [offer for offer in chosen if name in offer.defaults]
            only = _only_for(owners) if not subject and name not in shared else ""
            default = _default(flag, [offer.defaults[name] for offer in owners])
            groups.setdefault(title, {})[str(flag)] = flag.text + only + default
    dotted_last = sorted(groups.items(), key=lambda group: group[0].startswith("--"))
    return {title: rows for title, rows in dotted_last if rows}


def _title(name: str, offered: list[Offer]) -> str:
    if "." in name:
        return f"--{name.partition('.')[0]}.*"
    classes = reversed(next(offer for offer in offered if name in offer.defaults).kind.__mro__)
    first = next(each for each in classes if name in getattr(each, "__dataclass_fields__", ()))
    return _TITLES.get(first.__name__, "Settings")


def _only_for(owners: list[Offer]) -> str:
    families = dict.fromkeys(getattr(offer.kind, "family", "") for offer in owners)
    return "" if "" in families else f" Only for {', '.join(families)}."


def _default(flag: Flag, values: list[Any]) -> str:
    """Where recipes or tasks differ in it, none is shown until one of them is named."""
    value = values[0]
    if len(set(values)) > 1 or value is False or value in (None, "", (), ("",)):
        return ""
    if value is True:
        return f" On, unless {flag.spellings[1]} is given."
    if isinstance(value, float):
        return f" Default: {value:g}."
    words = map(str, value if isinstance(value, tuple) else [value])
    return f" Default: {shlex.join(words).encode('unicode_escape').decode()}."
