from pathlib import Path

import pytest

from norglm.config.base import Recipe
from norglm.config.stage import Stage
from norglm.pretrain.stage import run_pretraining
from norglm.run.directory import lock_run_directory
from norglm.run.metrics_log import rewind_metrics
from norglm.training.checkpoint.paths import list_checkpoint_steps
from tests.support import load_small_recipe


@pytest.mark.parametrize("corruption", [b"\0" * 30 + b"\n", b"\0" * 30, b'{"step": 2, "lo\0\0\0\0ss": 1}\n'])
def test_rewinding_metrics_drops_zero_filled_data_and_keeps_complete_records(tmp_path, corruption):
    lines = [b'{"step": %d, "loss": 1.5}\n' % step for step in range(1, 5)]
    (tmp_path / "metrics.jsonl").write_bytes(lines[0] + corruption + b"".join(lines[1:]) + b'{"st')
    rewind_metrics(tmp_path, 3)
    assert (tmp_path / "metrics.jsonl").read_bytes() == b"".join(lines[:3])


def test_an_old_checkpoint_with_a_users_file_is_not_removed(corpus, tmp_path):
    overrides = ["checkpoint.every=1", "checkpoint.keep=1"]
    run_pretraining(load_small_recipe(corpus, tmp_path, *overrides, "train.steps=1"))
    (tmp_path / "checkpoints/step-00000001/notes.txt").touch()
    run_pretraining(load_small_recipe(corpus, tmp_path, *overrides, "train.steps=3"))
    assert list_checkpoint_steps(tmp_path) == [1, 3]


def test_a_full_disk_in_any_stage_names_the_run_directory(tmp_path):
    recipe = Recipe(stage=Stage.EVALUATE, out=str(tmp_path))
    with pytest.raises(OSError, match=f"No space left on device: '{tmp_path}'"), lock_run_directory(recipe):
        Path("/dev/full").write_text("text")
