"""Accumulates gradients in one flat fp32 buffer, and reduce-scatters it during the last backward pass of a step."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

_MIN_COMPILED_NUMEL = 2**20  # Below this, calling compiled code takes longer than the addition.
_MAX_PENDING_REDUCTIONS = 4  # Each may hold a bf16 copy of its bucket.


class _Bucket(NamedTuple):
    """Elements `start` to `stop` of the buffer, all in the shard of rank `owner`."""

    start: int
    stop: int
    owner: int


class _Reduction(NamedTuple):
    bucket: _Bucket
    payload: torch.Tensor
    work: dist.Work


def _add_gradient(total: torch.Tensor, gradient: torch.Tensor) -> None:
    total.add_(gradient)


class FlatGradientBuffer:
    """Replaces DeepSpeed's gradient hooks, which copy each micro-batch's gradients five times, also on one GPU.

    `parameters` are views of `flat_weights`, of which each rank owns one contiguous shard. A reduce-scatter of such a
    layout is one reduction to the owner for each bucket, and a bucket can start as soon as its gradients are final.
    """

    def __init__(
        self,
        flat_weights: torch.Tensor,
        parameters: Sequence[nn.Parameter],
        bucket_numel: int,
        reduce_dtype: torch.dtype,
        compiled: bool,
    ) -> None:
        world_size = dist.get_world_size()
        self._buffer = torch.zeros_like(flat_weights, dtype=torch.float32)
        self.local_shard = self._buffer.chunk(world_size)[dist.get_rank()]
        self._reduce_dtype = reduce_dtype
        # CUDA's eager kernel for operands of two dtypes is not vectorised, and takes four times as long.
        should_compile = compiled and flat_weights.is_cuda
        self._add_large_gradient = torch.compile(_add_gradient, dynamic=False) if should_compile else _add_gradient
        self._views = {
            parameter: self._buffer.narrow(0, int(parameter.storage_offset()), parameter.numel()).detach()
            for parameter in sorted(parameters, key=lambda parameter: parameter.storage_offset())
        }
        shard_numel = len(self.local_shard)
        self._buckets = [
            _Bucket(start, min(start + bucket_numel, (owner + 1) * shard_numel), owner)
            for owner in range(world_size if world_size > 1 else 0)
            for start in range(owner * shard_numel, (owner + 1) * shard_numel, bucket_numel)
        ]
        self._stale_parameters = set(parameters)  # Their views still hold the previous step's gradients.
        self._final_parameters: set[nn.Parameter] = set()
        self._waiting_parameters: list[nn.Parameter] = []
        self._waiting_buckets: list[_Bucket] = []
        self._reductions: deque[_Reduction] = deque()
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(self._accumulate_gradient) for parameter in parameters
        ]

    @contextmanager
    def reduce_gradients(self) -> Iterator[None]:
        """Wrap a step's last backward pass. Afterwards `local_shard` is the sum over micro-batches and ranks."""
        self._final_parameters.clear()
        self._waiting_parameters = list(self._views)
        self._waiting_buckets = list(self._buckets)
        yield
        for parameter in self._stale_parameters:  # No micro-batch used them, as can happen to an expert.
            self._views[parameter].zero_()
        self._waiting_parameters.clear()
        self._start_reductions()
        self._finish_reductions(max_pending=0)
        self._stale_parameters = set(self._views)

    def close(self) -> None:
        """Remove the hooks, which the garbage collector cannot see through."""
        for hook in self._hooks:
            hook.remove()

    def _accumulate_gradient(self, parameter: nn.Parameter) -> None:
        # `.grad` cannot be the fp32 view: Dynamo breaks the graph at a parameter whose gradient has another dtype.
        assert parameter.grad is not None
        gradient = parameter.grad.reshape(-1).detach()
        parameter.grad = None
        if parameter in self._stale_parameters:
            self._stale_parameters.remove(parameter)
            self._views[parameter].copy_(gradient)
        elif len(gradient) >= _MIN_COMPILED_NUMEL:
            self._add_large_gradient(self._views[parameter], gradient)
        else:
            self._views[parameter].add_(gradient)
        if self._waiting_buckets:
            self._final_parameters.add(parameter)
            self._start_reductions()

    def _start_reductions(self) -> None:
        """Reduce the buckets that are final, from the end of the buffer, so that all ranks use the same order."""
        parameters = self._waiting_parameters
        while parameters and parameters[-1] in self._final_parameters:
            parameters.pop()
        final_start = parameters[-1].storage_offset() + parameters[-1].numel() if parameters else 0
        while self._waiting_buckets and self._waiting_buckets[-1].start >= final_start:
            bucket = self._waiting_buckets.pop()
            self._finish_reductions(_MAX_PENDING_REDUCTIONS - 1)
            payload = self._buffer[bucket.start : bucket.stop].to(self._reduce_dtype)
            work = dist.reduce(payload, bucket.owner, async_op=True)
            assert work is not None
            self._reductions.append(_Reduction(bucket, payload, work))

    def _finish_reductions(self, max_pending: int) -> None:
        while len(self._reductions) > max_pending:
            bucket, payload, work = self._reductions.popleft()
            work.wait()  # With NCCL the stream waits, and the host does not.
            if bucket.owner == dist.get_rank() and payload.dtype != self._buffer.dtype:
                self._buffer[bucket.start : bucket.stop] = payload
