"""An RLHF run's outputs, resuming, and the rejection of invalid or changed settings."""

import json
import shutil
import weakref

import pytest

from norglm.config.loader import load_config
from norglm.config.serialization import dump_recipe
from norglm.distributed import resumable_map
from norglm.errors import UserError
from norglm.io.files import read_json_lines
from norglm.io.schemas import RunResult
from norglm.metrics.intervals import MetricChange
from norglm.models.base_model import BaseModelInfo
from norglm.rlhf import steps
from norglm.rlhf.comparison import format_verdict
from norglm.rlhf.config import RlhfRecipe
from norglm.rlhf.stage import run_rlhf
from tests.finetune.support import write_rows
from tests.pretrain.support import read_metric_column
from tests.rlhf.reference import build_cpu_context
from tests.rlhf.support import ROWS, load_rlhf_recipe, run_default_chain
from tests.support import read_directory_files

STEP_NAMES = {"sft", "candidates", "preferences", "reward", "rl", "comparison"}


@pytest.mark.slow
def test_stopping_at_every_opportunity_matches_an_uninterrupted_run(build_overrides, tmp_path, run_cli, monkeypatch):
    monkeypatch.setattr(resumable_map, "DEFAULT_BATCH_SIZE", 5)
    expected_result = run_default_chain(build_overrides("sft.skip=false", run_name="uninterrupted"))
    overrides = build_overrides("sft.skip=false")
    run_directory = tmp_path / "run"
    stopped_directories = set()
    for _ in range(14):
        stderr = run_cli("rlhf", *overrides, "stop.after_hours=1e-9", expected_status=75).err
        stopped_directories.add(stderr.rpartition("== ")[2].split()[0])
        for partial_path in run_directory.glob("*/*.partial"):
            partial_path.write_bytes(partial_path.read_bytes() + b'{"half a li')
    assert stopped_directories == {str(run_directory / step_name) for step_name in STEP_NAMES}

    result = json.loads(run_cli("rlhf", *overrides, "--json").out)
    assert result["changes"] == json.loads(expected_result.model_dump_json())["changes"]
    for name in ("preferences/preferences.jsonl", "reward/model/model.safetensors", "model/model.safetensors"):
        assert (run_directory / name).read_bytes() == (tmp_path / "uninterrupted" / name).read_bytes()
    for key in ("reward", "kl", "length", "eos_rate", "diversity", "val_similarity"):
        assert read_metric_column(run_directory, key) == read_metric_column(tmp_path / "uninterrupted", key)

    energy_report = json.loads(run_cli("energy", run_directory, run_directory / "rl", "--json").out)
    assert result["kwh_by_step"].keys() == STEP_NAMES
    assert min(result["kwh_by_step"].values()) > 0
    assert energy_report["kwh"] == pytest.approx(result["kwh"])
    assert result["kwh"] == pytest.approx(sum(result["kwh_by_step"].values()))

    prompt_arguments = ["--prompt", ROWS[0]["article"]]
    expected_output = run_cli("generate", run_directory / "rl", *prompt_arguments)
    assert run_cli("generate", run_directory, *prompt_arguments) == expected_output


def test_a_run_writes_its_summary_and_scored_pairs(finished_overrides, tmp_path, run_cli):
    run_directory = tmp_path / "run"
    output = run_cli("rlhf", *finished_overrides)
    assert "is treated as fine-tuned" in output.err
    assert not (run_directory / "sft").exists()
    assert "Preferring the longer summary scores" in output.out
    assert "Reference summary" in (run_directory / "comparison.txt").read_text()

    pairs = read_json_lines(run_directory / "preferences/preferences.jsonl")
    ranking_result = json.loads((run_directory / "preferences/result.json").read_text())
    assert ranking_result["pairs"] == len(pairs)
    assert ranking_result["near_ties"] > 0
    recipe = load_rlhf_recipe(finished_overrides)
    encoder = build_cpu_context(recipe).encoder
    for pair in pairs:
        (scores,) = encoder.similarities([pair["summary"]], [[pair["chosen"], pair["rejected"]]])
        assert scores[0] - scores[1] > recipe.reward.min_gap
        assert scores == pytest.approx([pair["chosen_score"], pair["rejected_score"]], abs=1e-4)


def test_a_changed_setting_is_rejected_if_a_saved_step_depends_on_it(finished_overrides, tmp_path, run_cli):
    run_directory = tmp_path / "run"
    original_files = read_directory_files(run_directory)
    expected_messages = {
        "rl.kl=0.2": (
            f"rl.kl was 0.05 and is now 0.2. Restore those values, choose another out=, or delete {run_directory}/rl to"
        ),
        "reward.min_gap=0.1": f"delete {run_directory}/preferences, {run_directory}/reward, {run_directory}/rl to",
        "task.answer_tokens=30": "task.answer_tokens was None and is now 30",  # It changes no prompt here.
        "split.held_out=0.3": "another split",
    }
    for setting, expected_message in expected_messages.items():
        assert expected_message in run_cli("rlhf", *finished_overrides, setting, expected_status=2).err
    assert read_directory_files(run_directory) == original_files
    assert "past rl.steps=2" in run_cli("rlhf", *finished_overrides, "rl.steps=2", expected_status=2).err

    preferences_path = run_directory / "preferences/preferences.jsonl"
    write_rows(preferences_path, read_json_lines(preferences_path)[1:])
    stderr = run_cli("rlhf", *finished_overrides, expected_status=2).err
    assert "reward: it was computed from other preferences" in stderr


