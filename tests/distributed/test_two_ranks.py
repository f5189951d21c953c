import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack

import pytest

from tests import support


@pytest.fixture(scope="module")
def output_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("two-ranks")


@pytest.fixture(scope="module")
def observations(corpus, output_directory):
    """Each rank's observations. The ranks are started without a launcher, as `srun` starts them."""
    command = [sys.executable, "-m", "tests.distributed.worker", corpus, output_directory]
    environment = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(support.find_free_port())}
    environment |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2"}
    with ExitStack() as exit_stack:
        processes = []
        for rank in "01":
            rank_environment = environment | {"RANK": rank, "LOCAL_RANK": rank}
            processes.append(subprocess.Popen(command, cwd=support.ROOT, env=rank_environment, stdout=subprocess.PIPE))
            exit_stack.callback(processes[-1].kill)
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    assert [process.returncode for process in processes] == [0, 0]
    return [json.loads(output.splitlines()[-1]) for output in outputs]


def test_the_bus_bandwidth_is_recorded(observations, output_directory):
    hardware = json.loads((output_directory / "healthy/run.json").read_text())["hardware"]
    assert hardware["world_size"] == 2
    assert hardware["all_reduce_bus_bandwidth"] > 0


@pytest.mark.parametrize(("case", "count"), [("one_wrong_value", "2"), ("nan", "2"), ("misplaced_chunk", "8,192")])
def test_corruption_on_one_rank_raises_on_every_rank(observations, case, count):
    for rank_observations in observations:
        assert f"{count} wrong values on 1 of 2 ranks (hosts: {socket.gethostname()})" in rank_observations[case]


def test_corruption_ends_the_job_before_anything_is_written(observations, output_directory):
    assert list((output_directory / "corrupt").glob("[!.]*")) == []


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        ("deepspeed_timeout_seconds", 47 * 60),
        ("broadcast_value", "from rank 0"),
        ("broadcast_error", "rank 0 failed"),
        ("slow_main_process_value", "exported"),
        ("is_deepspeed_imported_by_runtime", False),
    ],
)
def test_both_ranks_make_the_same_observation(observations, key, expected):
    assert [rank_observations[key] for rank_observations in observations] == [expected] * 2
