"""Energy tracking for your own training code.

Example:
    from norglm.energy.hook import track

    with track("runs/mine"):
        train()
"""

import dataclasses
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock, Timeout

from norglm import hardware
from norglm.energy import devices, records
from norglm.energy.config import EnergyConfig
from norglm.energy.monitor import EnergyReader, track_energy
from norglm.energy.records import TrainingProgress
from norglm.io import files

_WANDB_INTERVAL_SECONDS = 1.0  # Logging to wandb takes about a millisecond.


class EnergyTracker:
    """The object that `track` yields."""

    def __init__(self, run_directory: Path, is_main_process: bool) -> None:
        self._reader = EnergyReader(run_directory)
        self._is_main_process = is_main_process
        self._last_log_time = 0.0
        self._progress: TrainingProgress | None = None

    def reached(self, steps: int, samples: int = 0, tokens: int = 0) -> dict[str, float]:
        """Record the cumulative progress of all processes, from which `norglm energy` computes throughput.

        Return the cumulative `kwh`, and `measured_kwh` if there is a sensor. Both are logged to an active wandb run.
        """
        self._progress = TrainingProgress(steps=steps, samples=samples, tokens=tokens)
        return self._log_metrics()

    def _log_metrics(self, force_sync: bool = False) -> dict[str, float]:
        metrics = self._reader.get_metrics(self._progress if self._is_main_process else None, force_sync)
        is_due = force_sync or time.monotonic() > self._last_log_time + _WANDB_INTERVAL_SECONDS
        if self._is_main_process and is_due and (wandb_run := getattr(sys.modules.get("wandb"), "run", None)):
            wandb_run.log(metrics, commit=False)
            self._last_log_time = time.monotonic()
        return metrics


@contextmanager
def track(
    out: str | Path, gpus: Sequence[int] | None = None, clock: Callable[[], float] = time.monotonic, **settings: Any
) -> Iterator[EnergyTracker]:
    """Write an energy log in `out/energy` while the block runs.

    Every process of a job may call this. Each device is counted once.

    Args:
        out: The output directory.
        gpus: The torch indexes of the GPUs in use, or `[]` to track the CPU. The default is this process's GPU under
            a distributed launcher, and otherwise all visible GPUs.
        clock: Returns the current time, on the scale of `time.monotonic`.
        **settings: Keys of a recipe's `energy` section, such as `pue=1.2`.
    """
    run_directory = Path(out)
    config = EnergyConfig(**settings)
    hostname = socket.gethostname()
    lock_directory = run_directory / records.DIRECTORY_NAME / ".claims"
    lock_directory.mkdir(parents=True, exist_ok=True)
    gpu_indexes = _get_default_gpu_indexes() if gpus is None else gpus
    with ExitStack() as exit_stack:
        with FileLock(lock_directory / "turn"):
            attempt = _get_attempt_number(run_directory, lock_directory)
            gpus_by_sensor_id = {devices.get_sensor_id(index): devices.get_gpu_device(index) for index in gpu_indexes}
            for sensor_id, gpu in gpus_by_sensor_id.items():
                name = f"{hostname}-{sensor_id.replace(':', '-')}"
                if _try_lock(lock_directory / f"{name}.lock", exit_stack):
                    exit_stack.enter_context(
                        track_energy(run_directory, attempt, name, config, gpu, [sensor_id], clock)
                    )
            if not gpu_indexes:
                name = f"{hostname}-cores-{files.hash_values(sorted(os.sched_getaffinity(0)))[:8]}"
                if core_count := _lock_cores(lock_directory / name, exit_stack):
                    cpu = dataclasses.replace(hardware.get_local_cpu(), cores=core_count)
                    exit_stack.enter_context(track_energy(run_directory, attempt, name, config, cpu, clock=clock))
        tracker = EnergyTracker(run_directory, is_main_process=os.environ.get("RANK", "0") == "0")
        try:
            yield tracker
        finally:
            exit_stack.close()
            tracker._log_metrics(force_sync=True)


def _get_default_gpu_indexes() -> Sequence[int]:
    gpu_count = torch.cuda.device_count()
    is_distributed = int(os.environ.get("WORLD_SIZE", 1)) > 1 and "LOCAL_RANK" in os.environ
    return [int(os.environ["LOCAL_RANK"]) % gpu_count] if gpu_count and is_distributed else range(gpu_count)


def _get_attempt_number(run_directory: Path, lock_directory: Path) -> int:
    """Return the number of the launch in progress, or of the next one if no process is tracking a device."""
    is_in_progress = any(_is_locked(path) for path in lock_directory.glob("*.lock"))
    latest_attempt = max((record.attempt for record in records.read_energy_records(run_directory)), default=0)
    return latest_attempt if is_in_progress else latest_attempt + 1


def _lock_cores(lock_prefix: Path, exit_stack: ExitStack) -> int:
    """Lock one core for each of torch's threads, among those that no other process has locked. Return the count."""
    core_count = 0
    for core_index in range(hardware.count_cpu_cores()):
        if core_count < torch.get_num_threads():
            core_count += _try_lock(Path(f"{lock_prefix}-{core_index}.lock"), exit_stack)
    return core_count


def _try_lock(path: Path, exit_stack: ExitStack) -> bool:
    if _is_locked(path):
        return False
    exit_stack.enter_context(FileLock(path, thread_local=False))
    return True


def _is_locked(path: Path) -> bool:
    try:
        with FileLock(path, blocking=False):
            return False
    except Timeout:
        return True
