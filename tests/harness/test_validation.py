"""`validation.benchmarks`: its scores are those of the exported model, and training is unchanged by it."""

import functools
import json
import math
import random
from pathlib import Path

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from norglm import api
from norglm.errors import UserError
from norglm.harness import validation
from norglm.harness.validation_config import BenchmarkValidationConfig
from norglm.harness.validation_tasks import LikelihoodExample, LikelihoodRequest, load_benchmarks
from norglm.installation.downloads import list_remote_resources
from norglm.io.files import read_json_lines
from norglm.pretrain.dataloader import ValidationSet
from norglm.pretrain.stage import run_pretraining
from norglm.run.metrics_log import read_metrics
from tests.dpo import support as dpo_support
from tests.finetune import support as finetune_support
from tests.harness.support import NOREVAL_DIRECTORY, write_noreval_datasets
from tests.pretrain.support import assert_same_run, read_metric_column, rewind_run
from tests.support import build_small_overrides, load_small_recipe, run_on_two_ranks

SCHEDULE = ["train.steps=4", "validation.every=2"]
PRETRAINING = [*SCHEDULE, "architecture.context=96"]
DRIVER_SOURCE = """
import json, pathlib, sys
from norglm import api

for stage, *arguments in json.loads(pathlib.Path(sys.argv[1]).read_text()):
    getattr(api, stage)(*arguments)
"""


@pytest.fixture
def benchmark_overrides(harness_inputs):
    """There are three batches, so one of two ranks has fewer forward passes."""
    return [
        "validation.benchmarks=[sentiment_nob_cf_p0, completion_nno_p1, pairs_sme]",
        f"validation.tasks_path={harness_inputs}/tasks",
        f"validation.data_path={harness_inputs}/data",
    ]


@pytest.fixture
def build_finetuning_arguments(get_base_model, tmp_path):
    def build_arguments(model_type, run_name, *overrides):
        data = finetune_support.write_summarization_data(tmp_path)
        settings = [*SCHEDULE, "lora.dropout=0.3", *overrides]
        model = get_base_model(model_type)
        return finetune_support.build_small_arguments("lora-summarization", model, data, tmp_path / run_name, *settings)

    return build_arguments


def check_final_scores(run_directory, harness_inputs, tolerance=1e-4):
    """Compare the last logged scores with unmodified transformers on the export, one sequence at a time."""
    model = AutoModelForCausalLM.from_pretrained(run_directory / "model", dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(run_directory / "model")

    @torch.no_grad()
    def compute_log_likelihood(context, continuation):
        token_ids = torch.tensor(tokenizer(context + continuation).input_ids)
        log_probs = model(token_ids[None, :-1]).logits[0].log_softmax(1).gather(1, token_ids[1:, None])
        return log_probs[len(tokenizer(context).input_ids) - 1 :].sum().item()

    rows = read_json_lines(harness_inputs / "data/example/news/test.jsonl")
    labels = [row["label"] for row in rows]
    choices = (" dårlig", " svært god")
    scores = torch.tensor(
        [[compute_log_likelihood(f"Tekst: {row['sentence']}\nTone:", choice) for choice in choices] for row in rows]
    )
    word_nats = -sum(compute_log_likelihood(row["sentence"], f" {row['word']}") for row in rows)
    word_bytes = sum(len(f" {row['word']}".encode()) for row in rows)
    choice_bytes = sum(len(choices[label].encode()) for label in labels)
    expected = {
        "sentiment_nob/correct_probability": 100 * scores.softmax(1)[range(10), labels].mean().item(),
        "sentiment_nob/accuracy": 100 * np.mean(scores.argmax(1).numpy() == labels),
        "sentiment_nob/bits_per_byte": -scores[range(10), labels].sum().item() / math.log(2) / choice_bytes,
        "completion_nno/bits_per_byte": word_nats / math.log(2) / word_bytes,
    }
    for key, value in expected.items():
        column = read_metric_column(run_directory, f"val_benchmark/{key}")
        assert [item is not None for item in column] == [False, True, False, True]
        assert column[-1] == pytest.approx(value, rel=tolerance), key


def read_benchmark_records(run_directory):
    return [
        {key: value for key, value in record.items() if key.startswith("val_benchmark/")}
        for record in read_metrics(Path(run_directory))
    ]


def get_random_states():
    return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()


def test_pretraining_is_unchanged_and_resumes_with_the_same_scores(
    corpus, tmp_path, benchmark_overrides, harness_inputs
):
    recipe = load_small_recipe(corpus, tmp_path / "scored", *PRETRAINING, *benchmark_overrides, "checkpoint.every=2")
    run_pretraining(load_small_recipe(corpus, tmp_path / "plain", *PRETRAINING))
    run_pretraining(recipe)
    assert_same_run(tmp_path / "scored", tmp_path / "plain")
    check_final_scores(tmp_path / "scored", harness_inputs)
    assert str(harness_inputs) not in (tmp_path / "scored/model/README.md").read_text()

    expected_records = read_benchmark_records(recipe.out)
    rewind_run(tmp_path / "scored", 2)
    run_pretraining(recipe)
    assert read_benchmark_records(recipe.out) == expected_records
    assert [resource.recipe_key for resource in list_remote_resources(recipe)] == ["validation.benchmarks"]


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("llama", ["zero.stage=3"]),
        pytest.param("gptj", ["zero.stage=2"], marks=pytest.mark.slow),
        pytest.param("gpt2", ["precision=bf16", "activation_checkpointing=true"], marks=pytest.mark.slow),
    ],
)
def test_lora_with_dropout_and_random_states_are_unchanged(
    model_type, overrides, build_finetuning_arguments, benchmark_overrides, harness_inputs, tmp_path, monkeypatch
):
    compute_metrics = validation.BenchmarkScorer.compute_metrics

    def check_random_states(scorer):
        states = get_random_states()
        metrics = compute_metrics(scorer)
        assert get_random_states() == states
        return metrics

    monkeypatch.setattr(validation.BenchmarkScorer, "compute_metrics", check_random_states)
    finetune_support.run_arguments(build_finetuning_arguments(model_type, "plain", *overrides))
    finetune_support.run_arguments(build_finetuning_arguments(model_type, "scored", *overrides, *benchmark_overrides))
    assert_same_run(tmp_path / "scored", tmp_path / "plain")
    check_final_scores(tmp_path / "scored", harness_inputs, 0.05 if "precision=bf16" in overrides else 1e-4)


