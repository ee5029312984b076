"""The layout that .bin and .ftz files share. Reading checks every size before it reads a matrix."""

import mmap
import os
import re
import struct
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import IO, Any

import numpy as np

from pretrain.errors import UserError
from pretrain.fasttext.arguments import LARGEST, LOSSES, MODELS, Arguments
from pretrain.fasttext.dictionary import Dictionary
from pretrain.fasttext.errors import Refused, refusing
from pretrain.fasttext.matrices import (
    CENTROIDS,
    SHARED_ROWS,
    Codes,
    Matrix,
    check_memory,
    shared_rows,
    unused_slots,
)
from pretrain.fasttext.storage import replacing
from pretrain.fasttext.weights import Weights
from pretrain.files import PathLike, download, full_path, refuse_pointer
from pretrain.models.rows import new_table

MAGIC, VERSION = 793712314, 12
_STORED = "dim ws epoch minCount neg wordNgrams loss model bucket minn maxn lrUpdateRate t".split()  # noqa: SIM905
_ARGUMENTS, _SIZES, _QUANTIZER = "<12id", "<3i2q", "<4i"
_TAIL = np.dtype([("count", "<i8"), ("is_label", "u1")])
"""What follows an entry's bytes and their NUL."""
_ENTRY = re.compile(rb"([^\0]*+)\0(.{9})", re.DOTALL)
_NOT_PRUNED = -1


def stored_arguments(arguments: Arguments) -> dict[str, Any]:
    return {name: getattr(arguments, name) for name in _STORED}


def save(weights: Weights, path: PathLike) -> None:
    inputs = weights.inputs
    with replacing(path, 0 if inputs.quantized else 4 * len(inputs) * inputs.dim) as file:
        write(weights, file)


def write(weights: Weights, file: IO[bytes]) -> None:
    dictionary, values = weights.dictionary, stored_arguments(weights.arguments)
    values["loss"] = LOSSES.index(values["loss"]) + 1
    values["model"] = MODELS.index(values["model"]) + 1
    file.write(struct.pack("<2i", MAGIC, VERSION) + struct.pack(_ARGUMENTS, *values.values()))
    sizes = len(dictionary.tokens), dictionary.words, dictionary.labels, dictionary.total
    kept = dictionary.kept
    file.write(struct.pack(_SIZES, *sizes, _NOT_PRUNED if kept is None else len(kept)))
    file.writelines(
        token + struct.pack("<xq?", count, entry >= dictionary.words)
        for entry, (token, count) in enumerate(
            zip(dictionary.tokens, dictionary.counts, strict=True)
        )
    )
    file.write(b"" if kept is None else kept.tobytes())
    for matrix in (weights.inputs, weights.outputs):
        file.write(struct.pack("?", matrix.quantized))
        if isinstance(matrix.stored, Codes):
            _write_codes(matrix, matrix.stored, file)
        else:
            file.write(struct.pack("<2q", len(matrix), matrix.dim))
            file.writelines(np.ascontiguousarray(block).data for block in matrix.blocks())


def _write_codes(matrix: Matrix, coded: Codes, file: IO[bytes]) -> None:
    rows, blocks, scaled = len(matrix), coded.codes.shape[1], len(coded.lengths) > 0
    file.write(struct.pack("<?2qi", scaled, rows, matrix.dim, rows * blocks))
    for start in range(0, rows, SHARED_ROWS):
        file.write(coded.codes[matrix.slots[start : start + SHARED_ROWS]].tobytes())
    last = matrix.dim - (blocks - 1) * coded.block
    file.write(struct.pack(_QUANTIZER, matrix.dim, blocks, coded.block, last))
    file.write(coded.centroids.tobytes())
    if scaled:
        file.write(coded.length_codes[matrix.slots].tobytes())
        file.write(struct.pack(_QUANTIZER, 1, 1, 1, 1) + coded.lengths.tobytes())


def load(path: PathLike) -> Weights:
    with refusing():
        refuse_pointer(source := full_path(path))
    try:
        if not source.is_file():
            raise Refused("it is not a file" if source.exists() else "there is no such file")
        with ExitStack() as stack:
            if not isinstance(local := source, Path):
                local = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model")
                download(source, local)
            return _Reader(stack.enter_context(local.open("rb"))).weights()
    except (OSError, UserError, MemoryError) as error:
        reason = getattr(error, "strerror", None) or str(error).rstrip(".")
        raise Refused(f"Cannot load {path}: {reason}.") from error


def _need(holds: Any, what: str) -> None:
    if not holds:
        raise Refused(f"the file is damaged: {what}")


