"""TensorFlow Datasets that are already prepared, on a disk or in a bucket. None is ever built."""

import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pretrain import bucket
from pretrain.data.records import parquet_rows, record_text
from pretrain.errors import UserError
from pretrain.files import Location, download, full_path

PREFIX = "tfds:"
NAME = re.compile(r"tfds:(?P<dataset>[\w./-]+)(?::(?P<version>[\d.]+))?(?:@(?P<split>[\w-]+))?")
RECORDS_PER_READ = 256


@dataclass(frozen=True)
class Split:
    features: Any
    lengths: dict[Location, int]
    """Its files in order, and how many records each is listed with."""
    _read: Callable[[Path], Iterator[bytes]]

    def records(self, file: Location) -> Iterator[Any]:
        """Those of one file, as NumPy values."""
        number = 0
        stored = _from_disk(self._read, file)
        for record in _guarded(map(self.features.deserialize_example_np, stored), file):
            number += 1
            yield record
        # TFDS 4.9.10 silently drops records as it writes a Parquet shard of more than 100.
        if number != self.lengths[file]:
            raise UserError(
                f"{file} has {number} records, but its data set lists {self.lengths[file]}. "
                "Prepare it again with file_format='array_record'."
            )

    def texts(self, file: Location, column: str) -> Iterator[str]:
        for number, record in enumerate(self.records(file), 1):
            yield record_text(record, column, f"{file}, record {number}")


def find_split(name: str) -> Split:
    """That of `tfds:NAME[/CONFIG][:VERSION][@SPLIT]`."""
    if not (parts := NAME.fullmatch(name)):
        raise UserError(f"{name} is not of the form tfds:NAME[/CONFIG][:VERSION][@SPLIT].")
    folder = _find_folder(name, parts["dataset"], parts["version"])

    import tensorflow_datasets

    try:
        info = tensorflow_datasets.builder_from_directory(folder).info
    except Exception as error:  # TFDS passes on whatever its parsers raise.
        raise UserError(f"Cannot read the data set in {folder}: {error}") from error
    split = parts["split"] or "train"
    if split not in info.splits:
        raise UserError(f"{name} has no split {split!r}. Add @ and one of {list(info.splits)}.")
    files = [folder / file.name for file in info.splits[split].filepaths]
    lengths = dict(zip(files, info.splits[split].shard_lengths, strict=True))
    present = set(folder.iterdir())
    if missing := [file for file in files if file not in present]:
        raise UserError(f"{name} is incomplete: {missing[0]} is missing.")
    read_records = READERS.get(info.file_format.value if info.file_format else "tfrecord")
    if read_records is None:
        raise UserError(f"{name} is stored as {info.file_format}, not as one of {list(READERS)}.")
    return Split(info.features, lengths, read_records)


def _find_folder(name: str, dataset: str, version: str | None) -> Location:
    """Looks on the disk, because TFDS's look-up by name may import TensorFlow or go online."""
    root = full_path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets")
    copies = [file.parent for file in (root / dataset).glob(f"{version or '*'}/dataset_info.json")]
    if copies := [copy for copy in copies if re.fullmatch(r"\d+\.\d+\.\d+", copy.name)]:
        return max(copies, key=lambda copy: tuple(map(int, copy.name.split("."))))
    below = root / dataset
    others = (
        below.rglob("dataset_info.json")
        if isinstance(below, Path)
        else [full_path(url) for url in bucket.listing(f"{below}/") if url.endswith("_info.json")]
    )
    found = sorted(
        f"{PREFIX}{file.parent.parent.relative_to(root)}:{file.parent.name}" for file in others
    )
    advice = f"There is {', '.join(found)}" if found else "Prepare it or set TFDS_DATA_DIR"
    raise UserError(f"{name} is not in {root}, and is never downloaded. {advice}.")


def _from_disk(read: Callable[[Path], Iterator[bytes]], file: Location) -> Iterator[bytes]:
    """The readers need a local file, so a shard in a bucket is copied while it is read."""
    if isinstance(file, Path):
        yield from read(file)
        return
    with tempfile.TemporaryDirectory() as scratch:
        download(file, copy := Path(scratch, file.name))
        yield from read(copy)


def _guarded(records: Iterator[object], file: Location) -> Iterator[object]:
    try:
        yield from records
    except UserError:
        raise
    except Exception as error:  # The readers' errors have no other base in common.
        raise UserError(f"Cannot read {file}: {error}") from error


def _array_records(file: Path) -> Iterator[bytes]:
    from array_record.python.array_record_module import ArrayRecordReader

    reader = ArrayRecordReader(str(file))
    try:
        count = reader.num_records()
        for start in range(0, count, RECORDS_PER_READ):
            yield from reader.read(start, min(start + RECORDS_PER_READ, count))
    finally:
        reader.close()


def _parquet_records(file: Path) -> Iterator[bytes]:
    return (row["data"] for row in parquet_rows(file, "data"))


def _tfrecords(file: Path) -> Iterator[bytes]:
    try:
        import tensorflow
    except ImportError as error:
        raise UserError(
            f"{file} is a TFRecord file, which needs TensorFlow. Install pretrain's `tfrecord` "
            "extra, or prepare the data set with file_format='array_record'."
        ) from error
    # Left alone, TensorFlow would take the GPU's memory from JAX.
    tensorflow.config.set_visible_devices([], "GPU")
    for batch in tensorflow.data.TFRecordDataset(str(file)).batch(RECORDS_PER_READ):
        yield from batch.numpy()


READERS = {"array_record": _array_records, "parquet": _parquet_records, "tfrecord": _tfrecords}
