"""The subprocess that starts the workers of each `JobArray`, and stops them when the command exits.

It is a separate process for two reasons. Local workers can be forked from it with the models already loaded, whatever
threads the calling program has. And it outlives a killed command: at the end of its standard input, it cancels the
Slurm jobs or disconnects from Ray, and kills its process group.

It reads pickled directory paths from standard input, and writes one line to standard output after each array.
"""

import multiprocessing
import os
import pickle
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import partial
from pathlib import Path

from norglm import redaction
from norglm.corpus.executors import worker
from norglm.corpus.executors.job_array import GIB_PER_CORE, JobArray, get_slurm_options
from norglm.hardware import GIB
from norglm.slurm import client as slurm

_MIN_POLL_SECONDS = 1.0
_MAX_POLL_SECONDS = 30.0
_CONTROLLER_OUTAGE_TIMEOUT_SECONDS = 600  # The jobs keep running while a Slurm controller restarts.
_MAX_RAY_RETRIES = 3

_cleanup_callbacks: list[Callable[[], object]] = []
_cleanup_lock = threading.Lock()  # Held while jobs are submitted, so that none is submitted after the cancellation.


def _run_on_process_pool(array: JobArray) -> None:
    # Each step gets a new pool, because a process that has used the tokenizer's thread pool cannot resize it.
    try:
        with ProcessPoolExecutor(array.max_parallel_jobs, multiprocessing.get_context("fork")) as pool:
            list(pool.map(partial(worker.run_array_job, array.directory), range(array.size)))
    except BrokenProcessPool:
        array.mark_killed()


def _run_on_slurm(array: JobArray) -> None:
    config = array.recipe.slurm
    log_directory = array.directory / "slurm_logs"
    log_directory.mkdir()
    options = {
        "job-name": array.slurm_job_name,
        "array": f"0-{array.size - 1}%{array.max_parallel_jobs}",
        **get_slurm_options(array.cores_per_job),
        "output": slurm.format_log_pattern(log_directory, "%A_%a.out"),
    }
    command = slurm.format_python_command(config, ["-P", "-m", worker.__name__, str(array.directory)])
    body = f'{slurm.format_setup(config)}\nexec {command} "$SLURM_ARRAY_TASK_ID"'
    # The workers need the command's environment, for example its credentials for remote input, even on a cluster that
    # sets SBATCH_EXPORT=NONE.
    os.environ.pop("SBATCH_EXPORT", None)
    with _cleanup_lock:
        _cleanup_callbacks[:] = [partial(slurm.cancel_jobs, array.slurm_job_name)]
        slurm.submit_script(slurm.format_script(options, config, body))
    poll_seconds = _MIN_POLL_SECONDS
    while slurm.is_queued(array.slurm_job_name, _CONTROLLER_OUTAGE_TIMEOUT_SECONDS):
        time.sleep(poll_seconds)
        poll_seconds = min(1.1 * poll_seconds, _MAX_POLL_SECONDS)


def _run_on_ray(array: JobArray) -> None:
    _connect_to_ray(array)
    import ray
    from ray.exceptions import LocalRayletDiedError, NodeDiedError, OutOfMemoryError, WorkerCrashedError

    # Ray's own retries have no limit for a job that runs out of memory, so they are disabled.
    remote_job = ray.remote(num_cpus=1, memory=GIB_PER_CORE * GIB, max_retries=0)(worker.run_array_job)

    def run_with_retries(index: int) -> None:
        for _ in range(1 + _MAX_RAY_RETRIES):
            with suppress(WorkerCrashedError, NodeDiedError, LocalRayletDiedError, OutOfMemoryError):
                ray.get(remote_job.remote(array.directory, index))
                return
        array.mark_killed()

    with ThreadPoolExecutor(array.max_parallel_jobs) as pool:
        list(pool.map(run_with_retries, range(array.size)))


def _connect_to_ray(array: JobArray) -> None:
    address = array.recipe.ray.address
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    if address == "local":
        # Anyone who can reach Ray's ports can run code. These bind the ports to loopback and require a token. Ray reads
        # them when it is imported.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        os.environ.setdefault("RAY_AUTH_MODE", "token")
    import ray

    if ray.is_initialized():
        return
    _cleanup_callbacks.append(ray.shutdown)
    if address == "local":
        ray.init(
            address,
            log_to_driver=False,
            include_dashboard=False,
            num_cpus=array.recipe.workers,
            object_store_memory=100_000_000,
        )
    else:
        secret_variables = redaction.get_secret_variables()  # A running cluster does not inherit this environment.
        ray.init(address, log_to_driver=False, runtime_env={"env_vars": secret_variables} if secret_variables else None)


def _preload_worker_state() -> None:
    """Load the modules, the kernels and the language identifier once, so that all forked workers share them."""
    from norglm.corpus.text.language_model import load_language_id_model

    model_loader = threading.Thread(target=load_language_id_model)  # It mostly runs lzma, which releases the GIL.
    model_loader.start()
    from norglm.corpus import filtering, selecting, tokenizing  # noqa: F401

    model_loader.join()
    filtering.warm_up_kernels()


def _read_requests(requests: "queue.Queue[Path]") -> None:
    # The file is unbuffered, because a forked worker closes standard input and would deadlock on a buffer's lock.
    with suppress(EOFError), open(os.dup(0), "rb", buffering=0) as request_pipe:  # noqa: PTH123
        while True:
            requests.put(pickle.load(request_pipe))
    _shut_down()


def _shut_down() -> None:
    with _cleanup_lock:
        try:
            for callback in _cleanup_callbacks:
                callback()
        finally:
            os.killpg(0, signal.SIGKILL)


def serve_requests(executor: str) -> None:
    run_array = {"local": _run_on_process_pool, "slurm": _run_on_slurm, "ray": _run_on_ray}[executor]
    response_pipe = os.fdopen(os.dup(1), "wb", buffering=0)
    os.register_at_fork(after_in_child=response_pipe.close)  # The command detects this process's death as EOF.
    os.dup2(2, 1)  # Redirects anything that libraries print to the log.
    requests = queue.Queue[Path]()
    threading.Thread(target=_read_requests, args=[requests], daemon=True).start()
    try:
        if executor == "local":
            _preload_worker_state()
        while True:
            run_array(JobArray.read(requests.get()))
            response_pipe.write(b"\n")
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        _shut_down()


if __name__ == "__main__":
    serve_requests(sys.argv[1])
