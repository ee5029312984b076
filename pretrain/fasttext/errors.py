"""Our errors, as the kinds that code written for fastText catches."""

from collections.abc import Iterator
from contextlib import contextmanager

from pretrain.errors import Diverged, UserError


class Refused(UserError, ValueError):
    """A file or a value that cannot be used."""


class TooLarge(Refused):
    """The matrices would not fit in memory."""


class WrongArgument(UserError, TypeError):
    """An argument that does not exist, is given twice or has the wrong type."""


class EncounteredNaN(Diverged, RuntimeError):
    """The learning rate was too high."""


@contextmanager
def refusing() -> Iterator[None]:
    """Gives the errors of the code that we share with the rest of the package our kind."""
    try:
        yield
    except UserError as error:
        if isinstance(error, Refused):
            raise
        raise Refused(str(error)) from error
