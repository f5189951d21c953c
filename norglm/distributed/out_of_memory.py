"""Makes an out-of-memory error on one rank an error on every rank, so that all can retry and none hangs."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils.memory import should_reduce_batch_size
from torch.utils._python_dispatch import TorchDispatchMode

from norglm.distributed.context import DistributedContext


class SharedOutOfMemoryError(RuntimeError):
    """Raised on every rank at the same point. The model and its engine are in an undefined state afterwards."""


class _CollectiveGuard(TorchDispatchMode):
    """Before each collective, whichever library calls it, checks that no rank has run out of memory.

    A rank that has run out makes one exchange of its own, which matches the next check of every other rank.
    """

    supports_higher_order_operators = True

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._flag = torch.zeros(1, device=device)  # Allocated before memory can run out.
        self._has_failed = False

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """Without this, compiled blocks would run uncompiled under the mode."""
        return True

    def exchange_status(self, is_out_of_memory: bool) -> bool:
        """Return whether any rank has run out of memory. Once one has, nothing more is exchanged."""
        if not self._has_failed:
            dist.all_reduce(self._flag.fill_(is_out_of_memory))
            self._has_failed = bool(self._flag.item())
        return self._has_failed

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator.namespace == "c10d" and self.exchange_status(is_out_of_memory=False):
            raise torch.OutOfMemoryError("Another rank ran out of memory.")
        return operator(*args, **kwargs or {})


@contextmanager
def share_out_of_memory(distributed: DistributedContext) -> Iterator[None]:
    """If any rank runs out of memory in the block, raise `SharedOutOfMemoryError` on all. Every rank must enter it.

    On several ranks each operator and collective in the block is slower, so use it for the first step only.
    """
    guard = _CollectiveGuard(distributed.device)
    try:
        with guard if distributed.world_size > 1 else nullcontext():
            yield
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or should_reduce_batch_size(error)):
            raise
        guard.exchange_status(is_out_of_memory=True)
        raise SharedOutOfMemoryError(str(error)) from error
    if guard.exchange_status(is_out_of_memory=False):
        raise SharedOutOfMemoryError("Another rank ran out of memory.")
