"""Saving, deleting and exporting checkpoints."""

import json
import resource
import shutil
import threading

import pytest
import torch

from norglm.errors import UserError
from norglm.pretrain.stage import run_pretraining
from norglm.training.checkpoint import format as checkpoint_format
from norglm.training.checkpoint import manager
from norglm.training.checkpoint.paths import list_checkpoint_steps
from tests.pretrain.support import (
    assert_same_run,
    call_after_step,
    load_exported_weights,
    read_metric_column,
    rewind_run,
)
from tests.support import load_small_recipe, wait_until


def test_training_continues_during_a_save_without_changing_the_saved_state(corpus, tmp_path, monkeypatch):
    has_reached_step_5 = threading.Event()

    def write_after_step_5(*arguments):
        assert has_reached_step_5.wait(20)
        return checkpoint_format.write_shards(*arguments)

    recipe = load_small_recipe(corpus, tmp_path / "run", "checkpoint.every=3")
    monkeypatch.setattr(manager, "write_shards", write_after_step_5)
    with call_after_step(5, lambda trainer: has_reached_step_5.set()):
        run_pretraining(recipe)
    shutil.copytree(tmp_path / "run", tmp_path / "expected")
    rewind_run(tmp_path / "run", 3)
    run_pretraining(recipe)
    assert_same_run(tmp_path / "run", tmp_path / "expected")


def test_without_host_memory_for_a_copy_saving_blocks_and_its_time_is_reported(corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(manager, "_MAX_MEMORY_FRACTION", 0)
    written_files = []
    with call_after_step(4, lambda trainer: written_files.extend(tmp_path.glob("checkpoints/.step-*/*.safetensors"))):
        result = run_pretraining(load_small_recipe(corpus, tmp_path, "checkpoint.every=3"))
    assert len(written_files) == 1
    step_seconds = sum(64 / throughput for throughput in read_metric_column(tmp_path, "tokens_per_s"))
    assert result.save_share == pytest.approx(read_metric_column(tmp_path, "save_seconds")[3] / step_seconds)


def test_the_newest_checkpoints_and_milestones_are_kept_even_if_the_settings_change(corpus, tmp_path):
    overrides = ["train.steps=14", "checkpoint.every=2", "checkpoint.milestone_every=5"]
    run_pretraining(load_small_recipe(corpus, tmp_path, *overrides))
    assert list_checkpoint_steps(tmp_path) == [5, 10, 12, 14]
    run_pretraining(load_small_recipe(corpus, tmp_path, "train.steps=16", "checkpoint.keep=1"))
    names = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert names == [f"step-{step:08}" for step in (5, 10, 16)]


def test_a_full_disk_is_a_user_error_that_preserves_the_last_checkpoint(corpus, tmp_path):
    overrides = ["checkpoint.every=2", "checkpoint.keep=1"]
    run_pretraining(load_small_recipe(corpus, tmp_path / "expected", *overrides))
    recipe = load_small_recipe(corpus, tmp_path / "run", *overrides)
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(trainer):
        wait_until(lambda: not trainer.checkpoints.is_writing)  # The save of step 2 must succeed.
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, original_limits[1]))

    try:
        with call_after_step(3, limit_file_size), pytest.raises(UserError, match=r"step-00000004 .* step 2 is intact"):
            run_pretraining(recipe)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)
    assert [path.name for path in (tmp_path / "run" / "checkpoints").iterdir()] == ["step-00000002"]
    run_pretraining(recipe)
    assert_same_run(tmp_path / "run", tmp_path / "expected")


def test_any_checkpoint_can_be_exported_without_the_corpus(run_cli, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_format, "_FILE_BYTES", 50_000)
    data = shutil.copytree(corpus, tmp_path / "data")
    run_directory = tmp_path / "run"
    overrides = ["schedule.warmup_share=0", "schedule.final_lr=0.01", "checkpoint.every=3"]  # A constant schedule.
    run_pretraining(load_small_recipe(data, run_directory, *overrides))
    run_pretraining(load_small_recipe(data, tmp_path / "shorter", *overrides, "train.steps=3"))
    shutil.rmtree(data)

    run_cli("export", run_directory, "--step", 3, "--out", tmp_path / "early" / "model")
    expected_weights = load_exported_weights(tmp_path / "shorter")
    torch.testing.assert_close(load_exported_weights(tmp_path / "early"), expected_weights, rtol=0, atol=0)
    export_directory = run_directory / "exports" / "step-00000006"
    assert run_cli("export", run_directory, "--precision", "bf16").out.strip() == str(export_directory)
    assert json.loads((export_directory / "config.json").read_text())["dtype"] == "bfloat16"
    run_cli("generate", export_directory, "--prompt", "Hei")
    assert "It has 3, 6." in run_cli("export", run_directory, "--step", 4, expected_status=2).err
    assert "is not empty" in run_cli("export", run_directory, "--out", run_directory / "model", expected_status=2).err
    assert "has no checkpoint" in run_cli("export", tmp_path, expected_status=2).err
