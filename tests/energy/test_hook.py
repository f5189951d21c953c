import subprocess
import sys
import time
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from norglm import api, hardware
from norglm.energy import sensors
from norglm.energy.callback import EnergyCallback
from norglm.energy.hook import track
from norglm.energy.records import read_energy_records
from tests import support

TRACKING_SCRIPT = """
import sys
import torch
from norglm import hardware
from norglm.energy import monitor
from norglm.energy.hook import track
monitor.WRITE_INTERVAL_SECONDS = 0.05
torch.set_num_threads(hardware.count_cpu_cores())
with track(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


def build_trainer(model_directory, output_directory, *callbacks):
    examples = [{"input_ids": torch.arange(8), "labels": torch.arange(8)}] * 8
    options = {"max_steps": 4, "per_device_train_batch_size": 2, "logging_steps": 2, "save_strategy": "no"}
    arguments = TrainingArguments(
        output_directory, use_cpu=True, report_to="none", include_num_input_tokens_seen="all", **options
    )
    return Trainer(
        AutoModelForCausalLM.from_pretrained(model_directory), arguments, train_dataset=examples, callbacks=[*callbacks]
    )


def test_shared_cores_count_once_and_a_killed_launch_is_recorded(tmp_path):
    command = [sys.executable, "-c", TRACKING_SCRIPT, tmp_path]
    processes = [subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) for _ in range(2)]
    assert all(process.stdout.readline() for process in processes)
    support.wait_until(lambda: read_energy_records(tmp_path)[0].seconds > 0.2)
    for process in processes:
        process.kill()
        process.communicate()
    with track(tmp_path, pue=1.1):
        pass
    killed, restarted = read_energy_records(tmp_path)
    assert (killed.attempt, killed.processors, restarted.attempt, restarted.pue) == (
        1,
        hardware.count_cpu_cores(),
        2,
        1.1,
    )
    assert killed.seconds > 0.2


def test_each_process_tracks_its_threads_until_all_cores_are_tracked(tmp_path, monkeypatch):
    monkeypatch.setattr(hardware, "count_cpu_cores", lambda: 4)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with track(tmp_path), track(tmp_path), track(tmp_path):
        assert sorted(record.processors for record in read_energy_records(tmp_path)) == [1, 3]


def test_a_rank_tracks_its_visible_gpu_and_an_unknown_gpu_uses_its_power_limit(tmp_path, monkeypatch):
    visible_gpus = [("NVIDIA A100-SXM4-80GB", "c"), ("NVIDIA X1", "a")]  # As with CUDA_VISIBLE_DEVICES=2,0.
    gpus = [SimpleNamespace(name=name, uuid=uuid, total_memory=1, major=9) for name, uuid in visible_gpus]
    monkeypatch.setattr(torch.cuda, "device_count", gpus.__len__)
    monkeypatch.setattr(torch.cuda, "get_device_properties", gpus.__getitem__)
    monkeypatch.setattr(sensors, "read_power_limit", {"GPU-a": 123.0}.__getitem__)
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "1")
    with track(tmp_path):
        assert [(record.watts, record.power_basis) for record in read_energy_records(tmp_path)] == [
            (123, "power limit")
        ]
        with track(tmp_path, gpus=[0, 1]):
            assert [(record.attempt, record.watts) for record in read_energy_records(tmp_path)] == [(1, 123), (1, 400)]


def test_the_callback_records_throughput_and_extends_the_trainers_log(get_base_model, tmp_path):
    trainer = build_trainer(get_base_model("gpt2"), tmp_path, EnergyCallback())
    trainer.train()
    (run,) = api.energy(tmp_path).runs
    totals = [rate * run.hours * 3600 for rate in (run.steps_per_s, run.samples_per_s, run.tokens_per_s)]
    assert totals == pytest.approx([4, 8, 64])
    assert 0 < trainer.state.log_history[0]["kwh"] < trainer.state.log_history[1]["kwh"]


def test_time_after_a_crash_is_not_counted_and_the_next_training_is(get_base_model, tmp_path):
    class FailingCallback(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        build_trainer(get_base_model("gpt2"), tmp_path, EnergyCallback(), FailingCallback()).train()
    crash_time = time.time()
    build_trainer(get_base_model("gpt2"), tmp_path, EnergyCallback()).train()
    first, second = read_energy_records(tmp_path)
    assert first.started < first.started + first.seconds <= crash_time < second.started and second.attempt == 2


def test_metrics_are_added_to_the_users_wandb_step(tmp_path, monkeypatch):
    import wandb

    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    with wandb.init(mode="offline", dir=tmp_path) as run, track(tmp_path) as energy:
        metrics = energy.reached(steps=1)
        run.log({"loss": 2.0})
        assert (run.step, run.summary["loss"], run.summary["kwh"]) == (1, 2.0, metrics["kwh"])
    wandb.teardown()
