"""What release 0.1.0 stored must open, and its interrupted runs must resume with the same samples and losses."""

import json
import shutil
from pathlib import Path

import pytest

from norglm import api
from norglm.errors import UserError
from norglm.io.schemas import Manifest
from norglm.training.checkpoint.paths import list_checkpoint_steps
from tests.fixtures import released
from tests.support import read_directory_files

# fp32 rounds differently on another CPU.
TOLERANCE = {"rel": 1e-4, "abs": 1e-5}
TRAINING_KEYS = ("step", "tokens", "lr", "loss", "grad_norm")


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """The outputs of the uninterrupted runs. The working directory is a copy of the stored ones."""
    released.extract_archive(tmp_path)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_bytes())


@pytest.fixture
def expected_for_changed_inputs(tmp_path, monkeypatch):
    released.extract_archive(tmp_path, released.CHANGED_INPUTS_ARCHIVE)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("expected.json").read_bytes())


def resume_run(name):
    assert not Path(name, "result.json").exists()
    released.run_stage(name, name)
    return released.read_outputs(Path(name))


def assert_same_columns(actual_rows, expected_rows, keys):
    for key in keys:
        expected_column = [row.get(key) for row in expected_rows]
        assert any(value is not None for value in expected_column), key
        assert [row.get(key) for row in actual_rows] == [
            pytest.approx(value, **TOLERANCE) if isinstance(value, float) else value for value in expected_column
        ], key


def test_preparing_a_released_corpus_again_keeps_its_tokens(expected):
    fingerprint = Manifest.read(Path("corpus/manifest.json")).fingerprint
    paths = [path for name in ("documents", "shards", "tokenizer") for path in Path("corpus", name).rglob("*.*")]
    paths += Path("corpus/steps").rglob("*.parquet")
    modification_times = {path: path.stat().st_mtime_ns for path in paths}
    assert released.run_stage("corpus", "corpus").fingerprint == fingerprint
    assert {path: path.stat().st_mtime_ns for path in paths} == modification_times


@pytest.mark.parametrize(
    ("name", "keys"),
    [("pretrain", TRAINING_KEYS), ("continued", TRAINING_KEYS), ("finetune", (*TRAINING_KEYS, "val_loss"))],
)
def test_released_training_run_resumes(expected, name, keys):
    stored_metrics = Path(name, "metrics.jsonl").read_bytes()
    assert len(stored_metrics.splitlines()) == 3
    actual = resume_run(name)
    assert Path(name, "metrics.jsonl").read_bytes().startswith(stored_metrics)  # A restart would time them again.
    assert_same_columns(actual["metrics.jsonl"], expected[name]["metrics.jsonl"], keys)


def test_released_rlhf_run_resumes_within_rl(expected):
    stored_metrics = Path("rlhf/rl/metrics.jsonl").read_bytes()
    assert len(stored_metrics.splitlines()) == 2
    actual = resume_run("rlhf")
    expected = expected["rlhf"]
    assert Path("rlhf/rl/metrics.jsonl").read_bytes().startswith(stored_metrics)
    keys = ("step", "lr", "loss", "grad_norm", "reward", "kl", "length", "diversity", "val_similarity")
    assert_same_columns(actual["metrics.jsonl"], expected["metrics.jsonl"], keys)
    assert actual["result.json"]["best_step"] == expected["result.json"]["best_step"]
    card_text = Path("rlhf/model/README.md").read_text(encoding="utf-8")
    assert "weights of RL step 2" in card_text
    article_count = sum(actual["result.json"]["articles"][name] for name in ("sft", "reward", "rl"))
    assert f"| not stated | {article_count} " in card_text
    for path in (path for path in expected if path.startswith("comparison/")):
        assert_same_columns(actual[path], expected[path], ("prediction", "reference", "similarity"))


