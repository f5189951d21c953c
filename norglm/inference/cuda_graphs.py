"""CUDA graphs of a model's step function, kept for as long as the model and its parameters' addresses."""

import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

_MAX_GRAPHS = 32


@dataclass
class _GraphEntry:
    buffers: Any
    graph: torch.cuda.CUDAGraph | None = None


class GraphCache:
    """Holds the graphs of one model, each with its static buffers.

    A step must keep its results in its buffers. Graphs then share one memory pool, and replay in any order.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, _GraphEntry] = {}
        self._addresses: list[tuple[int, torch.dtype]] = []
        self._mode: Hashable = None

    def track_model(self, model: nn.Module) -> None:
        """Record the state of `model` that a graph depends on.

        A graph reflects in-place updates of parameters, but not new storage, `train()` or a switch of adapters.
        """
        tensors = itertools.chain(model.parameters(), model.buffers())
        addresses = [(tensor.data_ptr(), tensor.dtype) for tensor in tensors]
        if addresses != self._addresses:
            self._entries.clear()
            self._addresses = addresses
        # peft's layers, found without importing peft.
        adapters: list[Any] = [module for module in model.modules() if hasattr(type(module), "merged")]
        adapter_modes = [(layer.disable_adapters, layer.merged, *layer.active_adapters) for layer in adapters]
        self._mode = (model.training, *adapter_modes)

    def get_buffers[T](self, key: Hashable, allocate_buffers: Callable[[], T]) -> T:
        """Return the static buffers for `key`, and evict the least recently used graph if there are too many."""
        entry = self._entries.pop((self._mode, key), None) or _GraphEntry(allocate_buffers())
        self._entries[self._mode, key] = entry
        if len(self._entries) > _MAX_GRAPHS:
            del self._entries[next(iter(self._entries))]
        buffers: T = entry.buffers
        return buffers

    def run_steps(self, key: Hashable, run_step: Callable[[], None], step_count: int) -> None:
        """Replay the graph for `key`, capturing it first if necessary. Call `get_buffers` before this."""
        entry = self._entries[self._mode, key]
        if entry.graph is None:
            live_graph = next((cached.graph for cached in self._entries.values() if cached.graph), None)
            entry.graph = run_and_capture(run_step, live_graph)
            step_count -= 1
        for _ in range(step_count):
            entry.graph.replay()


_caches: weakref.WeakKeyDictionary[nn.Module, GraphCache] = weakref.WeakKeyDictionary()


def get_graph_cache(model: nn.Module) -> GraphCache:
    cache = _caches.setdefault(model, GraphCache())
    cache.track_model(model)
    return cache


def run_and_capture(run_step: Callable[[], None], pool_owner: torch.cuda.CUDAGraph | None) -> torch.cuda.CUDAGraph:
    """Run one step, which compiles the kernels and initializes cuBLAS, and then capture one without running it."""
    stream = _get_capture_stream(torch.cuda.current_device())
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run_step()
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    pool = pool_owner.pool() if pool_owner else None
    was_collecting = gc.isenabled()
    gc.disable()  # Collecting another model would destroy its graphs, which invalidates a capture in progress.
    # A cached cuBLAS workspace can be freed while this graph has its address: after torch 2.11, destroying any graph
    # frees its stream's workspace. With none cached, the capture allocates one in the graph's own pool.
    torch._C._cuda_clearCublasWorkspaces()
    try:
        # Other threads, such as NCCL's watchdog, call CUDA meanwhile.
        with torch.cuda.graph(graph, pool, stream, capture_error_mode="thread_local"):
            run_step()
    finally:
        # Otherwise the cached workspace would keep the pool allocated after its last graph is destroyed.
        torch._C._cuda_clearCublasWorkspaces()
        if was_collecting:
            gc.enable()
    return graph


@functools.cache
def _get_capture_stream(device_index: int) -> torch.cuda.Stream:
    """The allocator reuses a block only on its own stream, so graphs that share a pool need the same one."""
    return torch.cuda.Stream(device_index)
