"""Reads the result and the metrics of a run directory, whether or not the run has finished."""

import io
import json
from collections import deque
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import json as arrow_json

from norglm.config.stage import RLHF_STAGES, Stage
from norglm.errors import UserError
from norglm.io.schemas import read_stored_fields
from norglm.run import lineage, metrics_log

EXTERNAL_STAGE = "your own"
"""The stage shown for a directory in which a user's own script tracked its energy."""
_MAX_SERIES_LENGTH = 400


class Series(NamedTuple):
    x: NDArray[np.float64]
    y: NDArray[np.float64]

    @classmethod
    def create_empty(cls) -> "Series":
        return cls(np.empty(0), np.empty(0))


@dataclass
class RunReader:
    name: str
    directory: Path

    @cached_property
    def stage(self) -> str:
        run_info = lineage.read_run_info(self.directory)
        return run_info.stage if run_info else EXTERNAL_STAGE

    @cached_property
    def result(self) -> dict[str, Any]:
        """The stored result, which is empty if the run is unfinished."""
        result = read_stored_fields(self.directory / "result.json")
        return result or read_stored_fields(self.directory / "manifest.json")

    @property
    def state(self) -> str:
        if self.result:
            return "finished"
        last_record = self._last_record
        has_diverged = any(last_record.get(metric, 0) is None for metric in ("grad_norm", "val_loss"))
        return f"not finite at step {last_record['step']:,}" if has_diverged else "unfinished"

    @property
    def final_loss(self) -> float | None:
        """The validation loss after the last step, or None if the run is unfinished."""
        return self.result.get("val_loss")

    @cached_property
    def inherited_kwh(self) -> float:
        """The energy of the steps that a branch shares with its parent, which its own log does not count."""
        run_info = lineage.read_run_info(self.directory)
        parent = run_info.parents.get("branch.run") if run_info else None
        parent_directory = lineage.find_parent_directory(parent, self.directory) if parent else None
        if parent_directory is None or not len(self._metrics):
            return 0.0
        parent_run = RunReader(parent_directory.name, parent_directory)
        is_shared = parent_run._read_column("step") < self._read_column("step")[0]
        return float(np.nanmax(parent_run._read_column("kwh")[is_shared], initial=parent_run.inherited_kwh))

    def list_training_steps(self) -> list["RunReader"]:
        """Return the steps of an RLHF run that train a model. Other runs have none."""
        if self.stage not in RLHF_STAGES:
            return []
        steps = (RunReader(f"{self.name}/{name}", self.directory / name) for name in ("sft", "reward", "rl"))
        return [step for step in steps if (step.directory / "run.json").is_file()]

    def read_series(self, x_metric: str, y_metric: str) -> Series:
        """Return the points at which both metrics are finite. A long series is averaged over equal bins."""
        points = np.array([self._read_column(x_metric), self._read_column(y_metric)])
        points = points[:, np.isfinite(points).all(0)]
        if points.shape[1] > _MAX_SERIES_LENGTH:
            bins = np.array_split(points, _MAX_SERIES_LENGTH, axis=1)
            points = np.array([bin_points.mean(1) for bin_points in bins]).T
        return Series(points[0], points[1])

    def read_loss_spikes(self, x_metric: str) -> Series:
        """Return the training loss at each step that is logged as a spike. A non-finite loss is infinity."""
        is_spike = self._read_column("loss_spike") == 1
        losses = np.nan_to_num(self._read_column("loss")[is_spike], nan=np.inf)
        return Series(self._read_column(x_metric)[is_spike], losses)

    def read_position_losses(self) -> Series:
        """Return the final validation loss of each range of positions, by the sequence length at which it ends."""
        losses = self.result.get("val_loss_by_position", {})
        lengths = [int(positions.partition("-")[2]) + 1 for positions in losses]
        return Series(np.array(lengths, np.float64), np.array(list(losses.values()), np.float64))

    def list_metrics(self) -> list[str]:
        return list(self._metrics.column_names)

    def get_latest_value(self, metric: str) -> float | None:
        values = self._metrics[metric].drop_null() if metric in self._metrics.column_names else []
        return values[-1].as_py() if len(values) else None

    def _read_column(self, metric: str) -> NDArray[np.float64]:
        """Return the value of `metric` in each record, which is NaN where it is missing."""
        if metric not in self._metrics.column_names:
            return np.full(len(self._metrics), np.nan)
        values = np.asarray(self._metrics[metric].cast(pa.float64()).to_numpy(), np.float64)
        return values + self.inherited_kwh if metric == "kwh" else values

    @cached_property
    def _last_record(self) -> dict[str, Any]:
        """Unlike `_metrics`, this distinguishes a non-finite value, which is null, from a missing one."""
        last_lines = deque(metrics_log.read_complete_lines(self.directory), maxlen=1) if len(self._metrics) else ()
        return dict(json.loads(last_lines[0])) if last_lines else {}

    @cached_property
    def _metrics(self) -> pa.Table:
        content = b"".join(metrics_log.read_complete_lines(self.directory))
        try:
            return arrow_json.read_json(io.BytesIO(content)) if content else pa.table({})
        except pa.ArrowInvalid:
            path = self.directory / metrics_log.FILE_NAME
            raise UserError(f"{path} is corrupt, or was not written by norglm.") from None


def select_runs(runs: list[RunReader], stage: Stage) -> list[RunReader]:
    """Return the runs and RLHF steps of `stage`."""
    return [run for run in include_training_steps(runs) if run.stage == stage]


def include_training_steps(runs: list[RunReader]) -> list[RunReader]:
    """Return `runs`, with each RLHF run followed by its training steps."""
    return [reader for run in runs for reader in (run, *run.list_training_steps())]
