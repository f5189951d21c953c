"""The rank of this process, the process group, and collectives on Python values."""

import atexit
import faulthandler
import functools
import itertools
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Self, cast

import torch
import torch.distributed as dist

from norglm.errors import UserError

# The store requires a timeout. This one is never reached: when rank 0 dies, the store or the launcher ends the wait.
_MAIN_PROCESS_TIMEOUT = timedelta(days=14)
_main_process_call_indices = itertools.count()


@dataclass(frozen=True)
class DistributedContext:
    """The position of this process in the job. Every rank must call each collective method, in the same order."""

    rank: int
    world_size: int
    local_rank: int
    local_world_size: int

    @classmethod
    def from_environment(cls) -> Self:
        """Read the variables that the deepspeed and torchrun launchers set. Without them, the world size is 1."""
        return cls(
            rank=int(os.environ.get("RANK", 0)),
            world_size=int(os.environ.get("WORLD_SIZE", 1)),
            local_rank=int(os.environ.get("LOCAL_RANK", 0)),
            local_world_size=int(os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE") or 1),
        )

    @property
    def is_main_process(self) -> bool:
        return self.rank == 0

    @functools.cached_property  # Without a GPU, each call to `is_available` takes 0.2 ms.
    def device(self) -> torch.device:
        if not torch.cuda.is_available():
            return torch.device("cpu")
        # Under `srun --gpus-per-task=1` each process sees only its own GPU, at index 0.
        return torch.device("cuda", self.local_rank % torch.cuda.device_count())

    def barrier(self) -> None:
        """Wait for every rank, and for the work that is queued on this rank's device."""
        self.all_reduce_max(0)

    def all_reduce_sum(self, tensor: torch.Tensor) -> None:
        """Replace `tensor` with its sum over all ranks."""
        if self.world_size > 1:
            dist.all_reduce(tensor)

    def all_reduce_max(self, *values: int) -> list[int]:
        """Return the maximum of each of `values` over all ranks."""
        if self.world_size == 1:
            return list(values)
        tensor = torch.tensor([int(value) for value in values], device=self.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.tolist()

    def all_gather_object[T](self, value: T) -> list[T]:
        """Return the picklable `value` of every rank, in rank order."""
        values: list[T | None] = [None] * self.world_size
        dist.all_gather_object(values, value)
        return cast(list[T], values)

    def run_on_all_processes[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> list[T]:
        """Call `function` on every rank, and return all results in rank order.

        A `UserError` or `OSError` on any rank is raised on every rank, so that none hangs in a later collective.
        """
        results = self.all_gather_object(_capture_error(function, *args, **kwargs))
        for result in results:
            if isinstance(result, Exception):
                raise result
        return cast(list[T], results)

    def run_on_main_process[**P, T](self, function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `function` on rank 0, and return its result or raise its `UserError` or `OSError` on every rank.

        This is also a barrier. The other ranks wait on the key-value store and not in a collective, so `function` may
        exceed the timeout of the process group.
        """
        if self.world_size == 1:
            return function(*args, **kwargs)
        store = cast(dist.ProcessGroup, dist.group.WORLD).get_group_store()
        key = f"norglm/main-process-finished/{next(_main_process_call_indices)}"
        results: list[T | Exception | None] = [None]
        if self.is_main_process:
            results[0] = _capture_error(function, *args, **kwargs)
            store.set(key, "")
        else:
            store.wait([key], _MAIN_PROCESS_TIMEOUT)
        self.barrier()  # After this, no rank still waits for the key.
        if self.is_main_process:
            store.delete_key(key)
        dist.broadcast_object_list(results, src=0)
        if isinstance(results[0], Exception):
            raise results[0]
        return cast(T, results[0])


def _capture_error[**P, T](function: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T | Exception:
    try:
        return function(*args, **kwargs)
    except (UserError, OSError) as error:
        return error


def init_distributed(distributed: DistributedContext, timeout: timedelta) -> None:
    """Select this rank's GPU and join the process group. The first call's group serves every run in this process."""
    is_gpu = distributed.device.type == "cuda"
    os.environ.setdefault("LOCAL_RANK", "0")
    if is_gpu:
        torch.cuda.set_device(distributed.device)
        os.environ["LOCAL_RANK"] = str(distributed.device.index)  # DeepSpeed uses it as the device index.
    if dist.is_initialized():
        return
    if distributed.local_world_size == distributed.world_size:
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")  # A single node needs no port open to the network.
    dist.init_process_group(
        "nccl" if is_gpu else "gloo",
        store=dist.HashStore() if distributed.world_size == 1 else None,  # type: ignore[attr-defined]
        rank=distributed.rank,
        world_size=distributed.world_size,
        timeout=timeout,
    )
    atexit.register(_destroy_process_group)


def _destroy_process_group() -> None:
    # After a crash another rank may be inside a collective, so this would hang and keep the job alive.
    has_crashed = hasattr(sys, "last_value")
    if dist.is_initialized() and not has_crashed:
        dist.destroy_process_group()
        # DeepSpeed keeps gloo's threads alive. A thread that still waits for the GIL to free its last tensors aborts
        # the process at interpreter shutdown. Sleeping releases the GIL first.
        time.sleep(0.25)


@contextmanager
def start_watchdog(distributed: DistributedContext, timeout: timedelta) -> Iterator[Callable[[], None]]:
    """Yield a function that resets a timer. If `timeout` expires, the process prints its tracebacks and exits.

    This covers the waits that the process group's timeout does not: in `run_on_main_process` and outside collectives.
    A single process has no watchdog.
    """

    def reset_watchdog() -> None:
        if distributed.world_size > 1:
            faulthandler.dump_traceback_later(timeout.total_seconds(), file=2, exit=True)

    try:
        reset_watchdog()
        yield reset_watchdog
    finally:
        faulthandler.cancel_dump_traceback_later()
