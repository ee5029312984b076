"""Runs workers in parallel while they compile, and one at a time while they are timed.

A worker that needs much device memory first acquires the device lock. Before it is timed, all
other workers are suspended with SIGSTOP, so that no autotuner or compiler competes with it.
Each worker leads a process group, and only those groups are sent signals.
"""

import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from harness.worker import (
    EXCLUSIVE,
    EXIT_FILE,
    STATE_FILE,
    TASK_FILE,
    make_command,
    write_json,
)

POLL_SECONDS = 0.05
MEMORY_POLL_SECONDS = 1.0
LOG_TAIL_CHARACTERS = 6000


@dataclass
class Task:
    name: str
    function: str
    """`module:function`. It is called with a `Worker`."""
    options: dict = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    niceness: int = 0


class _Execution:
    """A task, and the state of its process."""

    def __init__(self, task: Task, directory: Path) -> None:
        self.task, self.directory = task, directory
        self.process: subprocess.Popen | None = None
        self.status = "not started"
        self.state: dict = {"result": {}, "request": None}
        self.granted_request: str | None = None
        self.timeline: dict[str, float] = {}

    @property
    def is_running(self) -> bool:
        return self.status == "running"

    @property
    def is_waiting(self) -> bool:
        return self.is_running and self.state["request"] != self.granted_request

    def start(self) -> None:
        task = self.task
        self.directory.mkdir()
        write_json(self.directory / TASK_FILE, {"function": task.function, "options": task.options})
        # Caches are separate, because a suspended process could hold a lock in a shared one.
        caches = {
            name: str(self.directory / name.lower())
            for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
        }
        with (self.directory / "log").open("wb") as log:
            self.process = subprocess.Popen(
                ["nice", "-n", str(task.niceness), *make_command(self.directory)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                bufsize=0,
                env=os.environ | caches | task.environment,
                process_group=0,
            )
        self.status = "running"

    def read_state(self) -> None:
        with suppress(FileNotFoundError):
            self.state = json.loads((self.directory / STATE_FILE).read_text())

    def send_signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.process.pid, number)

    def finish(self, status: str) -> None:
        self.send_signal(signal.SIGKILL)  # Also after a normal exit, for its subprocesses.
        with suppress(subprocess.TimeoutExpired):  # A process can hang inside the GPU driver.
            self.process.wait(2)
        self.process.stdin.close()
        self.status = status
        self.read_state()
        write_json(self.directory / EXIT_FILE, self.process.returncode)

    def to_json(self) -> dict:
        record = {"status": self.status, **self.state["result"], "timeline": self.timeline}
        if self.process and not self.is_running:
            log = (self.directory / "log").read_text(errors="replace")
            record["log_tail"] = log[-LOG_TAIL_CHARACTERS:]
        return record


def get_free_gpu_memory() -> float:
    """In bytes, of the first visible GPU. Infinite if `nvidia-smi` gives no value."""
    device = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    command = ["nvidia-smi", "-i", device, "--query-gpu=memory.free", "--format=csv,noheader"]
    try:
        return int(subprocess.check_output(command, timeout=2).split()[0]) * 2**20
    except (OSError, subprocess.SubprocessError, ValueError, IndexError):
        return float("inf")


class Scheduler:
    """`tasks` are in order of priority. `job_count` excludes those waiting for the lock."""

    def __init__(
        self,
        tasks: list[Task],
        directory: Path,
        *,
        job_count: int,
        lock_timeout: float,
        save_results: Callable[[dict[str, dict]], None],
    ) -> None:
        self._executions = [_Execution(task, directory / task.name) for task in tasks]
        self._job_count, self._lock_timeout = job_count, lock_timeout
        self._save_results = save_results
        self._holder: _Execution | None = None
        self._start_time, self._next_memory_poll = time.monotonic(), 0.0

    def run(self, timeout: float) -> None:
        """Return when all tasks have ended, or kill the remaining ones after `timeout` seconds."""
        try:
            while self._elapsed < timeout and self._get_unfinished():
                self._poll_workers()
                self._grant_request()
                self._start_workers()
                time.sleep(POLL_SECONDS)
        finally:
            running = [execution for execution in self._executions if execution.is_running]
            for execution in running:
                execution.send_signal(signal.SIGKILL)
            for execution in running:
                self._finish(execution, "deadline" if self._elapsed >= timeout else "interrupted")
            self._save()

    @property
    def _elapsed(self) -> float:
        return time.monotonic() - self._start_time

    def _get_unfinished(self) -> list[_Execution]:
        return [e for e in self._executions if e.is_running or not e.process]

    def _record_event(self, execution: _Execution, event: str) -> None:
        execution.timeline.setdefault(event, round(self._elapsed, 2))

    def _start_workers(self) -> None:
        if self._holder and self._holder.granted_request == EXCLUSIVE:
            return
        active = [execution for execution in self._get_unfinished() if not execution.is_waiting]
        for execution in active[: self._job_count]:
            if not execution.process:
                execution.start()
                self._record_event(execution, "started")

    def _poll_workers(self) -> None:
        for execution in self._executions:
            if not execution.is_running:
                continue
            execution.read_state()
            if execution.is_waiting:
                self._record_event(execution, "ready")
            if (exit_code := execution.process.poll()) is not None:
                self._finish(execution, "failed" if exit_code else "ok")
            elif (
                execution is self._holder
                and self._elapsed > execution.timeline["locked"] + self._lock_timeout
            ):
                self._finish(execution, "timeout")

    def _grant_request(self) -> None:
        self._holder = holder = self._holder or self._choose_holder()
        if not holder or not holder.is_waiting:
            return
        self._record_event(holder, "locked")
        holder.granted_request = holder.state["request"]
        if holder.granted_request == EXCLUSIVE:
            self._record_event(holder, "exclusive")
            self._signal_others(signal.SIGSTOP)
        with suppress(BrokenPipeError):
            holder.process.stdin.write(b"\n")

    def _choose_holder(self) -> _Execution | None:
        """The first waiting worker that fits in free memory. Other workers free theirs on exit."""
        waiting = [execution for execution in self._executions if execution.is_waiting]
        if not waiting or self._elapsed < self._next_memory_poll:
            return None
        free_bytes = get_free_gpu_memory()
        for execution in waiting:
            if execution.state["memory_bytes"] <= free_bytes:
                return execution
        if len(waiting) == len(self._get_unfinished()):
            return min(waiting, key=lambda execution: execution.state["memory_bytes"])
        self._next_memory_poll = self._elapsed + MEMORY_POLL_SECONDS
        return None

    def _signal_others(self, number: int) -> None:
        for execution in self._executions:
            if execution.is_running and execution is not self._holder:
                execution.send_signal(number)

    def _finish(self, execution: _Execution, status: str) -> None:
        execution.finish(status)
        self._record_event(execution, "ended")
        if execution is self._holder:
            self._holder = None
            self._signal_others(signal.SIGCONT)
        print(f"{self._elapsed:4.0f} s  {execution.task.name}: {status}", file=sys.stderr)
        self._save()

    def _save(self) -> None:
        self._save_results({e.task.name: e.to_json() for e in self._executions})