def test_released_evaluation_resumes(expected):
    assert Path("evaluate/predictions/summarization.jsonl.partial").exists()
    actual = resume_run("evaluate")
    expected = expected["evaluate"]
    for task, keys in {"summarization": ("prediction", "log_likelihood"), "boolq": ("prediction",)}.items():
        path = f"predictions/{task}.jsonl"
        assert_same_columns(actual[path], expected[path], ("reference", *keys))
        actual_scores = actual["result.json"]["tasks"][task]["scores"]
        expected_scores = expected["result.json"]["tasks"][task]["scores"]
        assert {name: actual_scores[name] for name in expected_scores} == pytest.approx(expected_scores, **TOLERANCE)


def test_released_finished_runs_are_reported_and_left_finished(expected):
    weights = Path("complete/finetune/model/model.safetensors").read_bytes()
    result = released.run_stage("finetune", "complete/finetune")
    assert result.val_loss == expected["finetune"]["result.json"]["val_loss"]
    assert Path("complete/finetune/model/model.safetensors").read_bytes() == weights
    assert [item.run for item in api.energy("complete/finetune", lineage=True).runs] == ["corpus", "base", "finetune"]
    last_step = list_checkpoint_steps(Path("complete/finetune"))[-1]
    assert (api.export("complete/finetune", steps=[last_step]) / "model.safetensors").read_bytes() == weights
    assert "finetune" in api.report("complete/finetune").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["special-tokens", "split-names", "alpaca", "workbook", "class-label"])
def test_released_finetuning_keeps_its_input_version(expected_for_changed_inputs, name):
    expected = expected_for_changed_inputs[name]
    actual = resume_run(name)
    assert_same_columns(actual["metrics.jsonl"], expected["metrics.jsonl"], (*TRAINING_KEYS, "val_loss"))
    assert actual["result.json"]["examples"] == expected["result.json"]["examples"]


def test_released_rlhf_keeps_its_input_version_in_every_step(expected_for_changed_inputs):
    expected = expected_for_changed_inputs["rlhf-lists"]
    actual = resume_run("rlhf-lists")
    assert_same_columns(actual["metrics.jsonl"], expected["metrics.jsonl"], ("loss", "reward", "length", "diversity"))
    path = "comparison/before.jsonl"
    assert_same_columns(actual[path], expected[path], ("prediction", "reference"))


@pytest.mark.parametrize("name", ["evaluate-lists", "evaluate-adapter"])
def test_released_evaluation_keeps_its_input_version(expected_for_changed_inputs, name):
    path = "predictions/summarization.jsonl"
    assert Path(name, f"{path}.partial").stat().st_size
    actual = resume_run(name)
    keys = ("prediction", "reference", "tokens", "log_likelihood")
    assert_same_columns(actual[path], expected_for_changed_inputs[name][path], keys)
    assert "Started by norglm 0.1.0" in actual["result.json"]["tasks"]["summarization"]["notes"][-1]
    Path(name, path).unlink()  # A task without predictions gets the latest version, which rejects this data.
    with pytest.raises(UserError, match="80 of 150 rows would be skipped"):
        released.run_stage(name, name)


def test_released_run_without_output_gets_the_latest_input_version(expected_for_changed_inputs):
    shutil.rmtree("special-tokens/checkpoints")
    Path("special-tokens/metrics.jsonl").write_text("")
    with pytest.raises(UserError, match="80 of 150 rows would be skipped"):
        released.run_stage("special-tokens", "special-tokens")


@pytest.mark.parametrize("name", ["special-tokens", "evaluate-lists"])
def test_released_run_with_other_samples_is_rejected_and_intact(expected_for_changed_inputs, name):
    data = Path("lists.jsonl")
    data.write_bytes(data.read_bytes().replace(b"Ja", b"Nei"))
    stored_files = read_directory_files(name)
    with pytest.raises(UserError, match=r"finish the run with 0\.1\.0"):
        released.run_stage(name, name)
    assert read_directory_files(name).items() >= stored_files.items()
