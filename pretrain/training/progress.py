"""What a person watching sees: a bar on a terminal, and plain lines anywhere else."""

import logging
import sys
from contextlib import suppress
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from pretrain.training.metrics import VALID

log = logging.getLogger(__name__)


class Display:
    """It is silent where our log messages are, so a Python caller has one switch for both."""

    def __init__(self, step: int, steps: int, tokens_per_step: int) -> None:
        self.steps, self.tokens_per_step = steps, tokens_per_step
        self._bar = Progress(
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}"),
            console=Console(stderr=True),
            refresh_per_second=2,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=steps, completed=step)
        self._on_terminal = sys.stderr.isatty() and log.isEnabledFor(logging.INFO)
        if self._on_terminal:
            self._bar.start()

    def show(self, entry: dict[str, float], *, logged: bool) -> None:
        step, speed = int(entry["step"]), entry["tokens_per_second"]
        left = timedelta(seconds=round((self.steps - step) * self.tokens_per_step / speed))
        usage = f"  MFU {entry['mfu']:.0%}" if "mfu" in entry else ""
        text = f"loss {entry['loss']:.3f}  {speed:,.0f} tokens/s{usage}  {left} left"
        if self._on_terminal:
            self._bar.update(self._task, completed=step, description=text)
        elif logged:
            log.info("step %d/%d  %s", step, self.steps, text)
        scores = [
            f"{name.removeprefix(VALID).replace('_', ' ')} {value:.3f}"
            for name, value in entry.items()
            if name.startswith(VALID)
        ]
        if scores:
            log.info("step %d/%d  held-out %s", step, self.steps, ", ".join(scores))

    def close(self) -> None:
        if self._on_terminal:
            with suppress(OSError):  # The terminal has hung up.
                self._bar.stop()
