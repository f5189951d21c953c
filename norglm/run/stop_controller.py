"""Requests for a run to save and stop: a signal, a stop file or a deadline."""

import enum
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from norglm.errors import Stopped
from norglm.run.config import StopConfig

STOP_FILE = "STOP"
EXIT_OUT_OF_TIME = 75  # EX_TEMPFAIL: run the command again.
EXIT_STOP_REQUESTED = 3


class StopReason(enum.IntEnum):
    """If the ranks have different reasons the maximum applies, so a user's request overrides a deadline."""

    NONE = 0
    DEADLINE = 1
    SIGUSR1 = 2
    SIGTERM = 3
    SIGINT = 4
    FILE = 5


class StopController:
    """Tracks the stop requests of one process. `config.after_hours` counts from its construction."""

    def __init__(self, run_directory: Path, config: StopConfig) -> None:
        self._stop_file = run_directory / STOP_FILE
        self._signal_reason = StopReason.NONE
        self._deadline = math.inf
        now = time.time()
        if config.after_hours:
            self._deadline = now + 3600 * config.after_hours
        if (job_end_time := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():
            # A job that is shorter than the margin should still spend most of its time training.
            margin_seconds = min(60 * config.margin_minutes, max(int(job_end_time) - now, 0) / 2)
            self._deadline = min(self._deadline, int(job_end_time) - margin_seconds)

    def get_stop_reason(self, check_stop_file: bool) -> StopReason:
        """Return this process's reason to stop. Only one rank needs `check_stop_file`, which accesses the disk."""
        if check_stop_file and self._stop_file.exists():
            return StopReason.FILE
        if self._signal_reason:
            return self._signal_reason
        return StopReason.DEADLINE if time.time() >= self._deadline else StopReason.NONE

    @contextmanager
    def catch_signals(self) -> Iterator[None]:
        """Record SIGUSR1, SIGTERM and SIGINT as stop requests, and restore the previous handlers on exit."""
        with ExitStack() as exit_stack:
            if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
                for signal_number in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT):
                    previous_handler = signal.signal(signal_number, self._handle_signal)
                    exit_stack.callback(signal.signal, signal_number, previous_handler)
            yield

    def _handle_signal(self, signal_number: int, frame: object) -> None:
        if signal_number == signal.SIGINT:
            signal.signal(signal_number, signal.default_int_handler)
            os.write(2, b"\nSaving after this step. Press Ctrl-C again to quit without saving.\n")
        self._signal_reason = max(self._signal_reason, StopReason[signal.Signals(signal_number).name])

    def acknowledge_stop(self, reason: StopReason, saved_progress: str) -> Stopped:
        """Delete the stop file if it is the `reason`, and return the exception to raise. Call it after saving."""
        if reason == StopReason.FILE:
            self._stop_file.unlink(missing_ok=True)
        descriptions = {
            StopReason.DEADLINE: "the deadline",
            StopReason.SIGINT: "Ctrl-C",
            StopReason.FILE: str(self._stop_file),
        }
        cause = descriptions.get(reason, reason.name)
        return Stopped(
            f"Saved {saved_progress} and stopped because of {cause}. Run the same command to resume.",
            EXIT_OUT_OF_TIME if reason <= StopReason.SIGUSR1 else EXIT_STOP_REQUESTED,
        )
