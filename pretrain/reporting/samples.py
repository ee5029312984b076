"""Each run's samples: those that it has recorded, and those that its checkpoint has to make.

To write text, training would have to compile a second program and gather its weights on one device.
So that is left to the report, which has `pretrain.sampler` do it once for each checkpoint.
"""

import json
import logging
import os
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from pretrain.files import Location, cache_folder, make_folder, replacing_file
from pretrain.reporting.runs import StoredRun
from pretrain.training.samples import PASSAGES, Samples
from pretrain.training.saves import CHECKPOINTS_FOLDER, MANIFEST, saved_steps

_VERSION = 1  # Of what the sampler makes, and so of the cache.

log = logging.getLogger(__name__)


class Order(NamedTuple):
    """What the sampler is to do for a run."""

    checkpoint: Location
    texts: list[Any]
    """Held-out passages, or a finetuned run's unanswered examples."""
    cached: Path

    @classmethod
    def of(cls, run: Location) -> "Order":
        step, recorded = _recorded(run)
        texts = recorded.get("unanswered") or Samples(run).read(PASSAGES) or []
        checkpoints = run / CHECKPOINTS_FOLDER
        saved = saved_steps(checkpoints)
        checkpoint = checkpoints / str(step if step in saved else max(saved, default=0))
        # The manifest has the checksums of the weights.
        key = (checkpoint / MANIFEST).read_bytes() + json.dumps([_VERSION, texts]).encode()
        return cls(checkpoint, texts, cache_folder("samples") / xxhash.xxh3_128_hexdigest(key))

    def keep(self, samples: dict[str, Any]) -> None:
        with suppress(OSError):
            make_folder(self.cached.parent)
            with replacing_file(self.cached) as file:
                file.write(json.dumps(samples).encode())


def samples_of(runs: Sequence[StoredRun]) -> list[dict[str, Any]]:
    """Each has its `step` and `passages` or `examples`, or else a `note` that says why not."""
    found = list(map(_at_hand, runs))
    made = iter(_make([run for run, samples in zip(runs, found, strict=True) if not samples]))
    return [samples or next(made) for samples in found]


def _recorded(run: Location) -> tuple[int, dict[str, Any]]:
    """A finetuned run records only a step that is its best so far."""
    step = max(Samples(run).steps(), default=0)
    return step, (step and Samples(run).read(step)) or {}


def _at_hand(run: StoredRun) -> dict[str, Any] | None:
    if run.is_finetuned:
        step, recorded = _recorded(run.folder)
        if not recorded:
            note = "This run has not kept any predictions. Earlier versions of pretrain kept none."
            return {"note": note if run.saved_step else "There is no evaluation yet."}
        if "unanswered" not in recorded:
            return {**recorded, "step": step}
    if not run.saved_step:
        return {"note": "There is no checkpoint to take samples from."}
    with suppress(OSError, ValueError):
        return json.loads(Order.of(run.folder).cached.read_bytes())
    return None


def _make(runs: list[StoredRun]) -> list[dict[str, Any]]:
    """In another process and on the CPU, since a live run may be holding the accelerator."""
    if not runs:
        return []
    log.info("Taking samples from %s", ", ".join(run.name for run in runs))
    sampler = subprocess.run(
        [sys.executable, "-P", "-m", "pretrain.sampler", *(str(run.folder) for run in runs)],
        env=os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": os.pathsep.join(sys.path)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    made = [json.loads(line) for line in sampler.stdout.splitlines() if line.startswith('{"')]
    cause = sampler.stderr.strip().rpartition("\n")[2] if sampler.returncode > 0 else "killed"
    made += [{"note": f"Taking samples failed ({cause})."}] * (len(runs) - len(made))
    for run, samples in zip(runs, made, strict=True):
        if "note" in samples:
            log.warning("%s has no samples. %s", run.name, samples["note"])
    return made
