"""Writes an energy record while a job runs, and reads the running total."""

import math
import socket
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from norglm import hardware
from norglm.energy import records, sensors
from norglm.energy.config import EnergyConfig
from norglm.energy.records import EnergyRecord, TrainingProgress
from norglm.errors import UserError
from norglm.hardware import Device

WRITE_INTERVAL_SECONDS = 10.0  # At most this much time is missing from the log after SIGKILL.


def get_processor_watts(device: Device, config: EnergyConfig) -> float:
    if not (watts := config.watts or device.watts):
        raise UserError(f"The power of {device.name} is unknown. Set it with energy.watts=.")
    return watts


@contextmanager
def track_energy(
    run_directory: Path,
    attempt: int,
    name: str,
    config: EnergyConfig,
    device: Device,
    sensor_ids: Sequence[str] = (),
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[None]:
    """Record the energy of the GPUs in `sensor_ids`, or else of the CPU cores of `device`, while the block runs.

    One process per node or task calls this. `attempt` is the number of the launch, and `name` is part of the file name.
    """
    record = EnergyRecord(
        id=uuid.uuid4().hex,
        attempt=attempt,
        node=socket.gethostname(),
        started=time.time() - (time.monotonic() - clock()),
        device=device.name,
        processors=device.cores or len(sensor_ids),
        watts=get_processor_watts(device, config),
        power_basis="set by the user" if config.watts else device.power_basis,
        pue=config.pue,
        grid=config.grid,
    )
    cpu_counters = sensors.create_cpu_counters(device.cores or hardware.count_cpu_cores())
    processor_counters = sensors.create_gpu_counters(sensor_ids) if sensor_ids else cpu_counters
    host_counters = cpu_counters if sensor_ids else []
    path = run_directory / records.DIRECTORY_NAME / f"attempt-{attempt:03}-{name}-{record.id[:8]}.json"
    start_time = clock()
    stop_event = threading.Event()

    def update_record() -> None:
        if (elapsed_seconds := clock() - start_time) > record.seconds:
            record.seconds = elapsed_seconds
            record.measured_kwh = sensors.read_kwh(processor_counters)
            record.measured_host_kwh = sensors.read_kwh(host_counters)
        record.write(path)

    def update_periodically() -> None:
        while not stop_event.wait(WRITE_INTERVAL_SECONDS):
            with suppress(OSError):  # The values are cumulative, so the next write compensates for a failed one.
                update_record()

    record.write(path)
    writer_thread = threading.Thread(target=update_periodically, daemon=True)
    writer_thread.start()
    try:
        yield
    finally:
        stop_event.set()
        writer_thread.join()
        record.has_ended = True
        update_record()


class EnergyReader:
    """Reports a run's cumulative energy on the main process. It caches the log, so it can be queried at every step."""

    def __init__(self, run_directory: Path) -> None:
        self._run_directory = run_directory
        self._last_read_time = -math.inf
        self._finished_records: list[EnergyRecord] = []
        self._running_records: list[EnergyRecord] = []

    def get_metrics(self, progress: TrainingProgress | None = None, force_sync: bool = False) -> dict[str, float]:
        """Return `kwh`, and `measured_kwh` if every record has a measurement.

        The log is reread and `progress` is written once per `WRITE_INTERVAL_SECONDS`, or now if `force_sync` is set.
        """
        if force_sync or time.monotonic() > self._last_read_time + WRITE_INTERVAL_SECONDS:
            with suppress(OSError):  # On NFS, a file that another node has just replaced can be stale.
                self._reload_records()
                if progress:
                    progress.write(records.get_progress_path(self._run_directory))
        # All nodes start together. Only the first record's start time is used, since other nodes' clocks may differ.
        elapsed_seconds = time.time() - self._running_records[0].started if self._running_records else 0.0
        finished_kwh = sum(record.kwh for record in self._finished_records)
        running_kwh = sum(record.estimate_kwh(elapsed_seconds) for record in self._running_records)
        metrics: dict[str, float] = {"kwh": finished_kwh + running_kwh}
        measurements = [record.measured_kwh for record in (*self._finished_records, *self._running_records)]
        if (measured_kwh := records.sum_measurements(measurements)) is not None:
            metrics["measured_kwh"] = measured_kwh
        return metrics

    def _reload_records(self) -> None:
        log = records.read_energy_records(self._run_directory)
        self._last_read_time = time.monotonic()
        latest_attempt = max((record.attempt for record in log), default=0)
        self._running_records = [record for record in log if record.attempt == latest_attempt and not record.has_ended]
        self._finished_records = [record for record in log if record.attempt < latest_attempt or record.has_ended]
