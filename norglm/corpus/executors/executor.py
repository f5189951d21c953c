"""The command's side of the executors: it submits each step's tasks, and reports their progress and failures."""

import dataclasses
import importlib.util
import os
import pickle
import select
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Self

from norglm import hardware
from norglm.corpus.config import CorpusRecipe
from norglm.corpus.executors import driver
from norglm.corpus.executors.job_array import JobArray, Task, get_slurm_options
from norglm.energy.monitor import track_energy
from norglm.errors import UserError
from norglm.io import files
from norglm.io.schemas import RunInfo
from norglm.run.progress import ProgressBar
from norglm.slurm import client as slurm
from norglm.slurm.sites import load_site

_DEFAULT_CLUSTER_WORKERS = 64
_RAY_JOBS_PER_WORKER = 4  # Enough to balance the load. Each job writes an energy record, so their number is bounded.
_POLL_SECONDS = 0.25


class TaskExecutor:
    """Runs tasks on `recipe.executor`. Entering the context starts the driver process, if one is needed."""

    def __init__(self, recipe: CorpusRecipe, partition_count: int) -> None:
        if recipe.executor == "slurm":
            recipe = _apply_site_defaults(recipe)
            _validate_slurm_config(recipe)
        if recipe.executor == "ray" and not importlib.util.find_spec("ray"):
            raise UserError("executor=ray needs Ray. In norglm's source directory, run: pip install '.[ray]'")
        self._recipe = recipe
        self._run_directory = Path(recipe.out).absolute()
        self._is_local = recipe.executor == "local"
        is_single_node = self._is_local or (recipe.executor == "ray" and recipe.ray.address == "local")
        default_worker_count = hardware.count_cpu_cores() if is_single_node else _DEFAULT_CLUSTER_WORKERS
        self._worker_count = recipe.workers or default_worker_count
        self._local_core_count = min(self._worker_count, hardware.count_cpu_cores())
        self._needs_driver = not self._is_local or min(self._worker_count, partition_count) > 1
        self._driver: subprocess.Popen[bytes] | None = None
        self._in_process_call_count = 0

    def __enter__(self) -> Self:
        """Start the driver early, so that it loads its libraries while the input is validated."""
        if self._needs_driver:
            self._driver_log = tempfile.TemporaryFile()
            self._driver = subprocess.Popen(
                [sys.executable, "-P", "-m", driver.__name__, self._recipe.executor],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._driver_log,
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"},
                process_group=0,
            )
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop_driver()

    def _stop_driver(self) -> None:
        if self._driver:
            self._driver.communicate()  # Closes the driver's standard input, as this process's death would.
            self._driver_log.close()
            self._driver = None

    @contextmanager
    def attach_to_run(self, run_info: RunInfo) -> Iterator[None]:
        """Track energy, and stop all workers on exit. Enter this inside the run's lock, which no worker may outlive."""
        self._launch_number = run_info.attempts
        self._slurm_job_name = f"norglm-prepare-{run_info.id[:12]}"
        if self._recipe.executor == "slurm":
            slurm.cancel_jobs(self._slurm_job_name)  # A launch whose login node crashed may have left jobs behind.
        with (
            self._track_energy("node-000", self._local_core_count) if self._is_local else nullcontext(),
            _limit_tokenizer_threads(self._local_core_count),
        ):
            try:
                yield
            finally:
                self._stop_driver()
        for array_directory in self._run_directory.glob("logs/attempt-[0-9]*"):
            files.remove_path(array_directory)
        with suppress(OSError):  # The directory may be absent, or contain the user's own logs.
            (self._run_directory / "logs").rmdir()

    def _track_energy(self, name: str, core_count: int) -> AbstractContextManager[None]:
        cpu = dataclasses.replace(hardware.get_local_cpu(), cores=core_count)
        return track_energy(self._run_directory, self._launch_number, name, self._recipe.energy, cpu)

    def run_tasks(self, step: str, tasks: Sequence[Task]) -> None:
        """Run `tasks` in parallel. `step` labels the progress bar, the log directory and the energy records."""
        if not tasks:
            return
        if self._driver:
            cores_per_job = max(self._worker_count // len(tasks), 1) if self._is_local else 1
            self._run_array(step, tasks, cores_per_job)
            return
        with ProgressBar(step, len(tasks)) as progress:
            for finished_count, task in enumerate(tasks, start=1):
                task()
                progress.update(finished_count)

    def run_in_process(self, tasks: Sequence[Task], core_count: int = 1) -> None:
        """Run `tasks` in this process. With a cluster, `core_count` cores are metered only while the tasks run."""
        self._in_process_call_count += 1
        is_metered = bool(tasks) and not self._is_local
        name = f"submitter-{self._in_process_call_count}"
        with self._track_energy(name, core_count) if is_metered else nullcontext():
            for task in tasks:
                task()

    def run_multithreaded(self, step: str, task: Task) -> None:
        """Run one long `task` that uses many cores. On Slurm it gets its own job, to keep it off the login node."""
        if self._recipe.executor == "slurm":
            self._run_array(step, [task], self._recipe.tokenizer.cores)
        else:
            self.run_in_process([task], self._local_core_count)

    def _run_array(self, step: str, tasks: Sequence[Task], cores_per_job: int) -> None:
        assert self._driver and self._driver.stdin and self._driver.stdout
        is_ray = self._recipe.executor == "ray"
        size = min(
            len(tasks), _RAY_JOBS_PER_WORKER * self._worker_count if is_ray else self._recipe.slurm.max_array_size
        )
        array = JobArray(
            run_directory=self._run_directory,
            launch_number=self._launch_number,
            step=step,
            size=size,
            max_parallel_jobs=min(self._worker_count, size),
            cores_per_job=cores_per_job,
            slurm_job_name=self._slurm_job_name,
            recipe=self._recipe,
        )
        array.write(tasks)
        with suppress(BrokenPipeError):  # A dead driver is reported below, with its log.
            os.write(self._driver.stdin.fileno(), pickle.dumps(array.directory))

        with ProgressBar(step, array.size) as progress:
            reported_count = 0
            has_response = False
            while not has_response:
                has_response = bool(select.select([self._driver.stdout], [], [], _POLL_SECONDS)[0])
                finished_count = array.count_finished()
                if finished_count > reported_count:
                    progress.update(finished_count)
                    reported_count = finished_count

        is_driver_alive = bool(self._driver.stdout.readline())
        if not is_driver_alive:
            os.killpg(self._driver.pid, signal.SIGKILL)  # A driver that was killed could not stop its local workers.
        array.raise_first_failure()
        if not is_driver_alive:
            self._driver_log.seek(0)
            last_lines = self._driver_log.read().decode(errors="replace").strip().splitlines()[-3:]
            raise UserError(f"The {self._recipe.executor} executor stopped in step {step}:\n" + "\n".join(last_lines))
        array.check_all_finished()


def _apply_site_defaults(recipe: CorpusRecipe) -> CorpusRecipe:
    if not recipe.slurm.site:
        return recipe
    site = load_site(recipe.slurm.site)
    return recipe.model_copy(
        update={"slurm": site.apply_prepare_defaults(recipe.slurm), "energy": site.apply_energy_defaults(recipe.energy)}
    )


def _validate_slurm_config(recipe: CorpusRecipe) -> None:
    """Check that Slurm would accept the largest job of this recipe."""
    max_core_count = 1 if recipe.tokenizer.path else recipe.tokenizer.cores
    body = slurm.format_python_command(recipe.slurm, ["--version"])
    slurm.check_container(recipe.slurm)
    slurm.validate_script(slurm.format_script(get_slurm_options(max_core_count), recipe.slurm, body))


@contextmanager
def _limit_tokenizer_threads(thread_count: int) -> Iterator[None]:
    """Limit Rayon, the thread pool of tokenizers, which would otherwise use cores that are not metered."""
    is_overridden = "RAYON_NUM_THREADS" in os.environ
    os.environ.setdefault("RAYON_NUM_THREADS", str(thread_count))
    try:
        yield
    finally:
        if not is_overridden:
            del os.environ["RAYON_NUM_THREADS"]
