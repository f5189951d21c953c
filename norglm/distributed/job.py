"""The lifecycle of a run on all ranks: the directory lock, energy tracking, stop signals, wandb and the result.

Every rank executes a stage in this order:

    with open_run(job, stop_controller) as run:
        ...                       # Return early if the run directory has a finished result.
        run.record_launch(parent_locations, input_fingerprints)
        run.start()
        ...                       # Load the model and the checkpoint, and rewind the metrics.
        run.on_state_restored()
        ...                       # Train and export.
        return run.finish(result)
"""

import dataclasses
import socket
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from norglm.distributed.context import DistributedContext, init_distributed
from norglm.distributed.device import configure_process, detect_device
from norglm.distributed.interconnect import check_all_reduce
from norglm.distributed.resumable_map import map_resumable
from norglm.energy import monitor
from norglm.energy.devices import get_sensor_id
from norglm.energy.records import compute_total_kwh
from norglm.errors import Stopped, UserError
from norglm.hardware import Device
from norglm.io.hub import is_hub_id
from norglm.io.schemas import RunInfo, RunResult
from norglm.run import lineage, metrics_log, model_card
from norglm.run.config import RunRecipe
from norglm.run.directory import lock_run_directory, read_existing_run, write_launch_record
from norglm.run.stop_controller import StopController
from norglm.run.wandb_sync import check_wandb_installed, sync_to_wandb

_NFS_CACHE_SECONDS = 60  # How long an NFS client may cache the absence of a new file.


@dataclass(frozen=True)
class Job:
    """A recipe that has passed its preflight checks, with the device and the rank that it runs on."""

    recipe: RunRecipe
    device: Device
    distributed: DistributedContext

    @property
    def run_directory(self) -> Path:
        return Path(self.recipe.out)


def set_up_process(recipe: RunRecipe) -> tuple[Device, DistributedContext]:
    """Configure this process for its rank, and check `recipe` against the hardware and the run directory."""
    distributed = DistributedContext.from_environment()
    configure_process(distributed)
    device = detect_device(distributed)
    recipe.check_world_size(distributed.world_size)
    read_existing_run(recipe)  # Rejects a directory with other contents.
    check_wandb_installed(recipe.wandb)
    monitor.get_processor_watts(device, recipe.energy)  # Rejects a device whose power is unknown.
    if recipe.precision == "bf16" and device.is_gpu and not device.bf16:
        raise UserError(f"precision is bf16, but {device.name} does not support bf16. Set precision=fp32.")
    return device, distributed


@contextmanager
def open_run(job: Job, stop_controller: StopController) -> Iterator["ActiveRun"]:
    """Join the process group and lock the run directory. Runs may nest, and then share one `stop_controller`."""
    init_distributed(job.distributed, job.recipe.stop.timeout)
    try:
        # These exit in reverse order: the energy log is closed before the wait for wandb, and the signal handlers
        # stay installed until the lock is released.
        with ExitStack() as signal_stack, ExitStack() as directory_stack, ExitStack() as energy_stack:
            job.distributed.run_on_main_process(directory_stack.enter_context, lock_run_directory(job.recipe))
            yield ActiveRun(job, stop_controller, signal_stack, directory_stack, energy_stack)
    except Stopped:
        job.distributed.barrier()  # A launcher kills the other ranks when one exits, so all must clean up first.
        raise


