"""The file that marks a folder as a run, and says what it trains. Reading it needs no JAX."""

import json
from typing import Any

from pretrain.errors import UserError
from pretrain.files import Location

FORMAT_VERSION = 1
RUN_FILE = "pretrain-run.json"


def is_run(folder: Location) -> bool:
    return (folder / RUN_FILE).is_file()


def read_run_file(folder: Location) -> dict[str, Any]:
    """The `recipe`, `digests` and `milestones`. Early runs have no `steps` and no `origin`."""
    try:
        record = json.loads((folder / RUN_FILE).read_bytes())
        is_later = record["format"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{folder / RUN_FILE} is damaged: {error}.") from error
    if is_later:
        raise UserError(f"{folder} is from a later version of pretrain. Upgrade to use it.")
    return record
