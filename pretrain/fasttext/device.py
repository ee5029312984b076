"""The JAX back end: updates packed into batches of a fixed shape, for `hierarchical_softmax`."""

from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from pretrain.fasttext.arguments import Arguments
from pretrain.models import hierarchical_softmax
from pretrain.models.axes import fitting_spec
from pretrain.models.hierarchical_softmax import CROWD, Steps, Tables
from pretrain.models.rows import kernel
from pretrain.models.updates import ONE_VERSUS_ALL, PATHS, Updates
from pretrain.training.runtime import use_compile_cache

SMALL_BATCH, ACCELERATOR_BATCH = 8, 64
_MOST_STEPS, _MOST_SLOTS = 64, 2**20
"""Of one dispatch."""


class Device:
    """Under `jax.set_mesh`, the tables are split by width over all of the mesh."""

    threads = 1
    job_floats = 2 * 10**9

    def __init__(self, inputs: np.ndarray, outputs: np.ndarray, arguments: Arguments) -> None:
        use_compile_cache()
        self.host, self.averaged = (inputs, outputs), arguments.supervised
        # In a larger batch, ova needs so much damping that it learns more slowly.
        small = jax.default_backend() == "cpu" or arguments.loss == "ova"
        self.batch = arguments.batch or (SMALL_BATCH if small else ACCELERATOR_BATCH)
        self.mesh, place = jax.sharding.get_mesh(), None
        if not self.mesh.empty:
            # The kernel leaves layouts to the compiler, which `jax.make_mesh`'s axes would forbid.
            self.mesh = mesh = Mesh(self.mesh.devices, self.mesh.axis_names)
            place = NamedSharding(mesh, fitting_spec((None, mesh.axis_names), inputs.shape, mesh))
        self.tables = Tables(
            *(jax.device_put(table, place, may_alias=False) for table in self.host)
        )
        self.losses: list[jax.Array] = []
        self.examples = 0

    def learn(self, updates: Updates, layer: int) -> float:
        """Returns the loss of the updates before these, so that the device need not wait."""
        packed, earlier = pack(updates, layer, self.batch), self.losses
        self.losses = []
        with jax.set_mesh(self.mesh):
            for dispatch in zip(*packed, strict=True):
                arguments = self.tables, Steps(*dispatch), layer, self.averaged
                self.tables, loss = hierarchical_softmax.train(*arguments)
                self.losses.append(loss)
        examples = int(np.count_nonzero(packed.shares))
        mean = sum(map(float, earlier or self.losses)) / (self.examples or examples)
        self.examples = examples
        return mean

    def finish(self) -> None:
        for host, table in zip(self.host, self.tables, strict=True):
            host[:] = table


def _rounded(size: float) -> int:
    """Up to 2 or 3 times a power of two, since each new shape is compiled."""
    power = 2 ** int(np.ceil(np.log2(max(size, 1))))
    return power * 3 // 4 if size <= power * 3 // 4 else power


def pack(updates: Updates, layer: int, batch: int) -> Steps:
    """Arrays with one more leading axis than `Steps` has, for the dispatches."""
    starts, counts = updates.row_starts, np.diff(updates.target_starts)
    owners = np.repeat(np.arange(len(counts)), counts)
    if layer == ONE_VERSUS_ALL:
        padded = np.full((len(counts), _rounded(counts.max())), -1, np.int32)
        padded[owners, np.arange(len(owners)) - updates.target_starts[owners]] = updates.targets
        targets, owners = padded[counts > 0], np.flatnonzero(counts)
    else:
        targets = updates.paths[updates.targets] if layer == PATHS else updates.targets[:, None]

    # Neighbours share their words, so a batch takes examples from far apart.
    order = np.argsort(np.arange(len(owners)) % -(-len(owners) // batch), kind="stable")
    owners, targets = owners[order], targets[order]
    # Each example reads two ranges of rows: those before and after cbow's centre, or one and none.
    edges = [owners, owners + 1, owners, owners]
    if len(updates.windows):
        edges = [updates.windows[owners, 0], owners, owners + 1, updates.windows[owners, 1]]
    ranges = starts[np.stack(edges, axis=1)]
    sizes = ranges[:, 1] - ranges[:, 0] + ranges[:, 3] - ranges[:, 2]
    slots = _rounded(max(sizes.max(), batch * sizes.mean()))

    places = np.empty((len(sizes), 3), np.int64)
    _place(sizes, batch, slots, places)
    step_of, seat_of, _ = places.T
    per_dispatch = min(max(_MOST_SLOTS // slots, 1), _MOST_STEPS)
    steps = -(-(step_of[-1] + 1) // per_dispatch) * per_dispatch
    rows, seats = np.zeros((steps, slots), np.int32), np.full((steps, slots), batch, np.int32)
    _copy_rows(updates.rows, ranges, places, rows, seats)
    shares = np.zeros((steps, batch), np.float32)
    shares[step_of, seat_of] = 1 / sizes
    seated = np.full((steps, batch, targets.shape[1]), -1, np.int32)
    seated[step_of, seat_of] = targets
    done = np.arange(steps) / (step_of[-1] + 1) if batch > 1 else owners / len(counts)
    rates = np.interp(np.resize(done, steps), (0, 1), (updates.first_rate, updates.last_rate))
    nodes, turn_seats = seated.reshape(steps, -1) >> 1, np.indices(seated.shape, np.int32)[1]
    dampings = _damping(rows, seats, batch), _damping(nodes, turn_seats.reshape(steps, -1), batch)
    arrays: list[Any] = [rows, seats, shares, seated, rates.astype(np.float32)]
    arrays += [dampings[0], dampings[1].reshape(seated.shape)]
    return Steps(*(array.reshape(-1, per_dispatch, *array.shape[1:]) for array in arrays))


def _damping(rows: np.ndarray, seats: np.ndarray, batch: int) -> np.ndarray:
    damping = np.ones(rows.shape, np.float32)
    if batch > CROWD:
        _count_users(rows, seats, np.zeros((rows.max() + 2, 2), np.int32), damping)
    return damping


@kernel
def _count_users(rows: np.ndarray, seats: np.ndarray, users: np.ndarray, out: np.ndarray) -> None:
    """`users` has, for each row, the number of examples that use it and one past the last."""
    for step in range(len(rows)):
        for slot in range(rows.shape[1]):
            row, seat = rows[step, slot], seats[step, slot]
            users[row, 0] += users[row, 1] <= seat
            users[row, 1] = seat + 1
        for slot in range(rows.shape[1]):
            out[step, slot] = CROWD / max(users[rows[step, slot], 0], CROWD)
        for slot in range(rows.shape[1]):
            users[rows[step, slot], 0] = users[rows[step, slot], 1] = 0


@kernel
def _place(sizes: np.ndarray, batch: int, slots: int, places: np.ndarray) -> None:
    """Each example's step, its seat in the batch and its first slot."""
    step = seat = slot = 0
    for example in range(len(sizes)):
        if seat == batch or slot + sizes[example] > slots:
            step, seat, slot = step + 1, 0, 0
        places[example, 0], places[example, 1], places[example, 2] = step, seat, slot
        seat, slot = seat + 1, slot + sizes[example]


@kernel
def _copy_rows(
    source: np.ndarray, ranges: np.ndarray, places: np.ndarray, rows: np.ndarray, seats: np.ndarray
) -> None:
    for example in range(len(places)):
        step, seat, slot = places[example, 0], places[example, 1], places[example, 2]
        for part in (0, 2):
            for index in range(ranges[example, part], ranges[example, part + 1]):
                rows[step, slot], seats[step, slot] = source[index], seat
                slot += 1
