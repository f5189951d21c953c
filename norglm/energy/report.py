"""The energy report of one or more runs, as in Tables 11 and 12 of the NorGLM paper."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from pydantic import BaseModel

from norglm.energy.estimate import Grid, estimate_kwh
from norglm.energy.records import (
    EnergyRecord,
    TrainingProgress,
    find_energy_directories,
    get_progress_path,
    read_energy_records,
    sum_measurements,
    truncate_records,
)
from norglm.errors import UserError
from norglm.io.tables import Cell, Table

NOT_MEASURED = "not measured"
_ROW_LABELS = {
    "hours": "Time (h)",
    "samples_per_s": "Samples/s",
    "steps_per_s": "Steps/s",
    "tokens_per_s": "Tokens/s",
    "mfu": "MFU (%)",
    "device": "Device",
    "processors": "GPUs or cores",
    "tdp": "TDP (W)",
    "pue": "PUE",
    "kwh": "Estimated kWh",
    "measured_kwh": "Measured kWh",
    "measured_host_kwh": "Measured kWh, host",
    "kwh_per_billion_tokens": "Estimated kWh/1B tokens",
    "kg_co2e": "CO2e (kg)",
}


class EnergyTotals(BaseModel):
    hours: float
    kwh: float
    """Estimated energy."""
    measured_kwh: float | None = None
    measured_host_kwh: float | None = None
    kg_co2e: float
    """Emissions of the estimated energy."""


class RunEnergy(EnergyTotals):
    """The energy of one run. `processors`, `tdp` and `pue` are weighted means, so that Eq. 1 gives `kwh`.

    Throughput covers the run's entire history, including any part that it shares with a copy.
    """

    run: str
    device: str | None = None
    processors: float
    tdp: float
    pue: float
    samples_per_s: float | None = None
    steps_per_s: float | None = None
    tokens_per_s: float | None = None
    mfu: float | None = None
    kwh_per_billion_tokens: float | None = None
    ledger: list[dict[str, object]] = []
    """The energy records that are counted for this run."""


class EnergyReport(EnergyTotals):
    runs: list[RunEnergy]
    grids: list[Grid]
    notes: list[str] = []

    @property
    def grid(self) -> str:
        return " and ".join(map(str, self.grids))

    def table(self) -> Table:
        """Return a table with a column for each run, and one for the total if there are several."""
        columns: list[EnergyTotals] = [*self.runs, self] if len(self.runs) > 1 else [*self.runs]
        header = ["", *(getattr(column, "run", "Total") for column in columns)]
        rows = [[label, *(_get_cell(column, key) for column in columns)] for key, label in _ROW_LABELS.items()]
        non_empty_rows = [row for row in rows if any(value is not None for value in row[1:])]
        notes = [
            "Estimated: hours x processors x TDP x PUE / 1000. Measured: the processors' energy counters, without PUE.",
            f"CO2e is based on the estimate, at {self.grid}.",
        ]
        return Table("Energy", header, non_empty_rows, notes + self.notes)


def _get_cell(column: EnergyTotals, key: str) -> Cell:
    value: Cell = getattr(column, key, None)
    if isinstance(value, float) and key in ("processors", "tdp"):
        return round(value) if abs(value - round(value)) < 0.002 * value else value
    if isinstance(value, float) and key == "mfu":
        return 100 * value
    return NOT_MEASURED if value is None and key == "measured_kwh" else value


def build_report(
    runs: dict[str, Path],
    grid: Grid | None = None,
    notes: Sequence[str] = (),
    kwh_limits: Mapping[Path, float] | None = None,
) -> EnergyReport:
    """Return the report for `runs`, which maps names to run directories.

    A run that consists of steps has an entry for each. A record is counted once, even if several copies of a run
    directory contain it. `grid` replaces the grids that the runs recorded. A run in `kwh_limits` counts only
    until it had logged that energy.
    """
    directories = {
        str(Path(name, directory.relative_to(run_directory))): directory
        for name, run_directory in runs.items()
        for directory in find_energy_directories(run_directory)
    }
    histories = {name: read_energy_records(directory) for name, directory in directories.items()}
    if not any(histories.values()):
        raise UserError(f"{' and '.join(runs)} has no energy log. Pass the `out` directory of a run.")
    counted_histories = {
        name: truncate_records(history, kwh_limits[directories[name]])
        if kwh_limits and directories[name] in kwh_limits
        else history
        for name, history in histories.items()
    }
    owner_names = _assign_records_to_runs(counted_histories)

    run_energies: list[RunEnergy] = []
    counted_records: list[EnergyRecord] = []
    sharing_notes: list[str] = []
    for name, stored_history in counted_histories.items():
        history = [record.model_copy(update={"grid": grid or record.grid}) for record in stored_history]
        if run_records := [record for record in history if owner_names[record.id] == name]:
            progress = TrainingProgress.read_if_exists(get_progress_path(directories[name])) or TrainingProgress()
            run_energies.append(_summarize_run(name, run_records, _compute_throughput(histories[name], progress)))
            counted_records += run_records
        if other_names := sorted({owner_names[record.id] for record in history} - {name}):
            sharing_notes.append(f"The history that {name} shares with {' and '.join(other_names)} is counted there.")

    grids = list(dict.fromkeys(record.grid for record in counted_records))
    assumed_watts = {record.watts for record in counted_records if record.power_basis == "assumed"}
    assumption_notes = [f"{watts:g} W for a CPU core is assumed." for watts in assumed_watts]
    return _sum_runs(run_energies, grids, [*assumption_notes, *sharing_notes, *notes])


def build_hypothetical_report(hours: float, processors: int, tdp: float, pue: float, grid: Grid) -> EnergyReport:
    """Return the report for a run that is described only by the terms of Eq. 1."""
    kwh = estimate_kwh(hours, processors, tdp, pue)
    run_energy = RunEnergy(
        run="Given", hours=hours, processors=processors, tdp=tdp, pue=pue, kwh=kwh, kg_co2e=grid.compute_kg_co2e(kwh)
    )
    return _sum_runs([run_energy], [grid])


def _assign_records_to_runs(histories: dict[str, list[EnergyRecord]]) -> dict[str, str]:
    """Return the name of the run that each record id is counted for.

    A copy may contain an earlier state of a record, so the longest state is used. A tie goes to the run with the
    shorter history.
    """
    total_seconds = {name: sum(record.seconds for record in history) for name, history in histories.items()}
    named_records = [(name, record) for name, history in histories.items() for record in history]
    owner_names: dict[str, str] = {}
    for name, record in sorted(named_records, key=lambda pair: (-pair[1].seconds, total_seconds[pair[0]])):
        owner_names.setdefault(record.id, name)
    return owner_names


def _sum_runs(runs: list[RunEnergy], grids: list[Grid], notes: Sequence[str] = ()) -> EnergyReport:
    return EnergyReport(
        hours=sum(run.hours for run in runs),
        kwh=sum(run.kwh for run in runs),
        measured_kwh=sum_measurements([run.measured_kwh for run in runs]),
        measured_host_kwh=sum_measurements([run.measured_host_kwh for run in runs if run.device != "CPU"]),
        kg_co2e=sum(run.kg_co2e for run in runs),
        runs=runs,
        grids=grids,
        notes=list(notes),
    )


def _summarize_run(name: str, records: list[EnergyRecord], throughput: dict[str, float | None]) -> RunEnergy:
    seconds = _compute_active_seconds(records)
    kwh = sum(record.kwh for record in records)
    processor_seconds = sum(record.seconds * record.processors for record in records)
    joules = sum(record.seconds * record.processors * record.watts for record in records)
    non_empty_records = sorted((record for record in records if record.seconds), key=lambda record: record.seconds)
    # The record of each GPU may include the same host. The longest one is used.
    host_measurements = {(record.attempt, record.node): record.measured_host_kwh for record in non_empty_records}
    return RunEnergy(
        run=name,
        hours=seconds / 3600,
        kwh=kwh,
        measured_kwh=sum_measurements([record.measured_kwh for record in non_empty_records]),
        measured_host_kwh=sum_measurements(list(host_measurements.values())),
        kg_co2e=sum(record.grid.compute_kg_co2e(record.kwh) for record in records),
        device=", ".join(dict.fromkeys(record.device for record in records)),
        processors=_compute_ratio(processor_seconds, seconds) or records[0].processors,
        tdp=_compute_ratio(joules, processor_seconds) or records[0].watts,
        pue=_compute_ratio(3.6e6 * kwh, joules) or records[0].pue,
        **throughput,
        ledger=[
            record.model_dump(exclude={"format_version", "logged_kwh"}) | {"kwh": record.kwh} for record in records
        ],
    )


def _compute_throughput(history: list[EnergyRecord], progress: TrainingProgress) -> dict[str, float | None]:
    """Return the rates of a run. `progress` is cumulative, so `history` must include records shared with copies."""
    seconds = _compute_active_seconds(history)
    processor_seconds = sum(record.seconds * record.processors for record in history)
    return {
        "samples_per_s": _compute_ratio(progress.samples, seconds),
        "steps_per_s": _compute_ratio(progress.steps, seconds),
        "tokens_per_s": _compute_ratio(progress.tokens, seconds),
        "mfu": _compute_ratio(progress.ideal_processor_seconds, processor_seconds),
        "kwh_per_billion_tokens": _compute_ratio(1e9 * sum(record.kwh for record in history), progress.tokens),
    }


def _compute_ratio(numerator: float, denominator: float) -> float | None:
    return numerator / denominator if numerator and denominator else None


def _compute_active_seconds(records: list[EnergyRecord]) -> float:
    """Return the length of the union of the records' intervals: concurrent nodes count once, queue time not at all."""
    total_seconds = 0.0
    latest_end = 0.0
    for start, end in sorted((record.started, record.started + record.seconds) for record in records):
        total_seconds += max(0.0, end - max(start, latest_end))
        latest_end = max(latest_end, end)
    return total_seconds
