"""Each benchmark at a tiny size: norglm and its baselines must do the same work. No test asserts a speed."""

import json
import sys

import pytest

from benchmarks import time_to_loss
from benchmarks.time_to_loss_cases import CASES
from norglm.config.loader import load_config
from norglm.io.files import read_json_lines
from norglm.pretrain.config import PretrainRecipe
from norglm.tasks.chat_template import install_chat_template
from tests import support
from tests.corpus.support import read_test_data, write_jsonl
from tests.dpo.support import TEXT_ROWS
from tests.finetune.support import build_tokenizer, save_model, write_rows, write_summarization_data
from tests.finetune.test_chat import write_conversations

TINY_MODEL = [f"--set=architecture.{size}" for size in ("layers=1", "width=32", "heads=2", "context=32")]


def run_benchmark(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments, "--json"]
    return json.loads(support.run_command(command, cwd=support.ROOT).stdout)


def train_power_law_model(tokens):
    return {"tokens": tokens, "val_bpb": 2 * (tokens / 1e6) ** -0.07}


def test_norglm_is_charged_for_a_run_that_reached_the_target():
    runs = time_to_loss.search_token_budget(train_power_law_model, 400_000, 2, must_reach=True)
    assert 1e6 <= time_to_loss.find_shortest_run(runs, 2) < 1.1e6
    assert time_to_loss.find_shortest_run(runs, 1) is None


@pytest.mark.parametrize("initial_tokens", [400_000, 1_050_000, 3_000_000])
def test_a_baseline_is_not_charged_for_overshooting(initial_tokens):
    runs = time_to_loss.search_token_budget(train_power_law_model, initial_tokens, 2, must_reach=False)
    assert time_to_loss.interpolate_tokens(runs, 2) == pytest.approx(1e6, rel=0.02)
    assert time_to_loss.interpolate_tokens(runs, 1) is None


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_time_to_loss_compares_equal_sizes_at_ten_tokens_per_parameter(case):
    dimensions = {
        name: load_config(PretrainRecipe, recipe, overrides).architecture.compute_dimensions(2048)
        for name, (recipe, overrides, _) in case.implementations.items()
    }
    assert case.implementations["gpt2"].tokens >= 10 * dimensions["gpt2"].parameter_count
    assert dimensions["norglm"] == dimensions["same_architecture"] == dimensions["same_optimizer"]
    assert 0.97 < dimensions["norglm"].block_parameter_count / dimensions["gpt2"].block_parameter_count <= 1


@pytest.mark.full
def test_pretraining_baselines_reach_the_same_loss():
    results = run_benchmark("pretrain", "--case", "width-256", *TINY_MODEL)
    comparisons = results["cases"]["width-256"]
    assert results["ratio"] == min(comparisons["tuned"]["ratio"], comparisons["deepspeed"]["ratio"])
    assert results["ratio_as_shipped"] == comparisons["shipped"]["ratio"]
    for comparison in comparisons.values():
        assert len(comparison["norglm"]["step_seconds"]) == len(comparison["peer"]["step_seconds"]) == 6
        # The Trainer predicts 31 tokens of a sequence, and divides GPT-2's loss by all 32.
        assert comparison["norglm"]["last_loss"] == pytest.approx(comparison["peer"]["last_loss"] * 32 / 31, abs=0.1)


@pytest.mark.full
def test_time_to_loss_reaches_the_target_and_caches_only_the_baselines(corpus, tmp_path):
    options = ["--case", "width-64", "--input", corpus, "--tokens", 300_000, "--seeds", 1, *TINY_MODEL]
    results = run_benchmark("time-to-loss", *options, "--cache", tmp_path / "cache.jsonl")
    case = results["cases"]["width-64"]
    (seed,) = case["seeds"]
    assert min(run["val_bpb"] for run in seed["runs"]["norglm"]) <= seed["target_bpb"]
    token_ratio = seed["tokens"]["gpt2"] / seed["tokens"]["norglm"]
    assert results["ratio"] == pytest.approx(token_ratio * case["factors"]["gpt2"]["throughput"])
    baseline_runs = [run for name, runs in seed["runs"].items() if name != "norglm" for run in runs]
    assert [entry["run"] for entry in read_json_lines(tmp_path / "cache.jsonl")] == baseline_runs


