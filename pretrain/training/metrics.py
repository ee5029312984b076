"""A run's record: `metrics.jsonl`, and the same figures as TensorBoard events."""

import json
import logging
import math
import os
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pretrain import bucket
from pretrain.errors import UserError
from pretrain.files import Location, size_of, write_atomically

METRICS_FILE = "metrics.jsonl"
TENSORBOARD_FOLDER = "tensorboard"
VALID = "valid_"
"""Ahead of the name of each held-out score."""
UPLOAD_SECONDS = 30.0
FLUSH_SECONDS = 10.0

log = logging.getLogger(__name__)


class MetricsLog:
    """Continues the record from `step`. What it held of later steps is about to happen again."""

    def __init__(self, folder: Location, step: int) -> None:
        path = folder / METRICS_FILE
        lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
        kept = [line for line in lines if step_of(line) <= step]
        self._mirror = None
        if not isinstance(folder, Path):
            self._mirror = _Mirror(folder, b"".join(kept))
            folder = self._mirror.local
        path = folder / METRICS_FILE
        write_atomically(path, b"".join(kept))
        self.latest: dict[str, float] = json.loads(kept[-1]) if kept else {}
        self._file = path.open("ab")
        self._events = _Events(folder / TENSORBOARD_FOLDER, step + 1)

    def write(self, entry: dict[str, float]) -> None:
        self.latest = entry
        finite = {name: value for name, value in entry.items() if math.isfinite(value)}
        line = json.dumps({name: finite.get(name) for name in entry})  # JSON has no NaN.
        with self._writing():
            self._file.write(line.encode() + b"\n")
            self._file.flush()
            self._events.add(int(finite.pop("step")), finite)

    def flush(self) -> None:
        """Returns once the record would outlive this machine. Call it before a checkpoint."""
        with self._writing():
            self._events.flush()
            os.fsync(self._file.fileno())
        if self._mirror:
            self._mirror.upload()

    def close(self) -> None:
        for file in (self._file, self._events.writer):
            # What they still hold comes after the last checkpoint, and will happen again.
            with suppress(OSError):
                file.close()
        if self._mirror:
            self._mirror.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"The metrics could not be written in {Path(self._file.name).parent}"
                f" ({error.strerror}). Once that is mended, the same command resumes."
            ) from error


class _Events:
    """`SummaryWriter`'s thread dies on a full disk, and its callers then wait for ever."""

    def __init__(self, folder: Path, first_step: int) -> None:
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto import event_pb2

        folder.mkdir(exist_ok=True)
        self.writer = EventsWriter(str(folder / "events"), f".{os.getpid()}")
        self._event, self._flushed = event_pb2.Event, -math.inf
        # This has TensorBoard drop what earlier files hold from that step on.
        self.writer.write_event(self._event(step=first_step, session_log={"status": "START"}))

    def add(self, step: int, figures: dict[str, float]) -> None:
        summary = {"value": [{"tag": name, "simple_value": x} for name, x in figures.items()]}
        self.writer.write_event(self._event(step=step, wall_time=time.time(), summary=summary))
        if time.monotonic() - self._flushed > FLUSH_SECONDS:
            self.flush()

    def flush(self) -> None:
        self.writer.flush()
        self._flushed = time.monotonic()


class _Mirror:
    """An object cannot be appended to, so the record grows on the disk and is uploaded whole."""

    def __init__(self, folder: Location, kept: bytes) -> None:
        path = folder / METRICS_FILE
        self._metrics = bucket.OwnObject(path, bucket.describe(path)["generation"])
        self._metrics.replace(kept)
        self._folder, self.local = folder, Path(tempfile.mkdtemp(prefix="pretrain-metrics-"))
        self._sent = {self.local / METRICS_FILE: len(kept)}
        self._turn, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._keep_uploading, name="metrics", daemon=True).start()

    def upload(self) -> None:
        with self._turn:
            for file in [self.local / METRICS_FILE, *self.local.glob(f"{TENSORBOARD_FOLDER}/*")]:
                if size_of(file) <= self._sent.get(file, 0):
                    continue
                content = file.read_bytes()
                try:
                    if file.name != METRICS_FILE:
                        bucket.write(self._folder / TENSORBOARD_FOLDER / file.name, content)
                    elif not self._metrics.replace(content[: content.rfind(b"\n") + 1]):
                        return  # Another process has taken the run over.
                except UserError as error:
                    log.warning("%s", error)  # That is no reason to lose a checkpoint.
                    return
                self._sent[file] = len(content)

    def close(self) -> None:
        self._closed.set()
        self.upload()
        with self._turn:
            shutil.rmtree(self.local)

    def _keep_uploading(self) -> None:
        while not self._closed.wait(UPLOAD_SECONDS):
            self.upload()


def step_of(line: bytes) -> float:
    """A line that a crash cut short counts as later than any."""
    try:
        return json.loads(line)["step"] if line.endswith(b"\n") else math.inf
    except (ValueError, KeyError, TypeError):
        return math.inf
