"""Detects the hardware of a rank, and configures the process for it."""

import ctypes
import dataclasses
import os
import platform
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from norglm.distributed.context import DistributedContext
from norglm.energy.devices import get_gpu_device
from norglm.hardware import Device, count_cpu_cores, get_device_by_name, get_local_cpu
from norglm.slurm.config import ClusterConfig

# Parameters of `mallopt`, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4

_CGROUP_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_MOUNT_POINT = Path("/sys/fs/cgroup")


def detect_device(distributed: DistributedContext) -> Device:
    """Return the GPU of this rank, or the CPU cores that the threads of this node's ranks can occupy."""
    if distributed.device.type == "cpu":
        # Set this early: accelerate and transformers may import DeepSpeed, which reads it once.
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
        core_count = min(count_cpu_cores(), torch.get_num_threads() * distributed.local_world_size)
        return dataclasses.replace(get_local_cpu(), memory=get_host_memory_bytes(), cores=core_count)
    return get_gpu_device(distributed.device.index)


def get_site_hardware(site: ClusterConfig) -> tuple[Device, DistributedContext]:
    """Return the device and the context that rank 0 of a job on `site` will have, for checks before submission.

    If the site names no GPU, memory is unlimited, so that no memory check fails.
    """
    device = get_device_by_name(site.gpu) if site.gpu else dataclasses.replace(get_local_cpu(), memory=sys.maxsize)
    distributed = DistributedContext(
        rank=0, world_size=site.world_size, local_rank=0, local_world_size=site.local_world_size
    )
    return device, distributed


def get_host_memory_bytes() -> int:
    """Return the node's memory, or the cgroup limit that Slurm or a container sets if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in _list_cgroup_limit_files():
        with suppress(OSError, ValueError):  # An unlimited cgroup has no such file, or one that contains "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _list_cgroup_limit_files() -> list[Path]:
    """Return the memory limit files of this process's cgroup and its ancestors, since each of their limits applies."""
    try:
        memberships = _CGROUP_MEMBERSHIP_FILE.read_text().splitlines()
    except OSError:
        return []
    paths = []
    for membership in memberships:
        _, controllers, cgroup_name = membership.split(":", 2)
        cgroup = Path(cgroup_name.lstrip("/"))
        # A container may mount only its own cgroup, which is then the last of these.
        for ancestor in (cgroup, *cgroup.parents):
            if not controllers:  # cgroup v2.
                paths.append(_CGROUP_MOUNT_POINT / ancestor / "memory.max")
            elif "memory" in controllers.split(","):
                paths.append(_CGROUP_MOUNT_POINT / "memory" / ancestor / "memory.limit_in_bytes")
    return paths


def configure_process(distributed: DistributedContext) -> None:
    """Set the thread count and, on a CPU, the memory allocator."""
    if "OMP_NUM_THREADS" not in os.environ:
        # By default each rank starts a thread for every core, which oversubscribes the node.
        torch.set_num_threads(max(1, count_cpu_cores() // distributed.local_world_size))
    if distributed.device.type == "cpu":
        retain_freed_memory()


def retain_freed_memory() -> None:
    """Stop glibc from returning each freed large tensor to the system, which causes page faults in the next step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)
        mallopt(_M_TRIM_THRESHOLD, -1)


def measure_peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Return the best FLOP/s of a large matrix product: the denominator of MFU where no data sheet gives one."""
    size = 1024 if device.type == "cpu" else 8192
    matrix = torch.randn(size, size, device=device, dtype=dtype)
    durations: list[float] = []
    while len(durations) < 2 or (len(durations) < 10 and sum(durations) < 0.2):
        start_time = time.perf_counter()
        (matrix @ matrix.T)[0, 0].item()
        durations.append(time.perf_counter() - start_time)
    return 2 * size**3 / min(durations)
