"""Hardware energy counters: NVML or AMD SMI for GPUs, and RAPL for CPUs and memory."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import psutil
import pynvml

from norglm.energy import amd
from norglm.energy.records import sum_measurements

POWERCAP_DIRECTORY = Path("/sys/class/powercap")
_JOULES_PER_KWH = 3.6e6


class EnergyCounter:
    """Accumulates the energy since its creation from a monotonic hardware counter, which may wrap at `max_joules`."""

    def __init__(self, read_counter: Callable[[], float], max_joules: float | None = None) -> None:
        self._read_counter = read_counter
        self._max_joules = max_joules
        self._last_reading = read_counter()
        self._total_joules: float | None = 0.0
        self._failure_count = 0

    def read_joules(self) -> float | None:
        """Return the accumulated energy, or None if it is unknown."""
        try:
            reading = self._read_counter()
        except (OSError, pynvml.NVMLError):
            # The next reading compensates for this one. If the GPU has failed, at most one interval is missing.
            self._failure_count += 1
            return self._total_joules if self._failure_count == 1 else None
        self._failure_count = 0
        delta = reading - self._last_reading
        self._last_reading = reading
        if self._total_joules is not None and (delta >= 0 or self._max_joules):
            self._total_joules += delta % self._max_joules if self._max_joules else delta
        else:
            self._total_joules = None  # The driver was reloaded, which resets the counter.
        return self._total_joules


def read_kwh(counters: Sequence[EnergyCounter]) -> float | None:
    joules = sum_measurements([counter.read_joules() for counter in counters])
    return joules / _JOULES_PER_KWH if joules else None  # In a virtual machine a counter may never advance.


def _is_nvidia(sensor_id: str) -> bool:
    return sensor_id.startswith("GPU-")


def create_gpu_counters(sensor_ids: Sequence[str]) -> list[EnergyCounter]:
    """Return counters that cover exactly these GPUs, or none if there are none, as before Volta and for a MIG slice.

    `sensor_ids` come from `devices.get_sensor_id`, since the drivers' indices ignore CUDA_VISIBLE_DEVICES.
    """

    def read_nvml_joules(handle: object) -> float:
        return float(pynvml.nvmlDeviceGetTotalEnergyConsumption(handle)) / 1000

    try:
        if not all(map(_is_nvidia, sensor_ids)):
            return [EnergyCounter(read_joules) for read_joules in amd.create_energy_readers(sensor_ids)]
        pynvml.nvmlInit()
        return [EnergyCounter(partial(read_nvml_joules, pynvml.nvmlDeviceGetHandleByUUID(uuid))) for uuid in sensor_ids]
    except (OSError, pynvml.NVMLError):
        return []


def read_power_limit(sensor_id: str) -> float:
    """Return the GPU's power limit in watts, or 0 if the driver reports none, as for a MIG slice."""
    if not _is_nvidia(sensor_id):
        return amd.read_power_limit(sensor_id)
    try:
        pynvml.nvmlInit()
        return float(pynvml.nvmlDeviceGetPowerManagementLimit(pynvml.nvmlDeviceGetHandleByUUID(sensor_id))) / 1000
    except pynvml.NVMLError:
        return 0.0


def create_cpu_counters(core_count: int) -> list[EnergyCounter]:
    """Return the RAPL counters if the job has all cores of the node. They cover entire sockets, and so other jobs."""

    def read_rapl_joules(path: Path) -> float:
        return int(path.read_text()) / 1e6

    # With hyperthreading, half of a node has as many threads as the node has cores, so the affinity is checked too.
    if core_count < (psutil.cpu_count(logical=False) or 0) or len(os.sched_getaffinity(0)) < (os.cpu_count() or 0):
        return []
    try:
        # `core` and `uncore` are included in `package`, and `psys` includes every zone.
        zones = [
            zone
            for zone in POWERCAP_DIRECTORY.glob("intel-rapl:*")
            if (zone / "name").read_text().startswith(("package", "dram"))
        ]
        return [
            EnergyCounter(partial(read_rapl_joules, zone / "energy_uj"), read_rapl_joules(zone / "max_energy_range_uj"))
            for zone in zones
        ]
    except OSError:  # Most systems let only root read them.
        return []
