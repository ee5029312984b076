"""Picks the command, and turns its errors into a message and an exit status."""

import difflib
import sys
from typing import NoReturn

from pretrain import bucket
from pretrain.cli import adapting, training, using
from pretrain.cli.help import help_for, table
from pretrain.cli.output import ReaderGone, show
from pretrain.cli.parser import parse
from pretrain.errors import UserError, exit_status, may_pass
from pretrain.messages import say
from pretrain.version import VERSION

COMMANDS = {
    command.name: command for group in (training, using, adapting) for command in group.COMMANDS
}
_SUMMARIES = {name: command.summary for name, command in COMMANDS.items()} | {
    "fasttext": "Classify text or train word vectors, with fastText's commands."
}
_HELP = {"-h", "--help", "--help-all"}


def main() -> NoReturn:
    sys.exit(run(sys.argv[1:]))


def run(words: list[str]) -> int:
    """Carries out a command line, and returns its exit status."""
    try:
        _carry_out(words)
        show("", end="")  # What was printed in any other way may still be in the buffer.
    except ReaderGone:
        pass
    except (UserError, OSError) as error:
        say(f"Error: {error}")
        return exit_status(error)
    except Exception as error:
        if not (bucket.is_failure(error) or may_pass(error)):
            raise
        say(f"Error: {bucket.cause_of(error)}")
        return exit_status(error)
    except KeyboardInterrupt as stop:
        say(str(stop) or "Stopped.")
        return exit_status(stop)
    return 0


def _carry_out(words: list[str]) -> None:
    if not words or words[0] == "help":
        words = [*words[1:], "--help"]
    name, *rest = words
    if name in _HELP:
        show(_overview())
    elif name == "--version":
        show(f"pretrain {VERSION}")
    elif name == "fasttext":
        from pretrain.fasttext import command

        command.run(rest)
    elif name not in COMMANDS:
        close = difflib.get_close_matches(name, _SUMMARIES, 1)
        advice = f"Did you mean {close[0]}?" if close else "pretrain --help lists them."
        raise UserError(f"There is no command {name}. {advice}")
    elif _HELP.isdisjoint(rest):
        COMMANDS[name].run(**parse(COMMANDS[name], rest))
    else:
        first = next((word for word in rest if word not in _HELP), "-")
        parts = help_for(COMMANDS[name], None if first[:1] == "-" else first, "--help-all" in rest)
        for number, part in enumerate(parts):
            show(f"\n{part}" if number else part)


def _overview() -> str:
    examples = (COMMANDS[name].example for name in ("demo", "train", "generate"))
    more = "pretrain COMMAND --help shows more examples, and the flags."
    return "\n\n".join(["\n".join(examples), table("Commands", _SUMMARIES, indent=12), more])
