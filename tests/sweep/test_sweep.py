import json
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from norglm import api
from norglm.errors import Stopped, UserError
from norglm.io.schemas import RunInfo
from norglm.sweep import ranking, runner
from norglm.sweep.grid import build_trials, format_grid, parse_grid_options
from norglm.sweep.result import SweepRun
from tests import support
from tests.finetune.support import build_small_arguments, write_summarization_data
from tests.pretrain.support import call_after_step
from tests.slurm.test_submit import TEST_CLUSTER_SITE


def build_arguments(corpus, output_directory):
    overrides = support.build_small_overrides(corpus, output_directory, "train.max_skipped=2")
    return ["norgpt-tiny", *(override for override in overrides if not override.startswith("optimizer.lr="))]


def count_launches(result):
    return [RunInfo.read(Path(run.out, "run.json")).attempts for run in result.runs]


def test_a_sweep_survives_divergence_resumes_and_ranks(corpus, tmp_path, run_cli):
    arguments = build_arguments(corpus, tmp_path)
    grid = {"optimizer.lr": [1e30, 1e-4, 1e-2]}
    stop_file = tmp_path / "optimizer.lr-0.0001/STOP"
    with call_after_step(5, lambda trainer: stop_file.touch()), pytest.raises(Stopped):
        api.sweep(*arguments, grid=grid)
    result = api.sweep(*arguments, grid=grid)
    assert [(entry.rank, entry.settings["optimizer.lr"]) for entry in result.ranking] == [
        (1, 1e-2),
        (2, 1e-4),
        (None, 1e30),
    ]
    assert [run.state for run in result.runs] == ["finished", "finished", "diverged"]
    assert result.best.mean == json.loads((tmp_path / "optimizer.lr-0.01/result.json").read_text())["val_loss"]
    assert result.edge_keys == []
    assert json.loads((tmp_path / "sweep.json").read_text()) == result.model_dump()

    assert "diverged: at step" in run_cli("sweep", *arguments, "--grid", "optimizer.lr=1e30,0.0001,1E-2").out
    output = run_cli("sweep", *arguments, "--grid", "optimizer.lr=1e-4,1e-2").out
    assert "The best optimizer.lr, 0.01, is at the edge of the grid. Add a higher value." in output
    with pytest.raises(UserError, match=r"train\.steps was \d+ and is now 99\. An extended run cannot be compared"):
        api.sweep(*arguments, "train.steps=99", grid=grid)
    assert count_launches(result) == [1, 2, 1]

    # As if the runs had been queued by an earlier command, and had finished after this one's checks.
    for override, expected_state in [("seed=0", "finished"), ("seed=1", "unfinished"), ("train.steps=9", "unfinished")]:
        (trial,) = build_trials(arguments[0], [*arguments[1:], override], {}, {"optimizer.lr": ["0.01"]})
        assert runner._read_state(trial) == expected_state


