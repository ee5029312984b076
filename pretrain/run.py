"""A run's folder: whose it is, and what may change when it is resumed."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from pretrain import hosts, lease, settings
from pretrain.data.tokenizer import Tokenizer
from pretrain.errors import UserError
from pretrain.files import (
    PARTIAL,
    PathLike,
    full_path,
    is_remote,
    is_used,
    size_of,
    write_atomically,
)
from pretrain.recipes import Recipe, from_json
from pretrain.run_file import FORMAT_VERSION, RUN_FILE, is_run, read_run_file
from pretrain.tasks import Tuning, tuning_from_json
from pretrain.training.checkpoint import check_destination
from pretrain.training.history import History
from pretrain.training.loop import LoopSettings
from pretrain.training.metrics import METRICS_FILE
from pretrain.training.saves import CHECKPOINTS_FOLDER, saved_steps
from pretrain.training.standing import Standing

log = logging.getLogger(__name__)

CONFIG_FILE = "config.json"
FROZEN_FOLDER = "frozen"
_LOCK_FILE = ".pretrain-run.lock"
_MAY_CHANGE = {
    "steps",
    "epochs",
    "learning_rate",
    "mesh",
    "compute",
    "patience",
    *vars(LoopSettings()),
}


class Run:
    def __init__(self, folder: PathLike, origin: object = None) -> None:
        """`origin` is the recipe or the model that a new run is from. A report shows its name."""
        self.folder = full_path(folder)
        self._origin = str(origin) if isinstance(origin, str | os.PathLike) else None
        self.checkpoints = self.folder / CHECKPOINTS_FOLDER
        self.frozen = self.folder / FROZEN_FOLDER

    @property
    def exists(self) -> bool:
        return is_run(self.folder)

    @property
    def has_started(self) -> bool:
        """A run that failed before its first logged step holds nothing, and may be replaced."""
        return self.exists and (size_of(self.folder / METRICS_FILE) > 0 or self.saved_step > 0)

    @property
    def saved_step(self) -> int:
        return max(saved_steps(self.checkpoints), default=0)

    @property
    def milestones(self) -> list[int]:
        """The steps that --keep-every has promised to keep, whatever a resume sets it to."""
        record = read_run_file(self.folder) if self.exists else {"milestones": [], "recipe": {}}
        every = record["recipe"].get("keep_every")
        steps = saved_steps(self.checkpoints)
        return [n for n in steps if n in record["milestones"] or (every and n % every == 0)]

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder)

    def check_start(self, recipe: Recipe | Tuning) -> None:
        """Refuses processes that disagree, and a folder that they cannot all use."""
        kind = "the task" if isinstance(recipe, Tuning) else "the family"
        hosts.agree({kind: recipe.family, **settings.by_flag(recipe)})
        self._check_folder()
        hosts.check_shared(self.folder)

    def _check_folder(self) -> None:
        """Refuses a folder that is someone else's."""
        check_destination(self.folder)
        if self.exists or not is_used(self.folder):
            return
        if not self.folder.is_dir():
            raise UserError(f"--out {self.folder} is a file. Name a new or empty folder.")
        ours = {_LOCK_FILE, RUN_FILE + PARTIAL, "lost+found"}
        if is_remote(self.folder):
            ours.add(self.folder.name)  # How a console's object for a folder is listed.
        names = {path.name for path in self.folder.iterdir()} - ours
        if others := sorted(name for name in names if not name.startswith(hosts.PROBE)):
            raise UserError(
                f"--out {self.folder} is not a run and holds other files, such as {others[0]}."
                " Name a new or empty folder."
            )

    def check_settings(self, recipe: Recipe | Tuning) -> list[str]:
        """Refuses a recipe that is another run's. Returns the changes that are allowed."""
        if not self.has_started:
            return []
        earlier = read_run_file(self.folder)["recipe"]
        if earlier["family"] != recipe.family:
            raise self._another_run(f"it trains {earlier['family']}, not {recipe.family}")
        parse = tuning_from_json if isinstance(recipe, Tuning) else from_json
        before = settings.values(parse(earlier))
        changes = {
            name: f"{settings.flag(name)} from {_shown(before[name])} to {_shown(value)}"
            for name, value in settings.values(recipe).items()
            if value != before[name]
        }
        if refused := [changes[name] for name in changes if name.split(".")[0] not in _MAY_CHANGE]:
            raise self._another_run(f"this would change {', '.join(refused)}")
        return list(changes.values())

    @contextmanager
    def claimed(
        self,
        recipe: Recipe | Tuning,
        tokenizer: Tokenizer,
        digests: dict[str, Any],
        steps: int,
        manifest: dict[str, Any],
        standing: Standing | None = None,
    ) -> Iterator[History]:
        """Holds the folder for this job, and records what it is about to train.

        `digests` identify the content behind flags, by the flag's name. Each checkpoint gets
        the `manifest`.
        """
        hosts.agree({f"the content of --{name}": digest for name, digest in digests.items()})
        with ExitStack() as stack:
            hold = None
            if hosts.is_leader():
                self._check_folder()
                hold = stack.enter_context(lease.held(self.folder, _LOCK_FILE))
                self._record(recipe, tokenizer, digests, steps)
                hosts.delete_probes(self.folder)
            hosts.gather(None)
            kept = (recipe.keep, recipe.keep_every, self.milestones)
            check_hold = hold.check if hold else lambda: None
            history = History(self.checkpoints, manifest, *kept, check_hold, standing)
            yield stack.enter_context(closing(history))

    def _record(
        self, recipe: Recipe | Tuning, tokenizer: Tokenizer, digests: dict[str, Any], steps: int
    ) -> None:
        changes, origin = self.check_settings(recipe), self._origin
        if self.has_started:
            earlier = read_run_file(self.folder)
            before, origin = earlier["digests"], earlier.get("origin")
            if different := [n for n in digests | before if digests.get(n) != before.get(n)]:
                raise self._another_run(f"its --{different[0]} had other content")
        if steps < self.saved_step:
            raise UserError(
                f"{self.folder} is already at step {self.saved_step}, beyond the {steps} asked for."
            )
        if steps == self.saved_step:
            return
        for change in changes:
            log.info("Changing %s", change)
        record = {"format": FORMAT_VERSION, "recipe": recipe.to_json(), "digests": digests}
        record |= {"milestones": self.milestones, "steps": steps, "origin": origin}
        # The first file marks the folder as ours.
        for name, content in ((RUN_FILE, record), (CONFIG_FILE, record["recipe"])):
            write_atomically(self.folder / name, json.dumps(content, indent=2).encode() + b"\n")
        tokenizer.save(self.folder)

    def _another_run(self, difference: str) -> UserError:
        return UserError(
            f"{self.folder} holds another run: {difference}. To resume it, repeat its first command"
            f" or give its {CONFIG_FILE} as the recipe. Or choose another --out."
        )


def _shown(value: object) -> object:
    return "unset" if value is None else value
