"""A run's `samples/`: the few held-out texts and predictions that its report shows."""

import json
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from pretrain.files import Location, make_folder, remove, write_atomically

PASSAGES = "passages"

log = logging.getLogger(__name__)


class Samples:
    """Each file is named `PASSAGES`, or after its step. No run depends on any of them."""

    def __init__(self, run: Location) -> None:
        self._folder = run / "samples"

    def write(self, name: int | str, make: Callable[[], Any]) -> None:
        with _dispensable():
            text = json.dumps(make(), ensure_ascii=False) + "\n"
            make_folder(self._folder)
            write_atomically(self._file(name), text.encode(errors="replace"))

    def read(self, name: int | str) -> Any:
        """None for a file that is absent or damaged."""
        try:
            return json.loads(self._file(name).read_bytes())
        except (OSError, ValueError):
            return None

    def steps(self) -> list[int]:
        names = (path.stem for path in self._folder.glob("*") if path.suffix == ".json")
        return sorted(int(name) for name in names if name.isdecimal())

    def forget_after(self, step: int) -> None:
        """Later steps are about to happen again."""
        with _dispensable():
            for later in self.steps():
                if later > step:
                    remove(self._file(later))

    def _file(self, name: int | str) -> Location:
        return self._folder / f"{name}.json"


@contextmanager
def _dispensable() -> Iterator[None]:
    """No fault in samples is a reason to lose a checkpoint, or to end a job on several hosts."""
    try:
        yield
    except Exception as error:  # A bucket's errors have no narrower base.
        log.warning("The samples for the report were not updated: %s", error)