def test_rl_can_be_extended_or_rerun_with_the_same_reward_model(finished_overrides, tmp_path):
    run_directory = tmp_path / "run"
    reward_files = read_directory_files(run_directory / "reward")
    run_default_chain([*finished_overrides, "rl.steps=5"])
    assert read_metric_column(run_directory, "step") == [1, 2, 3, 4, 5]

    shutil.rmtree(run_directory / "rl")
    run_default_chain([*finished_overrides, "rl.algorithm=dpo", "rl.steps=1", "wandb.mode=offline"])
    assert list(run_directory.glob("rl/wandb/offline-run-*/*.wandb"))
    assert all(path.read_bytes() == content for path, content in reward_files.items())


def test_a_model_is_freed_before_the_next_step_loads_its_own(build_overrides, monkeypatch):
    load_model = BaseModelInfo.load_optimized_model
    weight_references = []
    live_model_counts = []

    def load_and_track_model(*arguments, **options):
        live_model_counts.append(sum(reference() is not None for reference in weight_references))
        model, new_parameter_names = load_model(*arguments, **options)
        weight_references.append(weakref.ref(model.get_input_embeddings().weight))
        return model, new_parameter_names

    # Before the patch, since the fixture may fine-tune a model.
    overrides = build_overrides("sft.skip=false", "sft.steps=1", "reward.steps=1", "rl.steps=1")
    monkeypatch.setattr(BaseModelInfo, "load_optimized_model", load_and_track_model)
    run_default_chain(overrides)
    assert live_model_counts[:6] == [0, 0, 0, 0, 1, 0]  # The fifth is the policy, which needs the reward model.


def test_an_edited_scorer_is_rejected(build_overrides):
    def rank_with_scorer(scorer):
        def rank_candidates(context):
            steps.rank(context, steps.sample(context, steps.finetune(context)), score=scorer)
            return RunResult()

        return run_rlhf(load_rlhf_recipe(build_overrides()), rank_candidates)

    rank_with_scorer(lambda references, candidates: [[len(text) for text in texts] for texts in candidates])
    with pytest.raises(UserError, match="preferences: it was computed from other settings"):
        rank_with_scorer(lambda references, candidates: [[-len(text) for text in texts] for texts in candidates])


@pytest.mark.parametrize(
    ("interval", "overlap_count", "expected"),
    [
        ((0.01, 0.2), 0, "RL helped"),
        ((-0.01, 0.2), 0, "may be chance"),
        ((-0.2, -0.01), 0, "fell"),
        ((0.1, 0.3), 8, "RL's effect is unknown"),
    ],
)
def test_the_verdict_follows_the_interval_unless_the_articles_were_trained_on(interval, overlap_count, expected):
    change = MetricChange(before=0.5, after=0.5 + sum(interval) / 2, interval=interval, p_value=0.5)
    assert expected in format_verdict(change, best_step=5, held_out_count=8, overlap_count=overlap_count)


@pytest.mark.parametrize(
    ("setting", "expected_message"),
    [
        ("model=NorGLM/NorGPT-3B", "Set model= to"),
        ("data=NorGLM/NO-CNN-DailyMail", "Set data= to"),
        ("reward.encoder=ltg/norbert", "Set reward.encoder= to"),
        ("reward.encoder=/nowhere", "Set reward.encoder= to"),
        ("reward.preferences={path}/articles.jsonl", "reward.preferences: {path}/articles.jsonl has no column rej"),
        ("candidates.data=missing.csv", "candidates.data: missing.csv matches no file"),
        ("task.prompt={{article}}:", "was fine-tuned with another task.prompt"),
        ("task.max_tokens=12", "RLHF needs 10. 40 were skipped as too_long"),
        ("rl.algorithm=ppo", "should be 'rloo', 'grpo' or 'dpo'"),
        ("steps=5", "Did you mean rl.steps or sft.steps or reward.steps?"),
    ],
)
def test_an_invalid_setting_is_rejected_before_the_run_directory_is_created(
    build_overrides, tmp_path, run_cli, setting, expected_message
):
    stderr = run_cli("rlhf", *build_overrides(setting.format(path=tmp_path)), expected_status=2).err
    assert expected_message.format(path=tmp_path) in stderr
    assert not (tmp_path / "run").exists()


def test_errors_in_the_sft_step_name_the_keys_of_its_section(build_overrides):
    def run_sft(context):
        steps.finetune(context)
        return RunResult()

    run_rlhf(load_rlhf_recipe(build_overrides("sft.skip=false")), run_sft)
    with pytest.raises(UserError, match=r"past sft\.steps=1"):
        run_rlhf(load_rlhf_recipe(build_overrides("sft.skip=false", "sft.steps=1")), run_sft)


def test_the_default_recipe_is_the_papers_run(tmp_path):
    recipe = load_rlhf_recipe([])
    assert recipe.model == "NorGLM/NorGPT-3B"
    assert recipe.data == "NorGLM/NO-CNN-DailyMail"
    assert recipe.reward.encoder == "ltg/norbert"
    (tmp_path / "dumped.yaml").write_text(dump_recipe(recipe))
    assert load_config(RlhfRecipe, tmp_path / "dumped.yaml") == recipe
