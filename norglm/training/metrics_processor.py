"""Keeps each step's metrics on the device until a log step, then writes and displays them."""

import math
import shlex
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple, NoReturn

import torch

from norglm.config.stage import INSPECTABLE_STAGES
from norglm.energy.estimate import format_kwh
from norglm.energy.monitor import EnergyReader
from norglm.energy.records import TrainingProgress
from norglm.errors import UserError
from norglm.io.schemas import Divergence
from norglm.run import metrics_log
from norglm.run.progress import ProgressBar, log_info
from norglm.training.job import TrainingJob
from norglm.training.loss_spikes import WINDOW_STEPS, LossSpikeDetector


@dataclass(frozen=True)
class TrainingPlan:
    """The length of a run, and how its progress is reported."""

    total_steps: int
    count_tokens_through: Callable[[int], int]
    """Returns the number of tokens in all steps up to and including the given one."""
    peak_tokens_per_s: float | None = None
    """The throughput at an MFU of 100%, or None if MFU is not reported."""
    progress_metrics: tuple[str, ...] = ("loss",)
    """The metrics in the progress bar. The validation value of the last one is displayed too. Loss spikes are detected
    only if `loss` is among them, since a policy gradient's loss does not measure progress."""
    embedding_only_steps: int = 0
    """The number of initial steps that update only the embeddings."""
    inherited_steps: int = 0
    """The number of initial steps that the parent of a branch trained."""


class _PendingStep(NamedTuple):
    step: int
    host_metrics: Mapping[str, float]
    loss_and_grad_norm: torch.Tensor


