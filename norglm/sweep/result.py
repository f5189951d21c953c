"""`sweep.json`: the runs of a sweep and their ranking."""

from typing import Any, Literal

from pydantic import BaseModel

from norglm.io.schemas import VersionedModel
from norglm.io.tables import Cell, Table
from norglm.run.comparison import count_ranking_decimals
from norglm.sweep.grid import format_value

FILE_NAME = "sweep.json"
RunState = Literal["finished", "diverged", "failed", "queued", "unfinished"]


class SweepRun(BaseModel):
    out: str
    settings: dict[str, Any]
    state: RunState
    value: float | None = None
    """The metric of a finished run."""
    kwh: float = 0.0
    error: str | None = None


class Configuration(BaseModel):
    """The runs whose settings differ only in `seed`."""

    settings: dict[str, Any]
    runs: list[SweepRun]
    rank: int | None = None
    """From 1. It is None unless every run has finished, on the validation data that most runs have."""
    mean: float | None = None
    standard_deviation: float | None = None
    """The sample standard deviation over the seeds, if there are several."""
    exceeds_spread: bool | None = None
    """Whether the difference from the best mean exceeds the sum of both standard deviations."""

    def format_state(self) -> str:
        states = [run.state for run in self.runs]
        counts = {state: states.count(state) for state in states}
        return states[0] if len(counts) == 1 else ", ".join(f"{count} {state}" for state, count in counts.items())


class SweepResult(VersionedModel):
    metric: str
    ranking: list[Configuration]
    """Every configuration, with the best first and the unranked ones last."""
    edge_keys: list[str] = []
    """The numeric keys whose best value is the lowest or the highest in the grid."""
    notes: list[str] = []

    @property
    def best(self) -> Configuration | None:
        return self.ranking[0] if self.ranking[0].rank else None

    @property
    def runs(self) -> list[SweepRun]:
        return [run for configuration in self.ranking for run in configuration.runs]

    def table(self) -> Table:
        decimals = count_ranking_decimals([entry.mean for entry in self.ranking if entry.mean is not None])

        def format_number(value: float | None) -> Cell:
            return None if value is None else f"{value:.{decimals}f}"

        columns: dict[str, list[Cell]] = {"Rank": [entry.rank for entry in self.ranking]}
        for key in self.ranking[0].settings:
            columns[key] = [format_value(entry.settings[key]) for entry in self.ranking]
        columns[self.metric] = [format_number(entry.mean) for entry in self.ranking]
        if len(self.ranking[0].runs) > 1:
            labels = {True: "yes", False: "no", None: None}
            columns["Std. dev."] = [format_number(entry.standard_deviation) for entry in self.ranking]
            columns["Gap exceeds spread"] = [labels[entry.exceeds_spread] for entry in self.ranking]
        columns["Wh"] = [1000 * sum(run.kwh for run in entry.runs) or None for entry in self.ranking]
        columns["State"] = [entry.format_state() for entry in self.ranking]
        return Table("Sweep", list(columns), list(zip(*columns.values(), strict=True)), self.notes)
