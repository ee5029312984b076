"""`pretrain report`."""

import logging
import os
from collections.abc import Iterable

from pretrain.errors import UserError
from pretrain.files import Location, PathLike, full_path, make_folder, open_binary, replacing_file
from pretrain.reporting.render import OPENING, render
from pretrain.reporting.runs import open_runs

log = logging.getLogger(__name__)


def report(runs: PathLike | Iterable[PathLike], out: PathLike) -> Location:
    """Writes one web page about runs, finished or live, and returns its path.

    The page needs no network. It takes the place of an earlier report, and of no other file.
    """
    page = full_path(out)
    if page.exists() and not _is_report(page):
        raise UserError(f"{out} already exists and is not a report. Choose another --out.")
    content = render(open_runs([runs] if isinstance(runs, str | os.PathLike) else list(runs)))
    make_folder(page.parent)
    with replacing_file(page) as file:
        file.write(content.encode(errors="replace"))  # A file's name need not be Unicode.
    log.info("The report is in %s", out)
    return page


def _is_report(path: Location) -> bool:
    if not path.is_file():
        return False
    with open_binary(path) as file:
        return file.read(len(OPENING)) == OPENING.encode()
