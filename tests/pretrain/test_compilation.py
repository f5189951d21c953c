"""Blocks compile to one graph inside the real engine."""

import pytest

from norglm.pretrain import preflight
from norglm.pretrain.dataloader import TrainingBatchLoader
from tests.operator_counts import record_compilations
from tests.pretrain import reference
from tests.pretrain.support import inspect_after_step, read_metric_column, select_multi_rank_engine
from tests.support import load_small_recipe

# A head size of 12 is padded, and the other sizes suit FP8.
OVERRIDES = [
    *("architecture.width=48", "architecture.heads=4", "architecture.feed_forward=64", "precision=bf16"),
    *("compile=true", "train.micro_batch=2", "optimizer.lr=1e-3", "validation.every=6"),
]


@pytest.mark.parametrize(
    "case",
    [
        "architecture.family=gpt2 zero.stage=1",
        "architecture.family=llama zero.stage=1 fp8=true",
        "architecture.family=qwen3 architecture.kv_heads=1 architecture.head_size=16 zero.stage=2",
        "architecture.family=gpt2 zero.stage=2 fp8=true activation_checkpointing=true",
        "architecture.family=gpt2 zero.stage=3 activation_checkpointing=true",
        "architecture.family=llama zero.stage=3 fp8=true activation_checkpointing=true",
    ],
)
def test_all_blocks_and_steps_share_one_graph(corpus, tmp_path, monkeypatch, case):
    compile_options, counters = record_compilations(monkeypatch)
    monkeypatch.setattr(preflight, "_check_fp8", lambda *arguments: None)  # It requires a GPU.
    select_multi_rank_engine(monkeypatch)
    recipe = load_small_recipe(corpus, tmp_path, *OVERRIDES, *case.split())
    batch = reference.read_batch(recipe, 1)
    monkeypatch.setattr(TrainingBatchLoader, "load_batch", lambda loader, step: batch)

    inspect_after_step(recipe, 3, lambda trainer: None)  # This ends before validation, which has graphs of its own.

    assert sum(options.get("fullgraph", False) for options in compile_options) == recipe.architecture.layers
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 1  # A CPU does not compile the loss.
    first_loss, second_loss = read_metric_column(tmp_path, "loss")
    assert second_loss < first_loss
