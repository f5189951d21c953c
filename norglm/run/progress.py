"""Progress on standard error: a bar on a terminal, and plain lines in a job's log."""

import sys
import time
from datetime import timedelta
from typing import Self

from rich import progress
from rich.console import Console
from rich.table import Column

LOG_INTERVAL_SECONDS = 15.0


def log_info(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


class ProgressBar:
    """Shows progress towards `total` items of `unit`, of which earlier launches have finished `completed`."""

    def __init__(self, unit: str, total: int, completed: int = 0) -> None:
        self._unit = unit
        self._total = total
        self._initially_completed = completed
        self._start_time = time.monotonic()
        self._next_log_time = 0.0
        self._is_terminal = sys.stderr.isatty()
        self._bar = progress.Progress(
            progress.BarColumn(bar_width=12),
            progress.TextColumn("{task.description}", markup=False, table_column=Column(no_wrap=False)),
            console=Console(stderr=True),
            auto_refresh=False,
        )
        self._task = self._bar.add_task(f"{unit} {completed}/{total}", total=total, completed=completed)

    def __enter__(self) -> Self:
        if self._is_terminal:
            self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_terminal:
            self._bar.stop()

    def update(self, completed: int, *details: str) -> None:
        now = time.monotonic()
        seconds_per_item = (now - self._start_time) / (completed - self._initially_completed)
        remaining_time = timedelta(seconds=round(seconds_per_item * (self._total - completed)))
        text = "  ".join([f"{self._unit} {completed}/{self._total}", *details, f"{remaining_time} left"])
        if self._is_terminal:
            self._bar.update(self._task, completed=completed, description=text, refresh=True)
        elif now >= self._next_log_time or completed == self._total:
            self._next_log_time = now + LOG_INTERVAL_SECONDS
            log_info(text)
