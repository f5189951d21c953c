"""Checks that collectives return correct values, and measures their bandwidth, before a job relies on them."""

import socket
import time

import torch
import torch.distributed as dist

from norglm.distributed.context import DistributedContext
from norglm.errors import UserError

PAYLOAD_BYTES = 32 * 2**20  # Misconfigured Slingshot networks corrupt only messages of 2 MiB and more.
# Inputs are integers below the sum of these primes, so fp32 sums are exact in any order on up to 16,000 ranks.
_INDEX_PERIOD = 1021
_RANK_PERIOD = 13


def check_all_reduce(distributed: DistributedContext) -> float:
    """Return the all-reduce bus bandwidth in bytes/s, as nccl-tests defines it. Every rank must call this.

    Raises `UserError` on every rank if any rank receives a wrong sum.
    """
    # The first call also sets up connections, so only the second is timed. Their inputs differ, to expose stale data.
    warmup_error_count, _ = _run_all_reduce(distributed, offset=0)
    error_count, seconds = _run_all_reduce(distributed, offset=1)
    reports = distributed.all_gather_object((socket.gethostname(), warmup_error_count + error_count, seconds))
    hostnames, error_counts, durations = zip(*reports, strict=True)
    if any(error_counts):
        affected_hosts = sorted({hostname for hostname, count in zip(hostnames, error_counts, strict=True) if count})
        raise UserError(
            f"A {PAYLOAD_BYTES // 2**20} MiB all-reduce returned {sum(error_counts):,} wrong values on "
            f"{sum(map(bool, error_counts))} of {distributed.world_size} ranks (hosts: {', '.join(affected_hosts)}). "
            "Gradients would be corrupted silently, so the job ends before its first step.\n"
            "Load the cluster's NCCL modules and set its NCCL_* and FI_* variables, inside the container too: "
            "docs/clusters.md has them for Olivia and LUMI. On Slingshot networks, NCCL_PROTO=^LL128 avoids a known "
            "cause. If the error persists, report these hosts to the cluster's support."
        )
    return float(PAYLOAD_BYTES / max(durations) * 2 * (distributed.world_size - 1) / distributed.world_size)


def _run_all_reduce(distributed: DistributedContext, offset: int) -> tuple[int, float]:
    """Return the number of wrong values on this rank, and the duration in seconds."""
    element_count = PAYLOAD_BYTES // torch.float32.itemsize
    pattern = torch.arange(offset, offset + element_count, dtype=torch.int32, device=distributed.device)
    pattern = pattern.remainder_(_INDEX_PERIOD).float()
    values = pattern + distributed.rank % _RANK_PERIOD
    rank_term_sum = sum(rank % _RANK_PERIOD for rank in range(distributed.world_size))
    expected = pattern.mul_(distributed.world_size).add_(rank_term_sum)
    distributed.barrier()
    start_time = time.perf_counter()
    dist.all_reduce(values)
    values[0].item()  # NCCL returns before the result is ready.
    seconds = time.perf_counter() - start_time
    return int((values != expected).count_nonzero()), seconds
