import socket

import pytest

from norglm.pretrain.stage import run_pretraining
from norglm.run.metrics_log import read_metrics
from tests.support import load_small_recipe


@pytest.fixture
def run_directory(tmp_path, monkeypatch):
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path))
    return tmp_path / "run"


def test_wandb_is_opt_in_and_gets_every_step_of_a_resumed_run_under_one_id(corpus, run_directory):
    run_pretraining(load_small_recipe(corpus, run_directory, "train.steps=1"))
    assert not list(run_directory.glob("wandb*"))
    for step_count in (2, 4):
        run_pretraining(load_small_recipe(corpus, run_directory, "wandb.mode=offline", f"train.steps={step_count}"))
    first_record, second_record = sorted(run_directory.glob("wandb/offline-run-*/*.wandb"))
    assert first_record.name == second_record.name
    losses = [repr(record["loss"]).encode() for record in read_metrics(run_directory)]
    assert len(losses) == 4
    assert all(loss in first_record.read_bytes() for loss in losses[:2])
    assert all(loss in second_record.read_bytes() for loss in losses)


def test_a_stalled_wandb_server_does_not_block_training(corpus, run_directory, monkeypatch, capsys):
    with socket.create_server(("127.0.0.1", 0)) as server:  # It accepts connections and never responds.
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        run_pretraining(load_small_recipe(corpus, run_directory, "wandb.project=test", "wandb.finish_seconds=2"))
    assert [record["step"] for record in read_metrics(run_directory)] == [1, 2, 3, 4, 5, 6]
    assert "wandb did not get every step" in capsys.readouterr().err
