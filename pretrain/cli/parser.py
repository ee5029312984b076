"""Turns a command line into the API's arguments."""

import argparse
from collections.abc import Iterable
from typing import Any, NoReturn

from pretrain.cli.command import Command
from pretrain.cli.flags import Flag
from pretrain.cli.setting_flags import offers
from pretrain.errors import UserError


def parse(command: Command, words: list[str]) -> dict[str, Any]:
    """Only what was given, so that defaults and their checks are the API's alone."""
    names = [word.partition("=")[0] for word in words if word.startswith("--")]
    # Ahead of argparse, to which a misspelt --data would be only a missing one.
    flags = find_flags(command, [name for name in names if " " not in name])
    parser = _Parser(command)
    for flag in flags:
        parser.add_argument(flag.name, **_options(flag))
    return vars(parser.parse_args(words))


def find_flags(command: Command, names: Iterable[str]) -> list[Flag]:
    """The command's own flags, and as many kinds of settings as it takes to cover `names`."""
    known = {spelling: flag for flag in command.flags for spelling in flag.spellings}
    remaining = offers(command)
    for name in names:
        while name not in known:
            if (offer := next(remaining, None)) is None:
                raise UserError(_unknown(command, name, known))
            known |= {s: f for f in offer.flags.values() for s in f.spellings if s not in known}
    return list(dict.fromkeys(known.values()))


def _unknown(command: Command, name: str, known: dict[str, Flag]) -> str:
    from pretrain.settings import unknown_flag

    if name in command.advice:
        return f"There is no {name}. {command.advice[name]}"
    if name[2:] in known:
        return f"{name[2:].upper()} is given without {name}. An example is: {command.example}"
    return unknown_flag(name, [each for each in known if each.startswith("-")])


class _Parser(argparse.ArgumentParser):
    def __init__(self, command: Command) -> None:
        super().__init__(argument_default=argparse.SUPPRESS, allow_abbrev=False, add_help=False)
        self.example = command.example

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message[0].upper()}{message[1:]}. An example is: {self.example}")


def _options(flag: Flag) -> dict[str, Any]:
    if not flag.value:
        return {"action": argparse.BooleanOptionalAction}
    options: dict[str, Any] = {"action": flag.action, "metavar": flag.value.removesuffix("...")}
    if flag.value.endswith("..."):
        options["nargs"] = "+"
    elif flag.is_positional and not flag.required:
        options["nargs"] = "?"
    return options if flag.is_positional else options | {"required": flag.required}
