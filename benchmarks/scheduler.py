"""Shares one GPU among many processes, which start and compile in parallel and are timed one at a time."""

import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress

import psutil

from tests import support

_RUN_MODULE_AFTER_IMPORTS = """
import os, runpy, sys
import norglm.inference.sampler, benchmarks.__main__
for _ in range(2):
    os.read(0, 1)
    os.write(0, b".")
del sys.argv[0], sys.modules["benchmarks.__main__"]
runpy.run_module(sys.argv[0], run_name="__main__")
"""


class JobFailedError(Exception):
    pass


def check_exit_status(process):
    if status := process.wait():
        raise JobFailedError(f"exit status {status}")


def list_process_tree(process):
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def signal_process_trees(processes, method):
    for process in processes:
        for member in list_process_tree(process):
            with suppress(psutil.NoSuchProcess):
                method(member)


class Scheduler:
    """Each job runs in a thread of its own, and calls these methods. A lower `priority` is served first."""

    def __init__(self, memory_gib, max_processes, drain_seconds):
        self._capacity = {"memory": memory_gib, "processes": max_processes}
        self._requests = {resource: {} for resource in self._capacity}
        self._allocations = {resource: {} for resource in self._capacity}
        self._drain_seconds = drain_seconds
        self._condition = threading.Condition()
        self._exclusive = threading.RLock()
        self._processes = set()
        self._is_stopped = False

    @contextmanager
    def reserve(self, resource, amount, priority):
        """Wait until `amount` is available and no earlier job needs it. A later job never delays an earlier request."""
        capacity = self._capacity[resource]
        requests = self._requests[resource]
        allocations = self._allocations[resource]

        def is_admissible(job):
            # Or a series of small jobs would starve a large one: they may only use what it will leave free.
            return requests[job] + sum(allocations.values()) <= capacity and all(
                requested
                + requests[job]
                + sum(allocated for other, allocated in allocations.items() if other > earlier)
                <= capacity
                for earlier, requested in requests.items()
                if earlier < job
            )

        with self._condition:
            requests[priority] = min(amount, capacity)
            self._condition.wait_for(lambda: min(filter(is_admissible, requests), default=None) == priority)
            allocations[priority] = requests.pop(priority)
            self._condition.notify_all()
        try:
            yield
        finally:
            with self._condition:
                del allocations[priority]
                self._condition.notify_all()

    @contextmanager
    def start_process(self, command, log_path, stdin=subprocess.DEVNULL):
        with self._exclusive, log_path.open("a") as log:
            if self._is_stopped:
                raise JobFailedError("the time limit has passed")
            environment = os.environ | {"PYTHONUNBUFFERED": "1"}
            process = psutil.Popen(
                list(map(str, command)), stdin=stdin, stdout=log, stderr=log, cwd=support.ROOT, env=environment
            )
            self._processes.add(process)
        try:
            yield process
        finally:
            signal_process_trees([process], psutil.Process.kill)  # norglm would save a checkpoint on SIGTERM.
            process.wait()
            self._processes.discard(process)

    @contextmanager
    def run_alone(self, process):
        """Suspend every other process, so that `process` has the GPU and the cores to itself."""
        with self._exclusive:
            others = self._processes - {process}
            signal_process_trees(others, psutil.Process.suspend)
            try:
                time.sleep(self._drain_seconds if others else 0)  # Their queued kernels still run.
                yield
            finally:
                signal_process_trees(others, psutil.Process.resume)

    def stop(self):
        """Kill every process, and start no more."""
        self._is_stopped = True
        signal_process_trees(list(self._processes), psutil.Process.kill)

    def run_command(self, command, log_path, memory_gib, priority):
        with (
            self.reserve("processes", 1, priority),
            self.reserve("memory", memory_gib, priority),
            self.start_process(command, log_path) as process,
        ):
            check_exit_status(process)

    @contextmanager
    def start_worker(self, command, log_path, memory_gib, priority):
        """Yields the process, and a function that sends it an instruction and returns the seconds until it answers."""
        with ExitStack() as stack:
            connection, worker_end = map(stack.enter_context, socket.socketpair())

            def run_step(instruction=b"."):
                started = time.perf_counter()
                with suppress(ConnectionError):
                    connection.sendall(instruction)
                    if connection.recv(1):
                        return time.perf_counter() - started
                raise JobFailedError("the worker ended early")

            stack.enter_context(self.reserve("processes", 1, priority))
            memory = stack.enter_context(ExitStack())  # Released after the process has ended.
            process = stack.enter_context(self.start_process(command, log_path, worker_end))
            worker_end.close()
            # The worker imports its libraries meanwhile, and allocates nothing before its first instruction.
            memory.enter_context(self.reserve("memory", memory_gib, priority))
            yield process, run_step

    def run_timed_module(self, arguments, log_path, memory_gib, priority):
        """As `python -m`, with the other processes suspended once the slow imports are done."""
        command = [sys.executable, "-c", _RUN_MODULE_AFTER_IMPORTS, *arguments]
        with self.start_worker(command, log_path, memory_gib, priority) as (process, run_step):
            run_step()
            with self.run_alone(process):
                run_step()
                check_exit_status(process)

    def time_steps(self, command, log_path, memory_gib, priority, warmup_steps, timed_steps):
        """Return the seconds of each timed step of a worker that uses `timing`. One more step is then profiled."""
        with self.start_worker(command, log_path, memory_gib, priority) as (process, run_step):
            for _ in range(1 + warmup_steps):
                run_step()
            if not timed_steps:
                return []
            with self.run_alone(process):
                step_seconds = [run_step() for _ in range(timed_steps)]
                run_step(b"p")
            run_step(b"w")
            return step_seconds
