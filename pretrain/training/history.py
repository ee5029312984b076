"""The checkpoints of one run: which to resume from, saving the next, and which stay."""

import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

from pretrain import hosts
from pretrain.errors import Diverged, UserError
from pretrain.files import Location, make_folder
from pretrain.training import checkpoint
from pretrain.training.echoes import silence_echoes
from pretrain.training.saves import saved_steps
from pretrain.training.sharding import place
from pretrain.training.standing import Standing
from pretrain.training.step import State
from pretrain.training.task import MEMORY

log = logging.getLogger(__name__)


class History:
    """A save is written in the background. Older ones are deleted only once it is whole."""

    def __init__(
        self,
        folder: Location,
        manifest: dict[str, Any],
        keep: int,
        keep_every: int | None,
        milestones: list[int],
        before_saving: Callable[[], None],
        standing: Standing | None = None,
    ) -> None:
        self.standing = standing
        self._folder, self._manifest, self._before_saving = folder, manifest, before_saving
        self._keep, self._keep_every, self._milestones = keep, keep_every, milestones
        self._writer = ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        self._finisher = ThreadPoolExecutor(1, "checkpoint")
        self._saving: Future[None] | None = None
        self.latest_step = 0

    def resume(self, shapes: State) -> State | None:
        """The state of the newest checkpoint that is whole. Any newer one is set aside."""
        damaged: dict[int, str] = {}
        if hosts.is_leader():
            make_folder(self._folder)
            checkpoint.delete_unfinished(self._folder)
        for step in reversed(hosts.gather(saved_steps(self._folder))[0]):
            try:
                state = self._restore(step, shapes)
            except checkpoint.Damaged as error:
                damaged[step] = error.cause
                continue
            for later, cause in damaged.items():
                self._set_aside(later, cause)
            hosts.gather(None)
            self.latest_step = step
            if self.standing:
                saved = checkpoint.read_manifest(self._folder / str(step))["standing"]
                # It is gone if a checkpoint that is now set aside had done better.
                if saved["step"] in saved_steps(self._folder):
                    self.standing.restore(saved)
            return state
        if damaged:
            causes = "; ".join(f"{step}: {cause}" for step, cause in damaged.items())
            raise UserError(
                f"No checkpoint in {self._folder} can be read ({causes}). Restore one from a copy,"
                " or move that folder away to train from the start."
            )
        return None

    def _restore(self, step: int, shapes: State) -> State:
        folder, items, cause = self._folder / str(step), {}, None
        try:
            checkpoint.read_manifest(folder)
            items = checkpoint.read_items(folder, _items(shapes))
        except checkpoint.Damaged as error:
            cause = error.cause
        # A host reads only its own shards, so the damage may show in just one.
        if causes := list(filter(None, hosts.gather(cause))):
            raise checkpoint.Damaged(folder, causes[0])
        checkpoint.verify(folder, items)
        return State(
            items["params"],
            items["optimizer"]["state"],
            place(np.int32(step), shapes.step.sharding),
            place(np.int32(0), shapes.failures.sharding),
            items.get(MEMORY, {}).get("state"),
        )

    def _set_aside(self, step: int, cause: str) -> None:
        if hosts.is_leader():
            names = (self._folder / f"damaged-{step}-{number}" for number in itertools.count(1))
            aside = next(name for name in names if not name.exists())
            (self._folder / str(step)).rename(aside)
            log.warning(
                "The checkpoint of step %d is damaged (%s). It is now %s.", step, cause, aside
            )

    def save(self, step: int, state: State) -> None:
        if not _all_finite(state):
            raise Diverged(
                f"Training diverged: the weights overflowed by step {step}, and were not saved."
                " Try a lower --learning-rate."
            )
        self._before_saving()
        manifest = {**self._manifest, "step": step}
        manifest |= {"standing": self.standing.to_json()} if self.standing else {}
        arguments = checkpoint.to_save(manifest, _items(state))
        self.wait()
        with self._writing():
            self._writer.save(self._folder / str(step), args=arguments)
        best = [self.standing.step] if self.standing else []
        self._saving = self._finisher.submit(self._finish, self._milestones + best)
        self.latest_step = step

    def _finish(self, kept: list[int]) -> None:
        """Orbax's own manager would hold a failure back until every host had finished."""
        self._writer.wait_until_finished()
        if jax.process_index() == 0:  # The one that commits.
            for step in saved_steps(self._folder)[: -self._keep]:
                if step not in kept and not (self._keep_every and step % self._keep_every == 0):
                    checkpoint.delete(self._folder / str(step))

    def check(self) -> None:
        """Raises if the save under way has failed, so that no more steps are paid for in vain."""
        if self._saving and self._saving.done():
            self.wait()

    def wait(self) -> None:
        """Returns once no save is under way."""
        saving, self._saving = self._saving, None
        if saving:
            with self._writing():
                saving.result()

    def close(self) -> None:
        self._finisher.shutdown()
        self._writer.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        silence_echoes()
        try:
            yield
        except Exception as error:
            root = checkpoint.root_of(error)
            if isinstance(root, jax.errors.JaxRuntimeError):  # A peer or a device, not the storage.
                raise root from None
            # TensorStore reports the system's errors in the text of a ValueError.
            system = re.search(r"os_error_code='(\d+)'", str(root))
            if not (system or checkpoint.is_out_of_reach(root)):
                raise
            last = max(saved_steps(self._folder), default=0)
            cause = os.strerror(int(system[1])) if system else root
            raise UserError(
                f"A checkpoint could not be saved in {self._folder} ({cause}). Once that is"
                f" mended, the same command resumes from step {last}."
            ) from error


def _items(state: State) -> dict[str, Any]:
    items = {"params": state.params, "optimizer": {"state": state.optimizer}}
    return items if state.memory is None else {**items, MEMORY: {"state": state.memory}}


@jax.jit
def _all_finite(tree: Any) -> jax.Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)]).all()