@pytest.mark.slow
def test_dpo_with_a_new_chat_template_is_unchanged(get_base_model, benchmark_overrides, tmp_path):
    """LoRA then trains the template's rows of the output layer, which peft wraps."""
    data = finetune_support.write_rows(tmp_path / "pairs.jsonl", dpo_support.TEXT_ROWS)
    arguments = [*dpo_support.SMALL_OVERRIDES, *SCHEDULE, "task.format=chat", f"model={get_base_model('gpt2')}"]
    api.dpo("dpo", *arguments, data=data, out=tmp_path / "plain")
    api.dpo("dpo", *arguments, *benchmark_overrides, data=data, out=tmp_path / "scored")
    assert_same_run(tmp_path / "scored", tmp_path / "plain")
    _, first_score, _, last_score = read_metric_column(tmp_path / "scored", "val_benchmark/sentiment_nob/bits_per_byte")
    assert 0 < first_score != last_score


@pytest.mark.slow
def test_compiled_blocks_get_no_further_graphs(corpus, tmp_path, benchmark_overrides, harness_inputs, monkeypatch):
    graphs = []

    def record_graph(graph, unused_inputs):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=record_graph))
    graph_counts = []
    for run_name, overrides in (("plain", []), ("scored", benchmark_overrides)):
        torch.compiler.reset()
        graphs.clear()
        run_pretraining(load_small_recipe(corpus, tmp_path / run_name, *PRETRAINING, "compile=true", *overrides))
        graph_counts.append(len(graphs))
    torch.compiler.reset()
    assert graph_counts[0] == graph_counts[1] > 0
    assert_same_run(tmp_path / "scored", tmp_path / "plain")
    check_final_scores(tmp_path / "scored", harness_inputs)