def test_a_sweep_survives_out_of_memory_and_ranks_an_added_batch_size(corpus, tmp_path):
    def raise_out_of_memory(trainer):
        if trainer.job.recipe.train.batch_size == 2:
            raise torch.OutOfMemoryError("CUDA out of memory.\nDetails")

    arguments = [item for item in build_arguments(corpus, tmp_path) if not item.startswith("train.batch_size=")]
    arguments += ["train.steps=1", "validation.batches=1"]
    with call_after_step(1, raise_out_of_memory):
        result = api.sweep(*arguments, grid={"train.batch_size": [2, 3]})
    assert [(run.state, run.error) for run in result.runs] == [
        ("finished", None),
        ("failed", "OutOfMemoryError: CUDA out of memory."),
    ]
    result = api.sweep(*arguments, grid={"train.batch_size": [3, 4]})
    assert [entry.rank for entry in result.ranking] == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--grid", "optimizer.lr=0.01,-1"], "optimizer.lr should be greater than 0"),
        (["--grid", "optimizer.rl=0.01"], "Did you mean optimizer.lr?"),
        (["--grid", "optimizer.lr=0.01,1e-2"], "optimizer.lr=0.01 twice"),
        (["--grid", "optimizer.lr=0.01,"], "no empty value"),
        (["--grid", "seed=1", "--grid", "seed=2"], "given twice"),
        (["--grid", "train.steps=1,2"], "both in the grid and set"),
        (["--grid", "out=a,b"], "cannot be in the grid"),
        (["--grid", "weights.other_sources=1,0"], "weights.other_sources=0.0: weights leave no training text"),
        (["--grid", "architecture.layers=1,100000000"], "GiB of memory"),
        (["--grid", "seed=1", "--metric", "val_los"], "--metric should be one of"),
        (["--grid", "seed=1", "site.nodes=2"], "Pass --site too"),
        (["--grid", f"seed={','.join(map(str, range(1001)))}"], "the limit is 1,000"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_run_starts_if_any_combination_is_invalid(corpus, tmp_path, run_cli, options, message):
    assert message in run_cli("sweep", *build_arguments(corpus, tmp_path), *options, expected_status=2).err
    assert not any(tmp_path.iterdir())


def test_another_directory_or_stage_is_rejected(corpus):
    with pytest.raises(UserError, match="is not empty and contains no sweep"):
        api.sweep(*build_arguments(corpus, corpus), grid={"seed": [1]})
    with pytest.raises(UserError, match="a sweep takes one for: pretrain, finetune"):
        api.sweep("corpus", input="a", out="b", grid={"seed": [1]})


def test_values_become_distinct_directories_inside_out():
    assert parse_grid_options(["a=[x, y],{b: 1, c: 2}, z"]) == {"a": ["[x, y]", "{b: 1, c: 2}", "z"]}
    grid = format_grid({"data": ["../a/b", "..-a-b", Path("x" * 300), "/home/kari/b"], "seed": np.arange(2)})
    directories = {trial.run_directory for trial in build_trials("norgpt-tiny", [], {"out": "sweep"}, grid)}
    assert len(directories) == 8
    assert not any("kari" in directory.name for directory in directories)
    assert {directory.parent for directory in directories} == {Path("sweep")}
    assert max(len(directory.name) for directory in directories) < 255


def test_batch_sizes_are_validated_on_equally_many_sequences():
    trials = build_trials("norgpt-tiny", [], {}, {"train.batch_size": ["4", "6", "16"]})
    assert [trial.recipe.validation_sequence_count for trial in trials] == [128] * 3


def rank_values(values_by_lr, metric="val_loss", group_runs=lambda runs, metric: [list(runs)]):
    grid = format_grid({"optimizer.lr": values_by_lr, "seed": range(2)})
    trials = build_trials("norqwen-400m", [], {}, grid)
    values = [value for seed_values in values_by_lr.values() for value in seed_values]
    runs = [
        SweepRun(out=trial.recipe.out, settings=trial.settings, value=value, state="finished" if value else "diverged")
        for trial, value in zip(trials, values, strict=True)
    ]
    with mock.patch.object(ranking, "group_by_validation_data", group_runs):
        return ranking.rank_runs(trials, runs, metric)


def test_differences_are_compared_with_the_spread_between_seeds():
    values_by_lr = {0.001: [3.0, 3.2], 0.002: [3.1, 3.3], 0.004: [3.6, 3.7], 0.008: [2.0, None]}
    result = rank_values(values_by_lr)
    assert [(entry.rank, entry.exceeds_spread) for entry in result.ranking] == [
        (1, None),
        (2, False),
        (3, True),
        (None, None),
    ]
    assert (result.best.mean, result.best.standard_deviation) == pytest.approx((3.1, 0.02**0.5))
    text = result.table().as_format("text")
    for expected in ("Its lead of 0.1 is within the spread", "Add a lower value", "weight_decay is auto", "1 diverged"):
        assert expected in text
    result = rank_values(values_by_lr, metric="val_accuracy")
    assert (result.best.settings, result.edge_keys) == ({"optimizer.lr": 0.004}, [])
    assert "Its lead of 0.45 exceeds the spread" in result.table().as_format("text")


def test_runs_with_other_validation_data_are_not_ranked():
    values_by_lr = {0.001: [3.0, 3.2], 0.002: [3.1, 3.3], 0.004: [1.0, 1.1]}
    result = rank_values(values_by_lr, group_runs=lambda runs, metric: [list(runs)[:4], list(runs)[4:]])
    assert [(entry.rank, entry.mean) for entry in result.ranking] == [(1, 3.1), (2, 3.2), (None, 1.05)]
    assert "2 finished runs are not ranked" in result.notes[-1]


def test_a_failed_finetuning_run_is_reported_and_the_others_finish(get_base_model, tmp_path, run_cli):
    data = write_summarization_data(tmp_path)
    arguments = build_small_arguments("lora-summarization", get_base_model("gpt2"), data, tmp_path / "sweep")
    output = run_cli("sweep", *arguments, "--grid", "train.skip_steps=1-4,null", "--json", expected_status=2)
    runs = [entry["runs"][0] for entry in json.loads(output.out)["ranking"]]
    assert [run["state"] for run in runs] == ["finished", "failed"]
    assert "covers all 4 steps" in runs[1]["error"]
    assert "1 of 2 runs failed" in output.err


@pytest.mark.slow
def test_a_sweep_on_slurm_submits_each_unfinished_run_once(slurm_environment, corpus, tmp_path, monkeypatch):
    for name in ("SLURM_CONF", "PATH"):
        monkeypatch.setenv(name, slurm_environment[name])
    site = tmp_path / "site.yaml"
    site.write_text(TEST_CLUSTER_SITE)
    arguments = [*build_arguments(corpus, tmp_path / "sweep"), "site.time=10"]
    options = {"grid": {"optimizer.lr": [1e30, 1e-2]}, "site": site}
    api.sweep(*arguments[:-1], grid={"optimizer.lr": [1e30]})
    assert [run.state for run in api.sweep(*arguments, **options, wait=False).runs] == ["diverged", "queued"]
    for _ in range(2):
        result = api.sweep(*arguments, **options)
        assert [run.state for run in result.runs] == ["finished", "diverged"]
    assert len(list(tmp_path.glob("sweep/*/slurm/*.log"))) == 1
