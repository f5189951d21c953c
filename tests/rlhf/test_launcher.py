"""RLHF in new processes: under `accelerate launch`, on two ranks and as a Slurm job."""

import json
import sys

import pytest

from tests.finetune.support import write_rows
from tests.rlhf.reference import check_policy, check_reward_model
from tests.rlhf.support import ROWS, load_rlhf_recipe, run_default_chain
from tests.support import ROOT, build_command, record_hub_requests, run_command, run_on_two_ranks, wait_until

pytestmark = pytest.mark.slow


def test_a_user_error_prints_no_traceback(build_overrides, tmp_path):
    data = write_rows(tmp_path / "rows.jsonl", [*ROWS[:12], *(row | {"summary": ""} for row in ROWS[12:])])
    command = [sys.executable, "-m", "accelerate.commands.launch", "--quiet", "--cpu", ROOT / "recipes/rlhf_summ.py"]
    stderr = run_command([*command, *build_overrides(f"data={data}")], expected_status=1).stderr
    assert "norglm: data: 28 of 40 rows would be skipped" in stderr
    assert "Traceback" not in stderr


def test_a_run_sends_no_request_to_the_hub(build_overrides):
    assert record_hub_requests("rlhf", *build_overrides("reward.steps=1", "rl.steps=1")) == []


def test_two_ranks_with_unequal_shards_match_one_rank(build_overrides, tmp_path):
    overrides = build_overrides("sft.skip=false")
    two_rank_result = json.loads(run_on_two_ranks("recipes/rlhf_summ.py", [*overrides, "--json"]).stdout)
    assert json.loads((tmp_path / "run/rl/run.json").read_text())["hardware"]["world_size"] == 2
    recipe = load_rlhf_recipe(overrides)
    check_reward_model(recipe, tmp_path / "run/sft/model")
    check_policy(recipe, tmp_path / "run/sft/model")

    single_rank_result = run_default_chain(build_overrides("sft.skip=false", run_name="one-rank"))
    for key in ("reward_accuracy", "similarity_before", "similarity_after", "best_step"):
        assert two_rank_result[key] == pytest.approx(getattr(single_rank_result, key), rel=1e-4)
    expected_candidates = (tmp_path / "one-rank/candidates/candidates.jsonl").read_text()
    assert (tmp_path / "run/candidates/candidates.jsonl").read_text() == expected_candidates


def test_a_slurm_job_matches_the_reference(slurm_environment, build_overrides, get_finetuned_model, tmp_path):
    site_path = tmp_path / "site.yaml"
    site_path.write_text("time: '10:00'\ngpus_per_node: 0\ncores_per_process: 1\n")
    overrides = build_overrides("reward.steps=1", "rl.steps=2")
    run_command(build_command("submit", "rlhf_summ", *overrides, "--site", site_path), env=slurm_environment)
    wait_until(
        (tmp_path / "run/result.json").exists,
        timeout=300,
        describe_failure=lambda: [path.read_text() for path in tmp_path.glob("run/slurm/*.log")],
    )
    check_policy(load_rlhf_recipe(overrides), get_finetuned_model("gpt2"))
