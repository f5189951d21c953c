"""Times the training steps of one implementation, in a worker process."""

import json
import os
import resource
import sys
import time
from contextlib import ExitStack, contextmanager
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch
from torch.autograd import DeviceType
from transformers import TrainerCallback

from norglm.distributed.context import DistributedContext
from norglm.distributed.device import detect_device
from norglm.run.metrics_log import read_metrics
from norglm.training.metrics_processor import MetricsProcessor

PRETRAIN_EXPORT = ("norglm.pretrain.model_assets.export_checkpoint",)
SILENT_TRAINER_OPTIONS = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True}
_PROFILER = torch.profiler.profile()


def detect_hardware():
    distributed = DistributedContext.from_environment()
    return detect_device(distributed), distributed


def build_trl_arguments(config_class, output_directory, device, is_tuned, **options):
    """Return TRL's arguments for a baseline that `StepTimer` times. `is_tuned` adds its fastest common settings."""
    if is_tuned:
        options |= {
            "gradient_checkpointing": False,
            "optim": "adamw_torch_fused",
            "logging_nan_inf_filter": False,
            "dataloader_pin_memory": device.is_gpu,
        }
    return config_class(
        output_directory, use_cpu=not device.is_gpu, logging_steps=1, **SILENT_TRAINER_OPTIONS, **options
    )


def get_peak_memory_gib():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def wait_for_next_step():
    """Block until the benchmark lets this worker continue. Standard input is a socket to it.

    The instruction `p` profiles the next step, and `w` then writes the profile and the peak memory.
    """
    os.write(0, b".")
    instruction = os.read(0, 1)
    if instruction == b"p":
        _PROFILER.start()
    elif instruction == b"w":
        _PROFILER.stop()
        print(*format_profile(_PROFILER), sep="\n", file=sys.stderr)
        reserved_gib = torch.cuda.max_memory_reserved() / 2**30
        Path(sys.argv[1]).write_text(json.dumps({"peak_gib": get_peak_memory_gib(), "reserved_gib": reserved_gib}))
        wait_for_next_step()


def format_profile(profiler, row_count=40):
    """Yield the kernels by device time, and then the operators by host time."""
    events = profiler.key_averages()
    kernels = [event for event in events if event.device_type == DeviceType.CUDA and not event.is_user_annotation]
    for title, rows in (
        ("kernels", [(event.self_device_time_total, event.count, event.key) for event in kernels]),
        ("host", [(event.self_cpu_time_total, event.count, event.key) for event in events]),
    ):
        yield f"{title}: {sum(row[0] for row in rows) / 1e3:.1f} ms in {sum(row[1] for row in rows)} calls"
        for microseconds, count, name in sorted(rows, reverse=True)[: row_count if title == "kernels" else 12]:
            yield f"{microseconds / 1e3:9.2f} ms {count:6} x {name[:130]}"


def run_worker(measure_steps):
    """Run a worker whose command line is: result path, implementation, arguments.

    `measure_steps(implementation, arguments)` returns the seconds and the loss of each step, and other metrics.
    """
    os.read(0, 1)
    result_path, implementation, *arguments = sys.argv[1:]
    try:
        steps, metrics = measure_steps(implementation, arguments)
        metrics["step_seconds"] = [seconds for seconds, _ in steps]
        metrics["losses"] = [loss for _, loss in steps]
        metrics["peak_gib"] = get_peak_memory_gib()
    except torch.OutOfMemoryError:
        metrics = {"error": "out of memory"}
    Path(result_path).write_text(json.dumps(metrics))


@contextmanager
def disable_saving(export_functions):
    """Skip checkpoints and `export_functions`, since no baseline saves."""
    with ExitStack() as stack:
        for name in ("norglm.training.checkpoint.manager.CheckpointManager.save_checkpoint", *export_functions):
            stack.enter_context(mock.patch(name, return_value=None))
        yield


def time_norglm_steps(run_stage, recipe, export_functions):
    """Run a norglm stage, and return the seconds and the loss of each step."""
    reset_timer = MetricsProcessor.reset_timer

    def wait_and_reset_timer(metrics_processor):
        wait_for_next_step()
        reset_timer(metrics_processor)

    with disable_saving(export_functions), mock.patch.object(MetricsProcessor, "reset_timer", wait_and_reset_timer):
        run_stage(recipe)
    return [
        ((record["tokens"] - previous["tokens"]) / record["tokens_per_s"], record["loss"])
        for previous, record in pairwise([{"tokens": 0}, *read_metrics(Path(recipe.out))])
    ]


class StepTimer(TrainerCallback):
    """Reads the clock after each step's loss has reached the host, as norglm does with log_every=1."""

    def on_train_begin(self, *args, **kwargs):
        self.steps = []
        self._reset_timer()

    def on_log(self, args, state, control, logs, **kwargs):
        if "loss" in logs:
            self.steps.append((time.perf_counter() - self._start_time, float(logs["loss"])))
            self._reset_timer()

    def _reset_timer(self):
        wait_for_next_step()
        self._start_time = time.perf_counter()
