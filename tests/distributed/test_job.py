import signal
from unittest import mock

import pytest
import torch

from norglm.config.stage import Stage
from norglm.distributed.job import Job, open_run, set_up_process
from norglm.energy.records import compute_total_kwh, read_energy_records
from norglm.errors import Stopped, UserError
from norglm.io.schemas import RunResult
from norglm.pretrain.stage import run_pretraining
from norglm.run.config import RunRecipe
from norglm.run.directory import lock_run_directory
from norglm.run.stop_controller import StopController
from norglm.training.engine import Engine
from tests.support import load_small_recipe


@pytest.fixture
def job(tmp_path):
    recipe = RunRecipe(stage=Stage.TRANSLATE, out=str(tmp_path))
    return Job(recipe, *set_up_process(recipe))


@pytest.fixture
def stop_controller(job):
    return StopController(job.run_directory, job.recipe.stop)


def test_a_run_holds_its_lock_catches_signals_once_restored_and_writes_its_result(job, stop_controller):
    original_handler = signal.getsignal(signal.SIGTERM)
    result_path = job.run_directory / "result.json"
    with open_run(job, stop_controller) as run:
        with pytest.raises(UserError, match="Another job is writing"), lock_run_directory(job.recipe):
            pass
        RunResult().write(result_path)
        run.record_launch({}, {})
        assert not result_path.exists()
        run.start()
        assert signal.getsignal(signal.SIGTERM) == original_handler
        run.on_state_restored()
        assert signal.getsignal(signal.SIGTERM) != original_handler
        result = run.finish(RunResult())
        assert [record.has_ended for record in read_energy_records(job.run_directory)] == [True]
    assert signal.getsignal(signal.SIGTERM) == original_handler
    assert RunResult.read(result_path).kwh == result.kwh == compute_total_kwh(job.run_directory) > 0


def test_restoring_state_twice_starts_wandb_once(job, stop_controller):
    with mock.patch("norglm.distributed.job.sync_to_wandb") as sync_to_wandb, open_run(job, stop_controller) as run:
        run.record_launch({}, {})
        run.start(track_energy=False)
        run.on_state_restored()
        run.on_state_restored()
    assert sync_to_wandb.call_count == 1
    assert read_energy_records(job.run_directory) == []


def test_a_stopped_run_closes_its_engine_and_records_the_energy_of_its_threads(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    with mock.patch.object(Engine, "close", autospec=True, side_effect=Engine.close) as close, pytest.raises(Stopped):
        run_pretraining(load_small_recipe(corpus, tmp_path, "stop.after_hours=1e-9"))
    assert close.call_count == 1
    assert [record.processors for record in read_energy_records(tmp_path)] == [1]