@pytest.mark.slow
def test_datatrove_keeps_the_same_documents(tmp_path, reviews):
    write_jsonl(tmp_path / "reviews.jsonl", read_test_data("corpus/norec-train-00.jsonl.gz")[:600])
    results = run_benchmark("corpus", "--case", "reviews", "--input", tmp_path / "reviews.jsonl")
    case = results["cases"]["reviews"]
    assert case["same_decision"] >= 0.97
    assert 500 < case["norglm"]["kept"] < 600
    assert results["ratio"] == case["datatrove"]["seconds"] / case["norglm"]["seconds"]


@pytest.mark.slow
def test_trl_has_the_same_finetuning_loss(get_base_model, tmp_path):
    options = [f"--model={get_base_model('llama')}", f"--input={write_summarization_data(tmp_path)}"]
    options += ["--case=short", "--steps=1", "--peer=defaults", "--peer=packed-2"]
    results = run_benchmark("finetune", *options, "--set=task.max_tokens=160", "--set=lora.dropout=0")
    (case,) = results["cases"].values()
    assert results["ratio"] == case["packed-2"]["ratio"]
    assert results["ratio_with_defaults"] == case["defaults"]["ratio"]
    assert case["packed-2"]["loss_gap"] < 1e-3
    assert case["defaults"]["loss_gap"] < 1e-2


@pytest.mark.full
def test_trl_has_the_same_chat_loss(tmp_path):
    model = save_model(tmp_path / "model", "llama", max_position_embeddings=1024, vocab_size=512)
    tokenizer = build_tokenizer("llama")
    install_chat_template(tokenizer)
    tokenizer.eos_token = "<|im_end|>"
    tokenizer.save_pretrained(model)
    options = [f"--model={model}", f"--input={write_conversations(tmp_path / 'chats.jsonl')}"]
    results = run_benchmark("chat", *options, "--case=shared-system-turn", "--peer=packed-1")
    baseline = results["cases"]["shared-system-turn"]["packed-1"]
    assert results["ratio"] == baseline["ratio"]
    assert baseline["loss_gap"] < 1e-3


@pytest.mark.full
def test_trl_has_the_same_dpo_loss(get_base_model, tmp_path):
    options = [f"--model={get_base_model('llama')}", f"--input={write_rows(tmp_path / 'pairs.jsonl', TEXT_ROWS)}"]
    results = run_benchmark(
        "dpo", *options, "--set=precision=fp32", "--set=optimizer.lr=3e-3", "--set=schedule.final_lr=3e-3"
    )
    (case,) = results["cases"].values()
    assert results["ratio_unmodified"] == case["tuned-2"]["ratio"]
    assert max(case[name]["loss_gap"] for name in ("tuned-2", "compact-2")) < 1e-3


@pytest.mark.slow
def test_the_harness_has_the_same_outputs(tmp_path, reviews):
    model = save_model(tmp_path, "gpt2", max_position_embeddings=1024)
    results = run_benchmark("evaluate", f"--model={model}", "--articles=2", "--batch=4", "--set=precision=fp32")
    (cases,) = results["models"].values()
    assert [cases[name]["same_outputs"] for name in ("summaries", "questions", "pairs")] == [1, 1, 1]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param("norgpt-tiny", marks=pytest.mark.slow),
        pytest.param("gpt2-768-checkpointing", marks=pytest.mark.full),
    ],
)
def test_planned_memory_is_within_15_percent_of_the_peak(case):
    assert run_benchmark("memory", "--case", case)["worst_error"] < 0.15


@pytest.mark.full
def test_the_annotation_benchmark_times_every_kind_of_request():
    results = run_benchmark("annotate", "--items", 100, "--logins", 3, "--rounds", 2)
    assert list(results["cases"]) == ["qa_summary", "rating", "preference"]
    for case in results["cases"].values():
        counts = {name: times["count"] for name, times in case["requests"].items()}
        assert counts == {"draft": 18, "item page": 6, "list page": 5, "overview page": 5, "submission": 6}
