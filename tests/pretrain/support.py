"""Helpers that inspect, interrupt and launch training runs."""

import json
import os
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from norglm.pretrain.config import PretrainRecipe
from norglm.run.metrics_log import read_metrics
from norglm.training.checkpoint.paths import get_checkpoint_directory
from tests.support import ROOT, build_deepspeed_command, run_command


class _AbortRunError(Exception):
    pass


def read_metric_column(run_directory, key):
    return [record.get(key) for record in read_metrics(Path(run_directory))]


def load_exported_weights(run_directory):
    return load_file(Path(run_directory) / "model" / "model.safetensors")


def assert_same_run(run_directory, expected_directory):
    for key in ("step", "tokens", "lr", "loss", "val_loss"):
        assert read_metric_column(run_directory, key) == read_metric_column(expected_directory, key), key
    expected_weights = load_exported_weights(expected_directory)
    torch.testing.assert_close(load_exported_weights(run_directory), expected_weights, rtol=0, atol=0)


def rewind_run(run_directory, step):
    """Put a finished run in the state that a kill after the checkpoint of `step` would have left."""
    shutil.rmtree(run_directory / "model")
    for directory in (run_directory / "checkpoints").iterdir():
        if directory > get_checkpoint_directory(run_directory, step):
            shutil.rmtree(directory)
    (run_directory / "result.json").unlink()


@contextmanager
def wrap_train_step(wrapper):
    """Replace `Trainer.train_step` with `wrapper(train_step, trainer, step)`, where `train_step` is the original."""
    from norglm.training.trainer import Trainer

    train_step = Trainer.train_step
    with mock.patch.object(Trainer, "train_step", lambda trainer, step: wrapper(train_step, trainer, step)):
        yield


def call_after_step(target_step, callback):
    """Return a context in which `callback(trainer)` runs after the update of `target_step`, before it is logged."""

    def run_step(train_step, trainer, step):
        loss = train_step(trainer, step)
        if step == target_step:
            callback(trainer)
        return loss

    return wrap_train_step(run_step)


def inspect_after_step(recipe, step, callback):
    """Pretrain for `step` steps, call `callback(trainer)`, and abort the run."""
    from norglm.pretrain.stage import run_pretraining

    inspected_steps = []

    def inspect_and_abort(trainer):
        callback(trainer)
        inspected_steps.append(step)
        raise _AbortRunError

    with suppress(_AbortRunError), call_after_step(step, inspect_and_abort):
        run_pretraining(recipe)
    assert inspected_steps == [step]


def get_model_with_loss(trainer):
    """Return the `NextTokenLoss` module that a pretraining run optimises."""
    return trainer.engine._deepspeed_engine.module


def launch_recipes(world_size, directory, overrides_by_run):
    """Pretrain once for each list of overrides, in a single launch of `world_size` ranks."""
    path = directory / "runs.json"
    path.write_text(json.dumps(overrides_by_run))
    command = build_deepspeed_command(world_size, "tests/pretrain/run_recipes.py", path)
    run_command(command, env=os.environ | {"PYTHONPATH": str(ROOT)})


def select_multi_rank_engine(monkeypatch):
    """Make ZeRO stage 2 on one process leave the gradients to DeepSpeed, as it does on several."""
    uses_gradient_buffer = PretrainRecipe.uses_gradient_buffer
    monkeypatch.setattr(PretrainRecipe, "uses_gradient_buffer", lambda recipe, _: uses_gradient_buffer(recipe, 2))


def read_data_rows(card_path):
    table = card_path.read_text().partition("### Data\n\n")[2].partition("\n\n")[0]
    return [[cell.strip() for cell in line[1:-1].split(" | ")] for line in table.splitlines()[2:]]
