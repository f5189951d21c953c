"""A run's energy log on disk: one record for each launch and node, and one file with the training progress."""

from collections.abc import Sequence
from pathlib import Path

from norglm.energy.estimate import Grid, estimate_kwh
from norglm.io.schemas import PowerBasis, VersionedModel

DIRECTORY_NAME = "energy"


class EnergyRecord(VersionedModel):
    """The energy use of one node, task or device during one launch."""

    id: str
    """A unique id, by which the record is counted once across copies of a run directory."""
    attempt: int
    """One-based number of the launch."""
    node: str
    started: float
    """Start time in seconds since the Unix epoch."""
    seconds: float = 0.0
    has_ended: bool = False
    """False while the launch runs, and after it was killed."""
    device: str
    processors: int
    """Number of GPUs or CPU cores."""
    watts: float
    """Power of one processor."""
    power_basis: PowerBasis
    pue: float
    grid: Grid
    measured_kwh: float | None = None
    """Energy of the processors according to their hardware counters, without PUE."""
    measured_host_kwh: float | None = None
    """Measured energy of the host's CPUs and memory, if the processors are GPUs."""
    logged_kwh: float | None = None
    """The estimate that `metrics.jsonl` includes, if `watts` or `pue` has been corrected since."""

    def estimate_kwh(self, seconds: float) -> float:
        return estimate_kwh(seconds / 3600, self.processors, self.watts, self.pue)

    @property
    def kwh(self) -> float:
        return self.estimate_kwh(self.seconds)


class TrainingProgress(VersionedModel):
    """Cumulative training progress. Steps that were repeated after a crash count once."""

    steps: int = 0
    samples: int = 0
    tokens: int = 0
    ideal_processor_seconds: float = 0.0
    """Processor time that `tokens` would take at an MFU of 100%, or 0 where MFU does not apply."""


def get_progress_path(run_directory: Path) -> Path:
    return run_directory / DIRECTORY_NAME / "work.json"


def read_energy_records(run_directory: Path) -> list[EnergyRecord]:
    return [EnergyRecord.read(path) for path in sorted((run_directory / DIRECTORY_NAME).glob("attempt-*.json"))]


def truncate_records(records: Sequence[EnergyRecord], logged_kwh: float) -> list[EnergyRecord]:
    """Return the part of a run's `records` that precedes the time at which `metrics.jsonl` has `logged_kwh`."""
    truncated_records = []
    remaining_kwh = logged_kwh
    for attempt in sorted({record.attempt for record in records}):
        if remaining_kwh <= 0:
            break
        launch_records = [record for record in records if record.attempt == attempt]
        launch_kwh = sum(record.logged_kwh or record.kwh for record in launch_records)
        ratio = remaining_kwh / max(launch_kwh, remaining_kwh)
        for record in launch_records:
            totals = record.model_dump(include={"seconds", "measured_kwh", "measured_host_kwh"}, exclude_none=True)
            truncated_records.append(record.model_copy(update={key: ratio * total for key, total in totals.items()}))
        remaining_kwh -= launch_kwh
    return truncated_records


def find_energy_directories(run_directory: Path) -> list[Path]:
    """Return `run_directory` if it has an energy log, and otherwise its subdirectories that do, oldest first."""
    if (run_directory / DIRECTORY_NAME).is_dir():
        return [run_directory]
    start_times = {}
    for log_directory in run_directory.glob(f"*/{DIRECTORY_NAME}"):
        if records := read_energy_records(log_directory.parent):
            start_times[log_directory.parent] = records[0].started
    return sorted(start_times, key=start_times.__getitem__)


def compute_total_kwh(run_directory: Path) -> float:
    directories = find_energy_directories(run_directory)
    return sum(record.kwh for directory in directories for record in read_energy_records(directory))


def sum_measurements(measurements: Sequence[float | None]) -> float | None:
    """Return the sum, or None if any measurement is missing, since a partial sum would be mistaken for the total."""
    available = [measurement for measurement in measurements if measurement is not None]
    return sum(available) if available and len(available) == len(measurements) else None
