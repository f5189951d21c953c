import psutil
import pytest
import torch

from norglm.distributed import device
from norglm.distributed.context import DistributedContext


@pytest.mark.parametrize(("visible_gpu_count", "expected_index"), [(4, 3), (1, 0)])
def test_a_rank_uses_a_gpu_that_is_visible_to_it(monkeypatch, visible_gpu_count, expected_index):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible_gpu_count)
    distributed = DistributedContext(rank=7, world_size=8, local_rank=3, local_world_size=4)
    assert distributed.device == torch.device("cuda", expected_index)


@pytest.mark.parametrize(("thread_count", "local_world_size", "expected"), [(1, 1, 1), (4, 2, 8), (64, 2, 64)])
def test_a_cpu_device_has_the_cores_that_its_threads_occupy(monkeypatch, thread_count, local_world_size, expected):
    monkeypatch.setattr(device, "count_cpu_cores", lambda: 64)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    assert device.detect_device(DistributedContext(0, local_world_size, 0, local_world_size)).cores == expected


@pytest.mark.parametrize(
    ("membership", "limit_files", "expected"),
    [
        pytest.param("0::/job/step", {"job/memory.max": 1000, "job/step/memory.max": "max"}, 1000, id="v2-ancestor"),
        pytest.param("0::/job/step", {"job/memory.max": 1000, "job/step/memory.max": 500}, 500, id="v2-nested"),
        pytest.param("0::/", {"memory.max": 1000}, 1000, id="v2-container"),
        pytest.param("5:cpu:/a\n4:memory:/job", {"memory/job/memory.limit_in_bytes": 1000}, 1000, id="v1"),
        pytest.param("4:memory:/docker/id", {"memory/memory.limit_in_bytes": 1000}, 1000, id="v1-container"),
        pytest.param("4:memory:/", {"memory/memory.limit_in_bytes": 2**63 - 4096}, None, id="v1-unlimited"),
        pytest.param(None, {}, None, id="no-cgroups"),
    ],
)
def test_host_memory_is_the_lowest_cgroup_limit(tmp_path, monkeypatch, membership, limit_files, expected):
    monkeypatch.setattr(device, "_CGROUP_MEMBERSHIP_FILE", tmp_path / "cgroup")
    monkeypatch.setattr(device, "_CGROUP_MOUNT_POINT", tmp_path)
    if membership:
        (tmp_path / "cgroup").write_text(f"{membership}\n")
    for name, limit in limit_files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    assert device.get_host_memory_bytes() == (expected or psutil.virtual_memory().total)