@pytest.mark.full
def test_two_ranks_in_every_zero_stage(
    corpus, tmp_path, build_finetuning_arguments, benchmark_overrides, harness_inputs
):
    finetuning_cases = {"lora": ("llama", "zero.stage=3"), "full": ("gptj", "zero.stage=3", "method=full")}
    pretraining_cases = {f"stage-{stage}": f"zero.stage={stage}" for stage in (1, 2, 3)}
    commands = []
    for suffix, overrides in (("plain", []), ("scored", benchmark_overrides)):
        for name, setting in pretraining_cases.items():
            arguments = build_small_overrides(corpus, tmp_path / f"{name}-{suffix}", *PRETRAINING, setting, *overrides)
            commands.append(["pretrain", "norgpt-tiny", *arguments])
        for name, (model_type, *settings) in finetuning_cases.items():
            arguments = build_finetuning_arguments(model_type, f"{name}-{suffix}", *settings, *overrides)
            commands.append(["finetune", *arguments])
    (tmp_path / "driver.py").write_text(DRIVER_SOURCE)
    (tmp_path / "commands.json").write_text(json.dumps(commands))
    run_on_two_ranks(tmp_path / "driver.py", [tmp_path / "commands.json"])

    for name in pretraining_cases | finetuning_cases:
        assert json.loads((tmp_path / f"{name}-scored/run.json").read_text())["hardware"]["world_size"] == 2
        assert_same_run(tmp_path / f"{name}-scored", tmp_path / f"{name}-plain")
        check_final_scores(tmp_path / f"{name}-scored", harness_inputs)


def test_invalid_benchmarks_are_reported_before_the_run_starts(
    corpus, tmp_path, benchmark_overrides, get_base_model, monkeypatch
):
    from norglm.harness.catalog import TaskCatalog

    monkeypatch.setattr(TaskCatalog, "_combined_index", {})  # The harness's own tasks take seconds to index.
    for override, message in (
        ("validation.benchmarks=sentiment_no", "validation.benchmarks: sentiment_no is not a task. Try sentiment_nob"),
        (f"validation.data_path={tmp_path}", "cannot load the dataset example/news.*validation.data_path="),
    ):
        with pytest.raises(UserError, match=message):
            run_pretraining(load_small_recipe(corpus, tmp_path / "run", *benchmark_overrides, override))
    data = finetune_support.write_entailment_data(tmp_path)
    arguments = finetune_support.build_small_arguments("entailment", get_base_model("gpt2"), data, tmp_path / "run")
    with pytest.raises(UserError, match="trains a classifier"):
        finetune_support.run_arguments([*arguments, *benchmark_overrides])
    assert not (tmp_path / "run").exists()


def test_the_probabilities_of_several_correct_choices_are_summed():
    requests = [LikelihoodRequest("loglikelihood", ("Svar:", choice)) for choice in (" å", " b", " c")]
    metrics = validation.compute_task_metrics([LikelihoodExample(requests, [0, 2])], [np.log([0.125, 0.15, 0.225])])
    assert metrics == pytest.approx({"bits_per_byte": 1, "correct_probability": 70, "accuracy": 100})


@pytest.mark.slow
def test_norevals_definitions_give_choices_and_references(harness_inputs, tmp_path):
    if not NOREVAL_DIRECTORY.is_dir():
        pytest.skip("needs NorEval's definitions and the test data")
    config = BenchmarkValidationConfig(
        benchmarks=["norec_sentence", "norquad"],
        benchmark_examples=2,
        num_fewshot=1,
        tasks_path=str(NOREVAL_DIRECTORY),
        data_path=str(write_noreval_datasets(tmp_path, 3, 3, 3)),
    )
    sentiment_examples, question_examples = load_benchmarks(config).values()
    sentences = read_json_lines(tmp_path / "ltg/norec_sentence/test.jsonl")
    assert [example.correct_indices for example in sentiment_examples[:2]] == [
        [row["sentiment"]] for row in sentences[:2]
    ]
    assert {len(example.requests) for example in sentiment_examples} == {2}
    answer = read_json_lines(tmp_path / "ltg/norquad/test.jsonl")[0]["answers"]["text"][0]
    assert {example.requests[0].args[1] for example in question_examples[::2]} == {f" {answer}"}


def test_validation_sequences_do_not_depend_on_the_batch_size(corpus, tmp_path):
    from norglm.distributed.context import DistributedContext
    from norglm.hardware import get_local_cpu
    from norglm.pretrain.preflight import build_job

    def read_sequences(*overrides):
        recipe = load_small_recipe(corpus, tmp_path, "train.micro_batch=1", *overrides)
        (group,) = ValidationSet(build_job(recipe, get_local_cpu(), DistributedContext(0, 1, 0, 1)))._sources.values()
        return group.sequences.tolist()

    expected = read_sequences("train.batch_size=3", "validation.batches=2")
    assert len(expected) == 6
    assert read_sequences("train.batch_size=4", "validation.sequences=6") == expected
    assert read_sequences("train.batch_size=3", "validation.sequences=9", "validation.batches=2") == expected
