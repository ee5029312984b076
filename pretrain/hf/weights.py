"""Moves parameters to and from safetensors files, by a layout's table of names."""

import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import traverse_util
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save_file

from pretrain.errors import UserError
from pretrain.files import refuse_pointer
from pretrain.hf.layout import Layout, Names, Tensor, root, within
from pretrain.training.sharding import place
from pretrain.training.task import Params

WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = f"{WEIGHTS_FILE}.index.json"
_FLOATS = ("F64", "F32", "F16", "BF16")


class Stored(NamedTuple):
    file: Any
    name: str

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.file.get_slice(self.name).get_shape())

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> str:
        return self.file.get_slice(self.name).get_dtype()

    def read(self) -> np.ndarray:
        return self.file.get_tensor(self.name).astype(np.float32, copy=False)


def as_tensors(names: Names, params: Params) -> dict[str, np.ndarray]:
    """Our parameters under their names and in their shapes."""
    ours = traverse_util.flatten_dict(jax.device_get(params), sep="/")
    tensors = {}
    for name, (paths, transposed, shape, first_layer) in names.items():
        joined = np.concatenate([ours.pop(path) for path in paths], axis=-1)
        layers = joined[first_layer:] if "{}" in name else [joined]
        for layer, tensor in enumerate(layers, first_layer):
            tensor = tensor.T if transposed else tensor
            tensors[name.format(layer)] = np.ascontiguousarray(
                tensor.reshape(shape or tensor.shape)
            )
    if ours:
        raise UserError(f"This class of transformers has no place for {', '.join(ours)}.")
    return tensors


def write(folder: Path, names: Names, params: Params) -> None:
    save_file(as_tensors(names, params), folder / WEIGHTS_FILE, metadata={"format": "pt"})


def open_tensors(folder: Path) -> dict[str, Stored]:
    tensors = {}
    for file in _files(folder):
        refuse_pointer(file)
        try:
            opened: Any = safe_open(file, "numpy")
        except (SafetensorError, OSError) as error:
            raise UserError(f"{file} is missing or damaged: {error}.") from error
        for name in opened.keys():  # noqa: SIM118
            # Norms kept TensorFlow's names in the oldest files.
            current = re.sub(r"\.beta$", ".bias", re.sub(r"\.gamma$", ".weight", name))
            tensors[current] = Stored(opened, name)
            if not tensors[current].size:  # Its other dimensions could then be of any length.
                raise UserError(f"{file} has a tensor with no numbers: {name}.")
    return tensors


def _files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_FILE).is_file():
        return [folder / WEIGHTS_FILE]
    if not (index := folder / INDEX_FILE).is_file():
        raise UserError(
            f"{folder} has no {WEIGHTS_FILE}. Other formats can run code, so they are not read:"
            " save the model again with transformers."
        )
    try:
        names = json.loads(index.read_bytes())["weight_map"].values()
        return sorted({folder / Path(name).name for name in names})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"{index} is damaged: {error!r}.") from error


class Reader:
    """A folder's weights. What its headers show to be missing or left over is refused at once."""

    def __init__(
        self,
        folder: Path,
        tensors: dict[str, Stored],
        layout: Layout,
        names: Names,
        shapes: Params,
        left_out: set[str],
    ) -> None:
        """`tensors` go by their bare names. Others of the modules `left_out` are not wanted."""
        self._folder, self._layout, self._names = folder, layout, within(names, shapes)
        self._unused = dict(tensors)
        self._used: dict[str, Stored] = {}
        wanted = traverse_util.flatten_dict(shapes, sep="/")
        for name, tensor in self._names.items():
            each, matrix = _split(name, tensor, wanted[tensor.paths[0]].shape)
            for one in each:
                self._used[one] = self._take(one, tensor.shape or matrix)
        for name in sorted(self._unused.keys() - layout.copies.keys()):
            if not layout.is_spare(name) and root(name) not in left_out:
                name = self._unused[name].name
                raise UserError(f"{folder} has a tensor that pretrain has no place for: {name}.")

    def _take(self, name: str, shape: tuple[int, ...]) -> Stored:
        # Of tied tensors, a file may keep any one.
        copies = (copy for copy, original in self._layout.copies.items() if original == name)
        spellings = [self._layout.bare(name), *(c for c in copies if c not in self._names)]
        if (found := next((each for each in spellings if each in self._unused), None)) is None:
            raise UserError(f"{self._folder} lacks the tensor {name}.")
        stored = self._unused.pop(found)
        where = f"{stored.name} in {self._folder}"
        if stored.shape != shape:
            raise UserError(f"{where} is {stored.shape}, and config.json says {shape}.")
        if stored.dtype not in _FLOATS:
            raise UserError(f"{where} is {stored.dtype}. Supported: {', '.join(_FLOATS)}.")
        return stored

    def __call__(self, shapes: Params) -> Params:
        """The parameters, with the shardings of `shapes`."""
        for copy, original in self._layout.copies.items():
            stored, used = self._unused.get(copy), self._used.get(original)
            if stored and used and not np.array_equal(stored.read(), used.read()):
                raise UserError(f"{copy} in {self._folder} is not tied to {original}.")
        wanted, ours = traverse_util.flatten_dict(shapes, sep="/"), {}
        for name, tensor in self._names.items():
            each, matrix = _split(name, tensor, wanted[tensor.paths[0]].shape)
            unused = [np.ones(matrix, np.float32) for _ in range(tensor.first_layer)]
            joined = np.stack(unused + [self._used[one].read().reshape(matrix) for one in each])
            joined = joined.swapaxes(1, 2) if tensor.transposed else joined
            parts = np.split(joined, len(tensor.paths), axis=-1)
            for path, part in zip(tensor.paths, parts, strict=True):
                ours[path] = place(part.reshape(wanted[path].shape), wanted[path].sharding)
        return traverse_util.unflatten_dict(ours, sep="/")


def _split(name: str, tensor: Tensor, ours: tuple[int, ...]) -> tuple[list[str], tuple[int, ...]]:
    """Their name for each layer, and the shape that it has before any regrouping."""
    *outer, last = ours
    layers = outer.pop(0) if "{}" in name else 1
    shape = (*outer, last * len(tensor.paths))
    each = list(map(name.format, range(tensor.first_layer, layers)))
    return each, shape[::-1] if tensor.transposed else shape
