"""A run saves and exits on a signal, a file or a deadline, and never hangs when a node fails."""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager

import psutil
import pytest

from norglm.energy.records import read_energy_records
from norglm.pretrain.stage import run_pretraining
from norglm.run.config import StopConfig
from norglm.run.stop_controller import StopController, StopReason
from norglm.training.checkpoint.paths import list_checkpoint_steps
from tests.pretrain import reference
from tests.pretrain.support import assert_same_run, call_after_step, read_metric_column
from tests.support import (
    ROOT,
    build_deepspeed_command,
    build_small_overrides,
    find_free_port,
    kill_process_tree,
    load_small_recipe,
    wait_until,
)


@pytest.fixture(scope="module")
def expected_run(corpus, tmp_path_factory):
    directory = tmp_path_factory.mktemp("expected")
    run_pretraining(load_small_recipe(corpus, directory))
    return directory


@pytest.mark.parametrize(("trigger", "status"), [("SIGTERM", 3), ("SIGINT", 3), ("SIGUSR1", 75), ("STOP", 3)])
def test_a_stop_request_saves_the_current_step(run_cli, corpus, expected_run, tmp_path, trigger, status):
    def request_stop(trainer):
        if trigger == "STOP":
            (tmp_path / "STOP").touch()
        else:
            signal.raise_signal(signal.Signals[trigger])

    def get_signal_handlers():
        return [signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGINT)]

    original_handlers = get_signal_handlers()
    overrides = build_small_overrides(corpus, tmp_path, "log_every=5")
    with call_after_step(3, request_stop):
        output = run_cli("pretrain", "norgpt-tiny", *overrides, expected_status=status)
    assert "Saved step 3 and stopped" in output.err
    assert list_checkpoint_steps(tmp_path) == [3]
    assert read_metric_column(tmp_path, "step") == [1, 2, 3]
    assert not (tmp_path / "model").exists()
    assert get_signal_handlers() == original_handlers
    run_pretraining(load_small_recipe(corpus, tmp_path))
    assert_same_run(tmp_path, expected_run)


def test_every_launch_takes_a_step_even_after_its_deadline(run_cli, corpus, tmp_path):
    overrides = build_small_overrides(corpus, tmp_path, "stop.after_hours=1e-9", "train.steps=3")
    for step, status in ((1, 75), (2, 75), (3, 0)):
        run_cli("pretrain", "norgpt-tiny", *overrides, expected_status=status)
        assert list_checkpoint_steps(tmp_path)[-1] == step


@pytest.mark.parametrize(("time_limit", "deadline"), [(3600, 3000), (400, 200)])
def test_a_slurm_job_stops_a_margin_before_its_time_limit(tmp_path, monkeypatch, time_limit, deadline):
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(1000 + time_limit))
    monkeypatch.setattr(time, "time", lambda: 1000)
    stop_controller = StopController(tmp_path, StopConfig())
    for seconds, expected_reason in ((deadline - 1, StopReason.NONE), (deadline, StopReason.DEADLINE)):
        monkeypatch.setattr(time, "time", lambda seconds=seconds: 1000 + seconds)
        assert stop_controller.get_stop_reason(check_stop_file=True) == expected_reason


@contextmanager
def launch_two_nodes(overrides):
    """Start two torchrun launchers that communicate over loopback, and yield them with stderr piped."""
    port = find_free_port()
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    with ExitStack() as stack:
        launchers = []
        for node_rank in range(2):
            options = ["--nnodes=2", f"--node-rank={node_rank}", "--master-addr=127.0.0.1", f"--master-port={port}"]
            command = [sys.executable, "-m", "torch.distributed.run", *options, ROOT / "launch" / "pretrain.py"]
            launcher = psutil.Popen(
                [*command, "norgpt-tiny", *overrides], env=environment, stderr=subprocess.PIPE, text=True
            )
            launchers.append(stack.enter_context(launcher))
            stack.callback(kill_process_tree, launcher)
        yield launchers


def wait_for_step(run_directory, step):
    wait_until(lambda: len(read_metric_column(run_directory, "step")) >= step, timeout=300)


@pytest.mark.slow
def test_two_nodes_stop_together_on_one_signal_and_match_the_reference_loop(corpus, tmp_path):
    overrides = ["train.steps=30", "optimizer.lr=1e-4", "zero.stage=3"]
    with launch_two_nodes(build_small_overrides(corpus, tmp_path, *overrides)) as (first_node, second_node):
        wait_for_step(tmp_path, 2)
        second_node.children()[0].send_signal(signal.SIGUSR1)
        assert "stopped because of SIGUSR1" in first_node.communicate(timeout=60)[1]
    assert list_checkpoint_steps(tmp_path) == read_metric_column(tmp_path, "step")[-1:] != [30]
    with launch_two_nodes(build_small_overrides(corpus, tmp_path, *overrides)) as launchers:
        for launcher in launchers:
            stderr = launcher.communicate(timeout=300)[1]
            assert launcher.returncode == 0, stderr
    launches = [(record.attempt, record.has_ended) for record in read_energy_records(tmp_path)]
    assert launches == [(1, True)] * 2 + [(2, True)] * 2
    reference.check_against_reference_loop(load_small_recipe(corpus, tmp_path, *overrides))


@pytest.mark.slow
@pytest.mark.parametrize("failure_signal", [signal.SIGKILL, signal.SIGSTOP])
def test_a_node_exits_when_the_other_dies_or_hangs(corpus, tmp_path, failure_signal):
    overrides = ["train.steps=1e6", "checkpoint.every=2", "stop.timeout_minutes=0.3"]
    with launch_two_nodes(build_small_overrides(corpus, tmp_path, *overrides)) as (first_node, second_node):
        wait_for_step(tmp_path, 8)
        second_node.children()[0].send_signal(failure_signal)
        first_node.communicate(timeout=90)
        assert first_node.returncode != 0
    total_steps = list_checkpoint_steps(tmp_path)[-1] + 1
    assert run_pretraining(load_small_recipe(corpus, tmp_path, f"train.steps={total_steps}")).steps == total_steps


@pytest.mark.slow
def test_ctrl_c_under_the_deepspeed_launcher_saves_before_exiting(corpus, tmp_path):
    overrides = build_small_overrides(corpus, tmp_path, "train.steps=1e6")
    command = build_deepspeed_command(2, "launch/pretrain.py", "norgpt-tiny", *overrides)
    with psutil.Popen(list(map(str, command)), stderr=subprocess.PIPE, text=True, process_group=0) as launcher:
        try:
            wait_for_step(tmp_path, 2)
            os.killpg(launcher.pid, signal.SIGINT)  # As a terminal does.
            assert "stopped because of Ctrl-C" in launcher.communicate(timeout=60)[1]
        finally:
            kill_process_tree(launcher)
    assert list_checkpoint_steps(tmp_path) == read_metric_column(tmp_path, "step")[-1:]
