"""A resumed run equals an uninterrupted one, and a different run is never resumed."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch

from norglm.distributed import job
from norglm.errors import UserError
from norglm.io.schemas import RunInfo
from norglm.pretrain.stage import run_pretraining
from norglm.run.directory import lock_run_directory
from norglm.training.checkpoint.paths import get_checkpoint_directory, list_checkpoint_steps
from tests.pretrain.support import assert_same_run, load_exported_weights, read_metric_column, rewind_run
from tests.support import (
    ROOT,
    build_command,
    build_small_overrides,
    load_small_recipe,
    read_directory_files,
    run_command,
    wait_until,
    write_random_corpus,
)


@pytest.fixture(scope="module")
def expected_run(corpus, tmp_path_factory):
    """The directory of an uninterrupted run. Tests must not modify it."""
    directory = tmp_path_factory.mktemp("expected")
    run_pretraining(load_small_recipe(corpus, directory, "checkpoint.every=2"))
    return directory


@pytest.fixture
def run_directory(expected_run, tmp_path):
    return shutil.copytree(expected_run, tmp_path / "run")


@pytest.fixture
def resume_run(corpus, run_directory):
    """A function that runs the recipe of `expected_run` in `run_directory`, with additional overrides."""
    return lambda *overrides: run_pretraining(
        load_small_recipe(corpus, run_directory, "checkpoint.every=2", *overrides)
    )


@pytest.mark.parametrize("case", ["zero.stage=1 precision=bf16", "zero.stage=3 precision=bf16 optimizer.name=muon"])
def test_resuming_is_exact(corpus, tmp_path, case):
    recipe = load_small_recipe(corpus, tmp_path / "run", "checkpoint.every=3", *case.split())
    run_pretraining(recipe)
    shutil.copytree(tmp_path / "run", tmp_path / "expected")
    rewind_run(tmp_path / "run", 3)
    run_pretraining(recipe)
    assert_same_run(tmp_path / "run", tmp_path / "expected")


def test_a_killed_run_of_several_epochs_resumes_exactly(tmp_path):
    data = write_random_corpus(tmp_path / "data", 50, 10 * 64)
    overrides = ["train.steps=40", "checkpoint.every=2"]
    run_directory = tmp_path / "run"
    command = build_command("pretrain", "norgpt-tiny", *build_small_overrides(data, run_directory, *overrides))
    with subprocess.Popen(command) as process:
        try:
            wait_until(lambda: process.poll() is not None or max(list_checkpoint_steps(run_directory), default=0) > 12)
        finally:
            process.kill()
    assert 12 < list_checkpoint_steps(run_directory)[-1] < 40

    for directory in (run_directory, tmp_path / "expected"):
        run_pretraining(load_small_recipe(data, directory, *overrides))
    assert_same_run(run_directory, tmp_path / "expected")
    assert len(list((run_directory / "energy").glob("attempt-*"))) == 2
    assert sorted(path.name for path in (run_directory / "checkpoints").iterdir()) == ["step-00000038", "step-00000040"]


def test_resuming_before_at_and_after_an_epoch_boundary_is_exact(tmp_path):
    data = write_random_corpus(tmp_path / "data", 50, 8 * 16 + 1)  # Two steps per epoch.
    recipe = load_small_recipe(data, tmp_path / "run", "train.steps=4", "checkpoint.every=1", "checkpoint.keep=9")
    run_pretraining(recipe)
    shutil.copytree(tmp_path / "run", tmp_path / "expected")
    for step in (1, 2, 3):
        rewind_run(tmp_path / "run", step)
        run_pretraining(recipe)
        assert_same_run(tmp_path / "run", tmp_path / "expected")


@pytest.mark.parametrize(
    ("kill_count", "min_interrupted_saves"),
    [pytest.param(10, 1, marks=pytest.mark.slow), pytest.param(50, 5, marks=pytest.mark.full)],
)
def test_kills_at_random_times_do_not_change_the_run(corpus, tmp_path, kill_count, min_interrupted_saves):
    overrides = [f"train.steps={20 * kill_count}", "optimizer.name=muon", "checkpoint.every=3", "validation.every=10"]
    run_directory = tmp_path / "run"
    arguments = ["pretrain", "norgpt-tiny", *build_small_overrides(corpus, run_directory, *overrides)]
    command = [sys.executable, "-m", "tests.pretrain.kill_repeatedly", kill_count, run_directory, *arguments]
    interrupted_save_count = int(run_command(command, cwd=ROOT).stdout.splitlines()[-1])
    assert interrupted_save_count >= min_interrupted_saves
    assert list_checkpoint_steps(run_directory)[-1] > 1.2 * kill_count
    for directory in (run_directory, tmp_path / "expected"):
        run_pretraining(load_small_recipe(corpus, directory, *overrides))
    assert_same_run(run_directory, tmp_path / "expected")


def truncate_shard_file(checkpoint_directory):
    os.truncate(checkpoint_directory / "rank-00000-000.safetensors", 5000)


def flip_bit(checkpoint_directory):
    path = checkpoint_directory / "rank-00000-000.safetensors"
    content = bytearray(path.read_bytes())
    content[-100] ^= 1
    path.write_bytes(content)


def delete_metadata(checkpoint_directory):
    (checkpoint_directory / "checkpoint.json").unlink()


@pytest.mark.parametrize("corrupt_checkpoint", [truncate_shard_file, flip_bit, delete_metadata])
def test_the_newest_intact_checkpoint_is_used(resume_run, run_directory, expected_run, capsys, corrupt_checkpoint):
    rewind_run(run_directory, 6)
    corrupt_checkpoint(get_checkpoint_directory(run_directory, 6))
    os.utime(get_checkpoint_directory(run_directory, 4), (0, 0))
    with (run_directory / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "lo')
    resume_run()
    assert f"Resuming from {get_checkpoint_directory(run_directory, 4)}" in capsys.readouterr().err
    assert len(list((run_directory / "checkpoints").glob("damaged-step-00000006-*"))) == 1
    assert_same_run(run_directory, expected_run)


def test_a_run_with_only_corrupt_checkpoints_does_not_restart(resume_run, run_directory, expected_run):
    for step in (4, 6):
        truncate_shard_file(get_checkpoint_directory(run_directory, step))
    with pytest.raises(UserError, match=r"Every checkpoint in .* is corrupt"):
        resume_run("train.steps=8")
    assert_same_run(run_directory, expected_run)


def test_a_kill_before_the_export_repeats_no_step(resume_run, run_directory, expected_run):
    rewind_run(run_directory, 6)
    assert resume_run().val_loss == read_metric_column(expected_run, "val_loss")[-1]
    assert_same_run(run_directory, expected_run)


def test_a_finished_run_is_unchanged_unless_it_gets_more_steps(resume_run, run_directory, expected_run):
    original_files = read_directory_files(run_directory)
    assert resume_run().model_dump() == json.loads(original_files[run_directory / "result.json"])
    assert read_directory_files(run_directory) == original_files
    assert resume_run("train.steps=9").steps == 9
    assert read_metric_column(run_directory, "step") == list(range(1, 10))
    assert read_metric_column(run_directory, "loss")[:6] == read_metric_column(expected_run, "loss")
    weights_path = run_directory / "model" / "model.safetensors"
    assert weights_path.read_bytes() != original_files[weights_path]


def test_a_different_run_in_the_same_directory_is_rejected(resume_run, run_directory, corpus, tmp_path):
    original_files = read_directory_files(run_directory)
    other_corpus = write_random_corpus(tmp_path / "other", 401, 1000)
    for override, message in {
        "architecture.layers=3": "architecture.layers was 2 and is now 3",
        "optimizer.name=muon": "optimizer.name was adamw",
        "train.batch_size=8": "train.batch_size was 4",
        "seed=1": "seed was 0",
        "train.steps=3": "it is at step 6",
        f"data={other_corpus}": "not those that it was trained on",
        f"out={corpus}": "contains a run of `norglm prepare`",
    }.items():
        with pytest.raises(UserError, match=message):
            resume_run(override)
    recipe = load_small_recipe(corpus, run_directory)
    with lock_run_directory(recipe), pytest.raises(UserError, match="Another job is writing"):
        resume_run()
    assert read_directory_files(run_directory) == original_files
    shutil.rmtree(run_directory / "checkpoints")
    with pytest.raises(UserError, match="no checkpoint to resume from"):
        resume_run("train.steps=9")


def test_a_finished_run_can_be_exported_in_another_precision(resume_run, run_directory, expected_run):
    resume_run("export_precision=bf16")
    expected_weights = {name: weight.bfloat16() for name, weight in load_exported_weights(expected_run).items()}
    torch.testing.assert_close(load_exported_weights(run_directory), expected_weights, rtol=0, atol=0)


def test_a_rank_that_sees_another_directory_is_rejected(expected_run, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "_NFS_CACHE_SECONDS", 0)
    run_id = RunInfo.read(expected_run / "run.json").id
    with pytest.raises(UserError, match="does not see the same"):
        job.check_shared_directory(tmp_path / "local-disk", run_id)