class MetricsProcessor:
    """Every rank calls each method at the same step. Only the main process writes and displays."""

    def __init__(self, job: TrainingJob, plan: TrainingPlan) -> None:
        self._job = job
        self._plan = plan
        self._energy_reader = EnergyReader(job.run_directory)
        self._progress_bar: ProgressBar | None = None
        self._spike_detector: LossSpikeDetector | None = None
        self._pending_steps: list[_PendingStep] = []
        self._records: list[dict[str, float]] = []
        self._consecutive_skipped_steps = 0
        self._validation_text = ""
        self._interval_start = time.perf_counter()

    @contextmanager
    def start_logging(self, completed_steps: int) -> Iterator[None]:
        """Display the progress bar in this context, and start the timer."""
        is_main_process = self._job.distributed.is_main_process
        if is_main_process and "loss" in self._plan.progress_metrics:
            records = metrics_log.read_recent_metrics(self._job.run_directory, completed_steps, WINDOW_STEPS)
            self._spike_detector = LossSpikeDetector(record.get("loss") for record in records)
        with ProgressBar("step", self._plan.total_steps, completed_steps) if is_main_process else nullcontext() as bar:
            self._progress_bar = bar
            self.reset_timer()
            yield

    def count_trained_tokens(self, step: int) -> int:
        """Return the number of tokens up to and including `step`, without those of `train.skip_steps`."""
        count_tokens_through = self._plan.count_tokens_through
        skipped_ranges = self._job.recipe.train.list_skipped_ranges(step)
        skipped_count = sum(
            count_tokens_through(steps[-1]) - count_tokens_through(steps[0] - 1) for steps in skipped_ranges
        )
        return count_tokens_through(step) - skipped_count

    def reset_timer(self) -> None:
        """Start a new interval, so that the throughput excludes validation and checkpointing."""
        self._interval_start = time.perf_counter()

    def record_step(
        self, step: int, loss: torch.Tensor, grad_norm: torch.Tensor, host_metrics: Mapping[str, float]
    ) -> None:
        """Queue the metrics of `step` without waiting for the device. `loss` is this rank's."""
        self._pending_steps.append(_PendingStep(step, host_metrics, torch.stack([loss, grad_norm])))

    def record_skipped_step(self, step: int) -> None:
        """Queue a record without a loss, for a step in `train.skip_steps`."""
        placeholder = torch.zeros(2, device=self._job.distributed.device)
        self._pending_steps.append(_PendingStep(step, {"skipped": True}, placeholder))

    def fetch_from_device(self) -> None:
        """Average the queued metrics over the ranks and copy them to the host, which waits for the device here."""
        steps, host_metrics, device_metrics = zip(*self._pending_steps, strict=True)
        self._pending_steps = []
        means = torch.stack(device_metrics) / self._job.distributed.world_size
        self._job.distributed.all_reduce_sum(means)
        mean_values = means.tolist()
        token_count = self.count_trained_tokens(steps[-1]) - self.count_trained_tokens(steps[0] - 1)
        throughput = {"tokens_per_s": token_count / (time.perf_counter() - self._interval_start)}
        if self._plan.peak_tokens_per_s:
            throughput["mfu"] = throughput["tokens_per_s"] / self._plan.peak_tokens_per_s
        for step, metrics, (loss, grad_norm) in zip(steps, host_metrics, mean_values, strict=True):
            record = {"step": step, "tokens": self.count_trained_tokens(step)}
            if "skipped" in metrics:
                self._records.append({**record, **metrics})
                continue
            self._records.append({**record, "loss": loss, **metrics, "grad_norm": grad_norm, **throughput})
            self._consecutive_skipped_steps = 0 if math.isfinite(grad_norm) else self._consecutive_skipped_steps + 1

    def write_records(self, validation_metrics: Mapping[str, float], save_seconds: float, fsync: bool) -> None:
        """Append the fetched records to the metrics log, with `validation_metrics` in the last one.

        Raises `UserError` if the run has diverged.
        """
        records = self._records
        self._records = []
        last_record = records[-1]
        last_record |= validation_metrics
        if save_seconds:
            last_record["save_seconds"] = save_seconds
        self._job.distributed.run_on_main_process(self._append_to_log, records, fsync)  # A full disk stops all ranks.
        if self._progress_bar and "skipped" not in last_record:
            self._update_progress_bar(self._progress_bar, last_record)
        if self._consecutive_skipped_steps >= self._job.recipe.train.max_skipped:
            symptom = f"the gradients of {self._consecutive_skipped_steps} steps in a row were not finite"
            self._raise_divergence_error(int(last_record["step"]), symptom)
        if not math.isfinite(validation_metrics.get("val_loss", 0)):
            self._raise_divergence_error(int(last_record["step"]), "the validation loss is not finite")

    def summarize_throughput(self) -> dict[str, float]:
        """Return the throughput, the MFU and the fraction of time spent saving, over the steps of all launches."""
        inherited_tokens = self.count_trained_tokens(self._plan.inherited_steps)
        token_count = inherited_tokens
        total_seconds = 0.0
        ideal_seconds = 0.0
        save_seconds = 0.0
        for record in metrics_log.read_metrics(self._job.run_directory):
            step_seconds = 0 if "skipped" in record else (record["tokens"] - token_count) / record["tokens_per_s"]
            token_count = record["tokens"]
            total_seconds += step_seconds
            ideal_seconds += record.get("mfu", 0) * step_seconds
            save_seconds += record.get("save_seconds", 0)
        total_seconds = total_seconds or math.inf
        return {
            "tokens_per_s": (token_count - inherited_tokens) / total_seconds,
            "mfu": ideal_seconds / total_seconds,
            "save_share": save_seconds / total_seconds,
        }

    def _append_to_log(self, records: list[dict[str, float]], fsync: bool) -> None:
        self._mark_loss_spikes(records)
        progress = self._compute_progress(int(records[-1]["step"]))
        records[-1] |= self._energy_reader.get_metrics(progress, force_sync=fsync)
        metrics_log.append_metrics(self._job.run_directory, records, fsync)

    def _mark_loss_spikes(self, records: list[dict[str, float]]) -> None:
        for record in records:
            if self._spike_detector and self._spike_detector.detect_spike(record.get("loss")):
                record["loss_spike"] = True
                command = f"norglm inspect {shlex.quote(self._job.recipe.out)} --step {record['step']}"
                advice = f" `{command}` shows its batch." if self._job.recipe.stage in INSPECTABLE_STAGES else ""
                log_info(f"Loss spike at step {record['step']:,}: the loss is {record['loss']:.3f}.{advice}")

    def _compute_progress(self, step: int) -> TrainingProgress:
        """Return the work that this run's energy was spent on, which excludes inherited and skipped steps."""
        distributed = self._job.distributed
        node_count = distributed.world_size // distributed.local_world_size
        processor_count = node_count * (self._job.device.cores or distributed.local_world_size)
        inherited_steps = self._plan.inherited_steps
        token_count = self.count_trained_tokens(step) - self.count_trained_tokens(inherited_steps)
        skipped_ranges = self._job.recipe.train.list_skipped_ranges(step)
        skipped_count = sum(len(range(max(steps.start, inherited_steps + 1), steps.stop)) for steps in skipped_ranges)
        step_count = step - inherited_steps - skipped_count
        peak_tokens_per_s = self._plan.peak_tokens_per_s
        return TrainingProgress(
            steps=step_count,
            samples=step_count * self._job.recipe.train.batch_size,
            tokens=token_count,
            ideal_processor_seconds=token_count / peak_tokens_per_s * processor_count if peak_tokens_per_s else 0.0,
        )

    def _update_progress_bar(self, progress_bar: ProgressBar, record: Mapping[str, float]) -> None:
        names = self._plan.progress_metrics
        validation_value = record.get(f"val_{names[-1]}")
        if validation_value is not None:
            self._validation_text = f" (validation {validation_value:.3f})"
        details = [
            "  ".join(f"{name} {record[name]:.3f}" for name in names) + self._validation_text,
            f"{record['tokens_per_s']:,.0f} tokens/s",
        ]
        if "mfu" in record:
            details.append(f"MFU {record['mfu']:.0%}")
        progress_bar.update(int(record["step"]), *details, format_kwh(record["kwh"]))

    def _raise_divergence_error(self, step: int, symptom: str) -> NoReturn:
        path = Divergence.get_path(self._job.run_directory)
        self._job.distributed.run_on_main_process(Divergence(step=step, symptom=symptom).write, path)
        key = self._job.recipe.format_key("optimizer.lr")
        raise UserError(f"The run has diverged: at step {step}, {symptom}. Lower {key}, with a new out=.")
