"""The estimates of `norglm plan`."""

import json
import re

import pytest

from norglm.config.loader import load_config
from norglm.pretrain.config import PretrainRecipe


@pytest.fixture
def run_plan(run_cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: json.loads(run_cli("plan", *arguments, "--json").out)


@pytest.mark.parametrize(
    ("name", "device", "gpu_count"),
    [
        ("norgpt-369m", "A100-40G", 6),
        ("norgpt-3b", "A100-80G", 4),
        ("norllama-3b", "A100-80G", 4),
        ("norgpt-23b", "A100-80G", 28),
    ],
)
def test_the_papers_recipes_fit_the_papers_gpus(run_plan, name, device, gpu_count):
    estimates = run_plan(name)
    assert (estimates["device"], estimates["processors"], estimates["fits"]) == (device, gpu_count, True)


def test_hours_and_energy_follow_the_documented_formula(run_plan):
    estimates = run_plan("norgpt-3b", "--gpu", "h100", "--gpus", 8)
    hours = 25e9 * (6 * (2_953_192_704 - 2048 * 2688) + 12 * 32 * 2688 * 2048) / (8 * 0.4 * 989e12) / 3600
    hours += estimates["steps"] * estimates["communication"]["exposed_seconds"] / 3600
    assert estimates["hours"] == pytest.approx(hours, rel=1e-5)
    assert estimates["kwh"] == pytest.approx(hours * 8 * 700 * 1.58 / 1000, rel=1e-5)


def test_norgpt_3b_fast_scales_to_32_gh200s(run_plan, run_cli):
    arguments = ["norgpt-3b-fast", "--gpu", "GH200", "--gpus", 32]
    estimates = run_plan(*arguments)
    # The backward pass hides every gradient but the embedding's, and nothing hides the gathering of bf16 weights.
    exposed_bytes = (4 * 64_000 * 2688 + 2 * 2_953_192_704) * 31 / 32
    assert estimates["communication"]["exposed_seconds"] == pytest.approx(exposed_bytes / 90e9)
    assert estimates["fits"] and estimates["scaling_efficiency"] >= 0.85
    assert "assuming 90 GB/s between 8 nodes" in run_cli("plan", *arguments).out


def test_communication_depends_on_the_gpu_count_stage_and_dtype(run_plan):
    def estimate_run(gpu_count, *overrides):
        return run_plan("norgpt-3b-fast", *overrides, "--gpu", "A100-80G", "--gpus", gpu_count)

    assert estimate_run(1)["communication"] is None
    assert estimate_run(1)["kwh"] < estimate_run(4)["kwh"] < estimate_run(64)["kwh"]
    baseline = estimate_run(4)["communication"]
    assert (
        estimate_run(4, "zero.reduce_dtype=bf16")["communication"]["gradient_bytes"] == baseline["gradient_bytes"] / 2
    )
    stage_3 = estimate_run(4, "zero.stage=3")["communication"]  # 16 micro-batches, each with two gathers.
    assert stage_3["gradient_bytes"] == pytest.approx(16 * baseline["gradient_bytes"])
    assert stage_3["weight_bytes"] == pytest.approx(32 * baseline["weight_bytes"])


def test_embedding_lookups_cost_no_flops(run_plan):
    tied, untied = (run_plan("norllama-3b", f"architecture.tie_embeddings={value}") for value in ("true", "false"))
    assert tied["parameters"] < untied["parameters"]
    assert tied["step_compute_seconds"] == untied["step_compute_seconds"]


def test_the_vocabulary_comes_from_the_corpus(run_plan, corpus):
    without_corpus = run_plan("norgpt-tiny")
    with_corpus = run_plan("norgpt-tiny", f"data={corpus}")
    assert without_corpus["parameters"] - with_corpus["parameters"] == (64_000 - 401) * 128


def test_the_advice_fits_when_followed(run_plan):
    arguments = ("norgpt-3b", "--gpu", "A100-40G", "--gpus", 2)
    initial_estimates = run_plan(*arguments)
    assert not initial_estimates["fits"]
    overrides, gpu_count = re.search(
        r"fit with ([^(,]*).*or with (\d+) x A100-40G", initial_estimates["advice"]
    ).groups()
    assert run_plan(*arguments, *overrides.split())["fits"]
    assert run_plan(*arguments[:-1], gpu_count)["fits"]


def test_an_unknown_gpu_and_an_uneven_count_are_rejected(run_cli):
    assert "A100-80G" in run_cli("plan", "norgpt-3b", "--gpu", "Z9", expected_status=2).err
    assert "Use 4 or 8" in run_cli("plan", "norgpt-3b", "--gpus", 6, expected_status=2).err


def test_the_micro_batch_size_divides_the_local_batch_size():
    recipe = load_config(PretrainRecipe, "norgpt-369m")
    assert [recipe.get_micro_batch_size(world_size) for world_size in (1, 4, 12, 24)] == [4, 3, 2, 1]


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("norgpt-369m", (2, False)),
        ("norgpt-369m-fast", (1, False)),
        ("norgpt-3b --gpu A100-40G", (2, False)),
        ("norgpt-3b architecture.context=8192 --gpu A100-40G", (2, True)),
        ("norgpt-23b", (3, True)),
        ("norgpt-23b train.batch_size=2048 --gpus 256", (3, True)),
    ],
)
def test_the_plan_picks_the_fastest_settings_that_fit(run_plan, command_line, expected):
    best = run_plan(*command_line.split())["best"]
    assert (best["zero_stage"], best["activation_checkpointing"]) == expected
    adjusted_estimates = run_plan(*command_line.split(), *best["overrides"].split())
    assert adjusted_estimates["fits"] and adjusted_estimates["memory_gib"] == best["memory_gib"]
