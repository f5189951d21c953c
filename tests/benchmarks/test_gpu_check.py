"""The GPU check's scheduling, and a rehearsal of it on a CPU."""

import json
import sys
import threading

import psutil
import pytest

from benchmarks.scheduler import JobFailedError, Scheduler
from tests import support

SLEEP = [sys.executable, "-c", "import time; time.sleep(600)"]


def test_other_processes_are_suspended_while_one_is_timed_and_all_are_killed_afterwards(tmp_path):
    scheduler = Scheduler(memory_gib=1, max_processes=2, drain_seconds=0)
    log_path = tmp_path / "log"
    with scheduler.start_process(SLEEP, log_path) as timed, scheduler.start_process(SLEEP, log_path) as other:
        with scheduler.run_alone(timed):
            support.wait_until(lambda: other.status() == psutil.STATUS_STOPPED, 10)
            assert timed.status() != psutil.STATUS_STOPPED
        support.wait_until(lambda: other.status() != psutil.STATUS_STOPPED, 10)
    assert not timed.is_running() and not other.is_running()


def test_a_later_job_starts_first_only_if_it_cannot_delay_an_earlier_one():
    scheduler = Scheduler(memory_gib=10, max_processes=1, drain_seconds=0)
    admitted = []

    def run_job(memory_gib, priority):
        with scheduler.reserve("memory", memory_gib, priority):
            admitted.append(priority)

    with scheduler.reserve("memory", 6, priority=0):
        waiting_jobs = [threading.Thread(target=run_job, args=arguments) for arguments in ((8, 1), (4, 2))]
        waiting_jobs[0].start()
        support.wait_until(lambda: 1 in scheduler._requests["memory"], 10)
        waiting_jobs[1].start()
        support.wait_until(lambda: 2 in scheduler._requests["memory"], 10)
        run_job(2, 3)
        assert admitted == [3]
    for job in waiting_jobs:
        job.join(10)
    assert admitted == [3, 1, 2]


def test_a_worker_that_exits_fails_its_job(tmp_path):
    scheduler = Scheduler(memory_gib=1, max_processes=1, drain_seconds=0)
    with pytest.raises(JobFailedError, match="ended early"):
        scheduler.time_steps([sys.executable, "-c", ""], tmp_path / "log", 1, 0, warmup_steps=1, timed_steps=1)


@pytest.mark.slow
def test_the_rehearsal_runs_each_kind_of_part(tmp_path, reviews):
    timings = ["norgpt-369m/norglm", "lora-369m-short/norglm", "rloo-369m/norglm", "rloo-369m/tuned-1"]
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--time-limit", 1000]
    support.run_command([*command, "--out", tmp_path, "tests", "pretrain", "decode", *timings], cwd=support.ROOT)
    summary = json.loads((tmp_path / "summary.json").read_text())
    seconds = {name: summary["parts"][name]["seconds"] for name in timings}
    assert summary["ratios"] == {"rloo-369m": seconds["rloo-369m/tuned-1"] / seconds["rloo-369m/norglm"]}
    assert summary["parts"]["pretrain"]["steps"] == 2
    assert (tmp_path / "logs.txt").read_text().count("\nkernels: ") == len(timings)
