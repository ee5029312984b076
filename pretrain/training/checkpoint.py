"""Orbax checkpoints. Each is a folder that opens alone, on any mesh, and holds no code."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import orbax.checkpoint as ocp
from etils import epath

from pretrain import bucket
from pretrain.errors import UserError
from pretrain.files import Location, is_remote, refuse_pointer
from pretrain.training.echoes import silence_echoes
from pretrain.training.saves import MANIFEST, saved_steps
from pretrain.training.task import Params

FORMAT_VERSION = 1
_OUT_OF_REACH = re.compile(
    "PERMISSION_DENIED|UNAUTHENTICATED|UNAVAILABLE|DEADLINE_EXCEEDED|RESOURCE_EXHAUSTED|ABORTED"
)


class Damaged(UserError):
    """A checkpoint's files are not what was saved."""

    def __init__(self, folder: Location, cause: str) -> None:
        super().__init__(
            f"The checkpoint {folder} cannot be read ({cause}). If it is part of a run, name an"
            " earlier one."
        )
        self.cause = cause


def check_destination(folder: Location) -> None:
    """Orbax reads a path as a pattern while it saves, and would write what cannot be restored."""
    if "[" in str(folder):
        raise UserError(f"Checkpoints cannot be saved under {folder}: choose a path without [.")


def delete_unfinished(folder: Location) -> None:
    """Those in a run's folder of them that a kill or a full disk has cut short."""
    finished = set(map(str, saved_steps(folder)))
    for path in list(folder.glob("*")):
        if re.fullmatch(r"\d+(\.orbax-checkpoint-tmp.*)?", path.name) and path.name not in finished:
            delete(path)


def delete(folder: Location) -> None:
    epath.Path(folder).rmtree()


def latest_checkpoint(folder: Location) -> Location | None:
    steps = saved_steps(folder)
    return folder / str(steps[-1]) if steps else None


def is_checkpoint(folder: Location) -> bool:
    return (folder / MANIFEST).is_file()


def read_manifest(folder: Location) -> dict[str, Any]:
    with _reading(folder):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        version = int(manifest["format"])
        manifest["checksums"] = dict(manifest.get("checksums", {}))
    if version > FORMAT_VERSION:
        raise UserError(f"{folder} was saved by a later version of pretrain. Upgrade to open it.")
    return manifest


@contextmanager
def interpreting(folder: Location) -> Iterator[None]:
    """For a block that takes values out of this checkpoint's manifest."""
    try:
        yield
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
        raise Damaged(folder, f"its manifest is garbled: {error!r:.200}") from error


def to_save(manifest: dict[str, Any], items: dict[str, Any]) -> Any:
    """Orbax's arguments for a checkpoint of these trees."""
    sums = {name: checksum(tree) for name, tree in items.items()}
    return ocp.args.Composite(
        manifest=ocp.args.JsonSave({"format": FORMAT_VERSION, **manifest, "checksums": sums}),
        **{name: ocp.args.StandardSave(tree) for name, tree in items.items()},
    )


def save_params(folder: Location, manifest: dict[str, Any], params: Params) -> None:
    """Fills an empty folder with a checkpoint that has no optimizer state."""
    handler = ocp.CompositeCheckpointHandler()
    with ocp.Checkpointer(handler) as checkpointer:
        checkpointer.save(folder, to_save(manifest, {"params": params}), force=True)


def restore_params(folder: Location, shapes: Params) -> Params:
    """Reads the parameters straight into the shardings that `shapes` has."""
    items = read_items(folder, {"params": shapes})
    verify(folder, items)
    return items["params"]


def stored_shapes(folder: Location) -> Params:
    """The shape and type of each parameter that was saved."""
    with _reading(folder):
        tree = ocp.StandardCheckpointHandler().metadata(epath.Path(str(folder / "params"))).tree
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def read_items(folder: Location, shapes: dict[str, Any]) -> dict[str, Any]:
    """This host's part of each tree. It waits for no other host, so one may fail alone."""
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    with _reading(folder), ocp.StandardCheckpointer(multiprocessing_options=alone) as reader:
        return {name: reader.restore(folder / name, tree) for name, tree in shapes.items()}


def verify(folder: Location, items: dict[str, Any]) -> None:
    """Orbax checks its index, but reads a changed byte of an array as another number."""
    sums = read_manifest(folder)["checksums"]
    for name in sorted(items.keys() & sums.keys()):
        if checksum(items[name]) != sums[name]:
            raise Damaged(folder, f"the checksum of its {name} is wrong")


def checksum(tree: Any) -> int:
    """The sum of all numbers' bits modulo 2^32, which is the same on any mesh."""
    return int(_sum_of_bits(tree))


@jax.jit
def _sum_of_bits(tree: Any) -> jax.Array:
    bits = (leaf.view(f"uint{8 * leaf.itemsize}") for leaf in jax.tree.leaves(tree))
    return sum((part.sum(dtype=jnp.uint32) for part in bits), jnp.uint32(0))


@contextmanager
def _reading(folder: Location) -> Iterator[None]:
    silence_echoes()
    try:
        yield
    except Exception as error:  # Orbax wraps a failed read in a bare Exception.
        if isinstance(root := root_of(error), jax.errors.JaxRuntimeError | MemoryError):
            raise root from None
        cause = str(root).partition("\n")[0][:200]
        missing = isinstance(root, FileNotFoundError | NotADirectoryError | IsADirectoryError)
        if is_out_of_reach(root) and not missing:
            raise UserError(f"The checkpoint {folder} cannot be reached ({cause}).") from error
        for file in () if is_remote(folder) else folder.rglob("*"):
            refuse_pointer(file)
        raise Damaged(folder, cause) from error


def is_out_of_reach(error: BaseException) -> bool:
    """Whether the storage failed, rather than what is in it."""
    from_tensorstore = _OUT_OF_REACH.search(str(error).partition("\n")[0][:200])
    return isinstance(error, OSError) or bucket.is_failure(error) or bool(from_tensorstore)


def root_of(error: BaseException) -> BaseException:
    return root_of(error.__cause__) if error.__cause__ else error