@dataclass
class ActiveRun:
    """A run whose directory is locked. Every rank must call each method, in the order of the module docstring."""

    job: Job
    stop_controller: StopController
    _signal_stack: ExitStack
    _directory_stack: ExitStack
    _energy_stack: ExitStack
    _run_info: RunInfo = dataclasses.field(init=False)
    _is_state_restored: bool = dataclasses.field(init=False, default=False)

    def record_launch(
        self,
        parent_locations: Mapping[str, str | None],
        input_fingerprints: Mapping[str, str],
        **resolved_settings: Any,
    ) -> None:
        """Check the interconnect, and write `run.json` and `recipe.yaml`.

        `parent_locations` maps recipe keys to the inputs that other runs may have produced. `resolved_settings` are
        the values chosen for settings that depend on the hardware.
        """
        distributed = self.job.distributed
        if distributed.world_size > 1:
            resolved_settings["all_reduce_bus_bandwidth"] = check_all_reduce(distributed)
        self._run_info = distributed.run_on_main_process(
            _write_launch_files, self.job, parent_locations, input_fingerprints, resolved_settings
        )

    def start(self, track_energy: bool = True) -> None:
        """Check that every rank sees the run directory, and start tracking energy.

        Pass `track_energy=False` if nested runs track their own.
        """
        self.job.distributed.run_on_all_processes(check_shared_directory, self.job.run_directory, self._run_info.id)
        if track_energy:
            self._energy_stack.enter_context(_track_node_energy(self.job, self._run_info.attempts))

    def on_state_restored(self) -> None:
        """Install the signal handlers and start wandb. Later calls do nothing.

        Call it once the weights are loaded and the metrics are rewound. Before that, a signal has nothing to save,
        and wandb would receive steps that are about to be repeated.
        """
        if self._is_state_restored:
            return
        self._is_state_restored = True
        job = self.job
        self._signal_stack.enter_context(self.stop_controller.catch_signals())
        if job.distributed.is_main_process:
            recipe_values = job.recipe.model_dump(mode="json")
            wandb_sync = sync_to_wandb(job.run_directory, self._run_info.id, job.recipe.wandb, recipe_values)
            self._directory_stack.enter_context(wandb_sync)

    def start_scoring(self) -> None:
        """Replace `on_state_restored` in a run that trains nothing.

        The valid metrics of earlier launches are kept, because wandb needs increasing step numbers.
        """
        self.job.distributed.run_on_main_process(metrics_log.rewind_metrics, self.job.run_directory, sys.maxsize)
        self.on_state_restored()

    def map_resumable[T](
        self,
        output_path: Path,
        items: Sequence[T],
        process_batch: Callable[[Sequence[T]], list[Any]],
        unit: str,
        batch_size: int | None = None,
    ) -> None:
        """Call `resumable_map.map_resumable` with this run's ranks and stop controller."""
        map_resumable(output_path, items, process_batch, self.job.distributed, self.stop_controller, unit, batch_size)

    def finish[R: RunResult](self, result: R) -> R:
        """Stop tracking energy, set `result.kwh`, and write the model cards and `result.json`. Return `result`."""
        distributed = self.job.distributed
        run_directory = self.job.run_directory
        self._energy_stack.close()
        distributed.barrier()  # The energy log of every node is now complete.
        result.kwh = distributed.run_on_main_process(compute_total_kwh, run_directory)
        distributed.run_on_main_process(model_card.write_run_cards, run_directory, result.model_dump())
        distributed.run_on_main_process(result.write, run_directory / "result.json")
        return result


def log_scores(job: Job, scores: Mapping[str, float]) -> None:
    """Append `scores` to the metrics of a run that trains nothing, for wandb. Call it on the main process only."""
    step = 1 + sum(1 for _ in metrics_log.read_complete_lines(job.run_directory))
    energy_metrics = monitor.EnergyReader(job.run_directory).get_metrics()
    metrics_log.append_metrics(job.run_directory, [{"step": step, **scores, **energy_metrics}])


def check_shared_directory(run_directory: Path, run_id: str) -> None:
    """Raise `UserError` unless this rank sees the run `run_id`. Every rank writes its checkpoint shards there."""
    path = run_directory / "run.json"
    deadline = time.monotonic() + _NFS_CACHE_SECONDS
    while not (path.is_file() and RunInfo.read(path).id == run_id):
        if time.monotonic() > deadline:
            raise UserError(
                f"{socket.gethostname()} does not see the same {run_directory} as rank 0. "
                "Set out= to a directory on a shared file system."
            )
        time.sleep(1)


def _write_launch_files(
    job: Job,
    parent_locations: Mapping[str, str | None],
    input_fingerprints: Mapping[str, str],
    resolved_settings: dict[str, Any],
) -> RunInfo:
    hardware = dataclasses.asdict(job.device) | {
        "world_size": job.distributed.world_size,
        "threads": torch.get_num_threads(),
        "precision": job.recipe.resolve_precision(job.device),
    }
    # A stale result would describe the model/ that this launch replaces.
    (job.run_directory / "result.json").unlink(missing_ok=True)
    parents = lineage.find_parents(job.run_directory, parent_locations)
    external_inputs = [
        model_card.redact_path(location)
        for key, location in parent_locations.items()
        if location and key not in parents
    ]
    model_location = parent_locations.get("model") or ""
    return write_launch_record(
        job.recipe,
        hardware | resolved_settings,
        dict(input_fingerprints),
        parents=parents,
        outside=external_inputs,
        hub_model=model_location if is_hub_id(model_location) else None,
    )


def _track_node_energy(job: Job, launch_number: int) -> AbstractContextManager[None]:
    """Return the energy tracker of this node on its first rank, and a null context on its other ranks."""
    distributed = job.distributed
    is_first_on_node = distributed.local_rank == 0
    sensor_ids = []
    if job.device.is_gpu:
        # Each rank reports its own GPU, since launchers differ in which GPUs are visible to a rank.
        hostname = socket.gethostname()
        sensors = distributed.all_gather_object((hostname, get_sensor_id(distributed.device.index)))
        sensor_id_by_rank = {rank: sensor_id for rank, (host, sensor_id) in enumerate(sensors) if host == hostname}
        is_first_on_node = distributed.rank == min(sensor_id_by_rank)
        sensor_ids = sorted(set(sensor_id_by_rank.values()))
    if not is_first_on_node:
        return nullcontext()
    node_name = f"node-{distributed.rank:03}"
    return monitor.track_energy(job.run_directory, launch_number, node_name, job.recipe.energy, job.device, sensor_ids)
