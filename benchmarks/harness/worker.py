"""The entry point of a worker process, and its side of the scheduler's protocol.

    python -m harness.worker DIRECTORY [MODULE:FUNCTION]

The worker reads `task.json` in DIRECTORY, and publishes its results and requests in `state.json`.
The scheduler grants each request with one line on stdin. Grants last until the process exits.
"""

import json
import os
import pkgutil
import subprocess
import sys
import time
import traceback
from pathlib import Path

TASK_FILE, STATE_FILE, EXIT_FILE = "task.json", "state.json", "exit_code"
DEVICE, EXCLUSIVE = "device", "exclusive"
GIB = 2**30


def write_json(path: Path, value: object) -> None:
    """Replace `path` atomically."""
    temporary_path = path.with_name(path.name + ".partial")
    temporary_path.write_text(json.dumps(value, indent=1) + "\n")
    temporary_path.replace(path)


def make_command(directory: Path, *function: str) -> list[str]:
    return [sys.executable, "-m", "harness.worker", str(directory), *function]


class Worker:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        task = json.loads((directory / TASK_FILE).read_text())
        self.function, self.options = task["function"], task["options"]
        self._state: dict = {"result": {}, "request": None, "memory_bytes": 0}

    def report(self, **values: object) -> None:
        """Add `values` to the result. They are kept if the worker later fails or is killed."""
        self._state["result"] |= values
        write_json(self.directory / STATE_FILE, self._state)

    def acquire_device(self, memory_bytes: int = 2 * GIB) -> None:
        """Block until no other worker holds the device lock and `memory_bytes` of it are free."""
        if self._state["request"] is None:
            self._send_request(DEVICE, memory_bytes)

    def acquire_machine(self, memory_bytes: int = 2 * GIB) -> None:
        """Acquire the device lock, and block until all other workers are suspended."""
        if self._state["request"] != EXCLUSIVE:
            self._send_request(EXCLUSIVE, memory_bytes)

    def _send_request(self, request: str, memory_bytes: int) -> None:
        self._state |= {"request": request, "memory_bytes": memory_bytes}
        self.report()
        if not sys.stdin.readline():
            raise RuntimeError(f"The scheduler exited before it granted the {request} request.")

    def wait_for_task(self, name: str) -> dict:
        """Block until the task `name` has exited, and return its result."""
        directory = self.directory.with_name(name)
        while not (directory / EXIT_FILE).exists():
            time.sleep(0.1)
        if json.loads((directory / EXIT_FILE).read_text()) != 0:
            raise RuntimeError(f"The {name} task failed.")
        return json.loads((directory / STATE_FILE).read_text())["result"]

    def run_subprocess(self, function: str, **environment: str) -> bool:
        """Call `function` in a new process, whose exit frees its device memory. True on success."""
        command = make_command(self.directory, function)
        return subprocess.run(command, env=os.environ | environment).returncode == 0


def exit_immediately(exit_code: int) -> None:
    """Skip interpreter shutdown, which takes seconds while the device lock is held."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(exit_code)


def main() -> None:
    worker = Worker(Path(sys.argv[1]))
    try:
        pkgutil.resolve_name(sys.argv[2] if sys.argv[2:] else worker.function)(worker)
    except Exception:
        traceback.print_exc()
        exit_immediately(1)
    exit_immediately(0)


if __name__ == "__main__":
    main()
