"""A step's operator calls, host reads and compilations do not grow with the examples in a micro-batch."""

import pytest

from tests.finetune.support import MODEL_SIZES, check_against_reference_loop, run_arguments
from tests.memory_limit import guard_collectives
from tests.operator_counts import StepCounter, record_compilations


@pytest.mark.parametrize(
    ("task", "model_type"), [("summarization", "gpt2"), ("classification", "llama"), ("classification", "bert")]
)
def test_operator_calls_and_host_reads_are_constant(request, monkeypatch, task, model_type):
    build_arguments = request.getfixturevalue(f"build_{task}_arguments")
    counter = StepCounter(monkeypatch)
    counts = []
    for batch_size in (3, 12):
        overrides = ["train.steps=2", f"train.batch_size={batch_size}", "method=lora"]
        run_arguments(build_arguments(*overrides, model_type=model_type, run_name=f"run-{batch_size}"))
        counts.append((counter.operators, counter.host_reads))
    assert counts[0] == counts[1]
    assert counter.operators["mm"] > 0
    if model_type != "bert":
        assert counter.operators["varlen_attention"] == MODEL_SIZES["num_hidden_layers"]
        assert counter.operators["varlen_attention_backward"] == MODEL_SIZES["num_hidden_layers"]
        assert not counter.host_reads


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gpt2", "zero.stage=1 precision=bf16"),
        ("llama", "zero.stage=2"),
        ("gpt2", "zero.stage=3 activation_checkpointing=true"),
        ("llama", "zero.stage=3 activation_checkpointing=true"),
    ],
)
def test_all_blocks_and_micro_batches_share_one_graph(
    build_summarization_arguments, monkeypatch, model_type, overrides
):
    """The micro-batches have 3, 3 and 1 examples, of different lengths in each step."""
    compile_options, counters = record_compilations(monkeypatch)
    guard_collectives(monkeypatch)
    arguments = build_summarization_arguments(
        "compile=true", "train.batch_size=7", "train.micro_batch=3", *overrides.split(), model_type=model_type
    )
    recipe = run_arguments(arguments)
    assert sum(options.get("fullgraph", False) for options in compile_options) == MODEL_SIZES["num_hidden_layers"]
    assert counters["stats"]["unique_graphs"] == 1
    check_against_reference_loop(recipe)