class _Reader:
    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.size = file, os.fstat(file.fileno()).st_size

    def skip(self, size: int) -> int:
        """Returns where the skipped part starts."""
        start = self.file.tell()
        _need(size >= 0, "a size is negative")
        _need(start + size <= self.size, "it is cut short")
        self.file.seek(start + size)
        return start

    def numbers(self, layout: str) -> tuple[Any, ...]:
        size = struct.calcsize(layout)
        return struct.unpack(layout, self.array(self.skip(size), np.uint8, size).data)

    def array(self, start: int, kind: Any, *shape: int) -> np.ndarray:
        array = np.empty(shape, kind)
        self.file.seek(start)
        read = self.file.readinto(array.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
        _need(read == array.nbytes, "it is cut short")
        return array

    def floats(self, start: int, *shape: int) -> np.ndarray:
        array = self.array(start, np.float32, *shape)
        _need(np.isfinite(array).all(), "a weight is not a finite number")
        return array

    def flag(self) -> bool:
        (value,) = self.numbers("B")
        _need(value < 2, "a flag is neither 0 nor 1")
        return bool(value)

    def weights(self) -> Weights:
        dictionary = self.dictionary(self.arguments())
        dim, words, classes = (
            dictionary.arguments.dim,
            dictionary.words,
            len(dictionary.class_counts),
        )
        _need(classes, "it has nothing to predict")
        _need(words + dictionary.buckets <= LARGEST, "it has too many rows")
        quantized = self.flag()
        _need(quantized or dictionary.kept is None, "it is pruned but not quantised")
        inputs = (self.coded if quantized else self.dense)(words, dictionary.buckets, dim)
        outputs = (self.coded if self.flag() and quantized else self.dense)(classes, 0, dim)
        _need(self.file.tell() == self.size, "there are bytes after its end")
        # Codes may stand for far more numbers than the file has bytes.
        check_memory(words + classes, dim, dictionary.buckets)
        return Weights(dictionary, inputs(), outputs())

    def arguments(self) -> Arguments:
        if self.size < 8 or self.numbers("<i") != (MAGIC,):
            raise Refused("it is not a fastText model (.bin or .ftz, not compressed)")
        (version,) = self.numbers("<i")
        if version not in (11, VERSION):
            raise Refused(f"its format has version {version}, and only 11 and 12 are known")
        values = dict(zip(_STORED, self.numbers(_ARGUMENTS), strict=True))
        for name, choices in (("loss", LOSSES), ("model", MODELS)):
            _need(1 <= values[name] <= len(choices), f"its {name} is unknown")
            values[name] = choices[values[name] - 1]
        if version == 11 and values["model"] == "supervised":
            values["maxn"] = 0
        # Other programs that write this format leave the settings of training at 0.
        values.update(ws=max(values["ws"], 1), epoch=max(values["epoch"], 1))
        return Arguments(**values)

    def dictionary(self, arguments: Arguments) -> Dictionary:
        entries, words, labels, total, pruned = self.numbers(_SIZES)
        _need(min(words, labels) >= 0 and entries == words + labels, "its counts do not add up")
        position = self.skip(entries * (1 + _TAIL.itemsize))
        tokens, tails = [], bytearray()
        with mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            for entry in range(entries):
                match = _ENTRY.match(content, position)
                if match is None or match[2][-1] != (entry >= words):
                    raise Refused("the file is damaged: its dictionary is cut short or garbled")
                tokens.append(match[1])
                tails += match[2]
                position = match.end()
        self.file.seek(position)
        counts = np.frombuffer(tails, _TAIL)["count"].astype(np.int64)
        _need(total >= 0 and (counts >= 0).all(), "a count is negative")
        kept = None
        if pruned != _NOT_PRUNED:
            kept = self.array(self.skip(8 * pruned), np.int32, pruned, 2)
            _need(((kept >= 0) & (kept < (arguments.bucket, pruned))).all(), "a bucket is unknown")
            kept = kept[np.argsort(kept[:, 0])]
        return Dictionary(arguments, tokens, counts, words, total, kept)

    def shape(self, rows: int, dim: int) -> None:
        _need(self.numbers("<2q") == (rows, dim), f"a matrix is not {rows:,} by {dim}")

    def dense(self, words: int, buckets: int, dim: int) -> Callable[[], Matrix]:
        """Checks a matrix and steps over it. The function that is returned reads it."""
        self.shape(words + buckets, dim)
        start = self.skip(4 * (words + buckets) * dim)

        def read() -> Matrix:
            shared, slots = shared_rows(buckets, dim), unused_slots(words, buckets)
            table, used = new_table(words + len(shared) + buckets, dim), words + len(shared)
            table[words:used, :dim] = shared
            for first in range(0, words, SHARED_ROWS):
                rows = min(SHARED_ROWS, words - first)
                table[first : first + rows, :dim] = self.floats(start + 4 * dim * first, rows, dim)
            for first in range(words, words + buckets, SHARED_ROWS):
                rows = min(SHARED_ROWS, words + buckets - first)
                block = self.floats(start + 4 * dim * first, rows, dim)
                own = np.flatnonzero((block != shared[:rows]).any(1))
                table[used : used + len(own), :dim] = block if len(own) == rows else block[own]
                slots[first + own] = np.arange(used, used + len(own))
                used += len(own)
            return Matrix(table[:used], slots, dim)

        return read

    def quantizer(self, dim: int) -> tuple[int, int, int]:
        """Its number of blocks, their size, and where its centroids start."""
        whole, blocks, block, last = self.numbers(_QUANTIZER)
        fits = whole == dim and 0 < last <= block and (blocks - 1) * block + last == dim
        _need(fits and blocks > 0, "a quantiser does not fit its matrix")
        return blocks, block, self.skip(4 * CENTROIDS * dim)

    def coded(self, words: int, buckets: int, dim: int) -> Callable[[], Matrix]:
        rows, scaled = words + buckets, self.flag()
        self.shape(rows, dim)
        (size,) = self.numbers("<i")
        codes = self.skip(size)
        blocks, block, centroids = self.quantizer(dim)
        _need(size == rows * blocks, "the codes do not fit their matrix")
        length_codes = self.skip(rows * scaled)
        lengths = self.quantizer(1)[2] if scaled else 0

        def read() -> Matrix:
            coded = Codes(
                self.array(codes, np.uint8, rows, blocks),
                self.floats(centroids, CENTROIDS * dim),
                block,
                self.array(length_codes, np.uint8, rows * scaled),
                self.floats(lengths, CENTROIDS * scaled),
            )
            return Matrix(coded, np.arange(rows, dtype=np.int32), dim)

        return read
