"""The ZeRO stage, offloading, gradient accumulation, precision and world size do not change the trained model."""

import json

import pytest
import torch
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

from norglm.models import attention, factory
from norglm.models.optimizations import NextTokenLoss
from norglm.pretrain.stage import run_pretraining
from norglm.training.checkpoint.format import CheckpointReader
from norglm.training.checkpoint.paths import get_checkpoint_directory
from norglm.training.deepspeed_config import get_reduce_bucket_size
from tests.models.checks import compute_relative_error
from tests.pretrain import reference
from tests.pretrain.support import (
    get_model_with_loss,
    inspect_after_step,
    launch_recipes,
    load_exported_weights,
    read_metric_column,
    rewind_run,
)
from tests.support import build_small_overrides, load_small_recipe

LLAMA = "architecture.family=llama architecture.tie_embeddings=false"
QWEN3 = "architecture.family=qwen3 architecture.kv_heads=1 architecture.head_size=8 optimizer.name=muon"
ACCUMULATION = "train.micro_batch=1"
OFFLOAD = f"{ACCUMULATION} zero.offload=true"
# At the default learning rate of 0.01 this case reaches a sharp region of the loss, which amplifies any rounding.
BF16 = f"{ACCUMULATION} precision=bf16 optimizer.lr=0.003"
BF16_MUON_OFFLOAD = f"{OFFLOAD} precision=bf16 optimizer.name=muon"
MUON = "optimizer.name=muon activation_checkpointing=true optimizer.embedding_lr_scale=2.5 optimizer.ns_steps=3"
LLAMA_FAST_RECIPE = (
    f"{LLAMA} {ACCUMULATION} activation_checkpointing=true architecture.init=identity optimizer.embedding_lr_scale=5"
)
LLAMA_BF16_MUON = f"{LLAMA} optimizer.name=muon precision=bf16"
# At this sequence length, most sequences of the test corpus have a document boundary.
MASKING = "document_masking=true shuffle=documents architecture.context=128 train.steps=3"

# On one rank, stages 1 and 2 both use the gradient buffer unless they offload.
SINGLE_RANK_CASES = [
    f"zero.stage=1 {ACCUMULATION}",
    f"zero.stage=1 {OFFLOAD}",
    f"zero.stage=1 {LLAMA_BF16_MUON}",
    f"zero.stage=2 {BF16}",
    f"zero.stage=2 {BF16_MUON_OFFLOAD}",
    f"zero.stage=2 {MUON}",
    f"zero.stage=2 {LLAMA_FAST_RECIPE}",
    f"zero.stage=1 {QWEN3}",
    "zero.stage=3",
    f"zero.stage=3 {BF16}",
    f"zero.stage=3 {OFFLOAD}",
    f"zero.stage=1 {MASKING}",
]
TWO_RANK_CASES = [
    f"zero.stage=1 {LLAMA_FAST_RECIPE}",
    f"zero.stage=1 {MUON}",
    f"zero.stage=1 {BF16_MUON_OFFLOAD}",
    f"zero.stage=1 {BF16} zero.reduce_dtype=bf16",
    f"zero.stage=2 {ACCUMULATION}",
    f"zero.stage=2 {OFFLOAD}",
    f"zero.stage=2 {LLAMA_BF16_MUON}",
    f"zero.stage=2 {BF16} zero.reduce_dtype=bf16",
    f"zero.stage=3 {LLAMA_FAST_RECIPE}",
    f"zero.stage=3 {QWEN3}",
    f"zero.stage=3 {BF16_MUON_OFFLOAD}",
    f"zero.stage=3 {BF16} zero.reduce_dtype=bf16",
    f"zero.stage=1 {MASKING} architecture.family=qwen3 architecture.kv_heads=1",
    f"zero.stage=2 {MASKING} {ACCUMULATION}",
    f"zero.stage=3 {MASKING} {LLAMA} activation_checkpointing=true",
]
COMMUNICATION_CASES = [
    f"train.steps=1 {ACCUMULATION} precision=bf16 zero.stage={stage} zero.reduce_dtype={dtype}"
    for stage in (1, 2)
    for dtype in ("fp32", "bf16")
]


def launch_cases(world_size, corpus, directory, cases):
    """Run each case in a subdirectory of its name, and return the recipes by case."""
    arguments = {case: (corpus, directory / case, *case.split()) for case in cases}
    launch_recipes(world_size, directory, [build_small_overrides(*arguments[case]) for case in cases])
    return {case: load_small_recipe(*arguments[case]) for case in cases}


def check_collectives(recipe, events):
    """Check that two ranks reduce-scatter the gradients during the backward pass, and all-gather the weights once."""
    parameter_count = recipe.architecture.compute_dimensions(401).parameter_count
    names = [name for name, _ in events]
    # A ring reduce sends each byte once, and an all-reduce twice. Only scalars are all-reduced.
    reduce_sizes = [byte_count for name, byte_count in events if name == "reduce_"]
    reductions_per_step = 1 if recipe.zero.stage == 1 else 2
    element_bytes = factory.DTYPES[recipe.zero.reduce_dtype].itemsize
    assert sum(reduce_sizes) == pytest.approx(reductions_per_step * parameter_count * element_bytes, rel=0.01)
    assert len(reduce_sizes) <= reductions_per_step * 2 * parameter_count / get_reduce_bucket_size(parameter_count)
    assert max(byte_count for name, byte_count in events if "allreduce" in name) <= 8
    all_gather_sizes = [byte_count for name, byte_count in events if "allgather" in name]
    assert all_gather_sizes == [pytest.approx(2 * parameter_count, rel=0.01)]

    last_forward_start = len(names) - names[::-1].index("embedding")
    last_backward_end = names.index("embedding_dense_backward", last_forward_start)
    assert names[last_forward_start:last_backward_end].count("reduce_") >= 3
    assert ("reduce_" in names[:last_forward_start]) == (recipe.zero.stage == 2)


@pytest.mark.parametrize("case", SINGLE_RANK_CASES)
def test_one_rank_matches_the_reference_loop(corpus, tmp_path, case):
    recipe = load_small_recipe(corpus, tmp_path, *case.split())
    run_pretraining(recipe)
    reference.check_against_reference_loop(recipe)


def test_two_ranks_match_the_reference_loop_and_reduce_scatter_their_gradients(corpus, tmp_path, subtests):
    recipes = launch_cases(2, corpus, tmp_path, TWO_RANK_CASES + COMMUNICATION_CASES)
    for case in TWO_RANK_CASES:
        with subtests.test(case):
            assert json.loads((tmp_path / case / "run.json").read_text())["hardware"]["world_size"] == 2
            reference.check_against_reference_loop(recipes[case])
    expected_grad_norms = read_metric_column(tmp_path / COMMUNICATION_CASES[0], "grad_norm")
    for case in COMMUNICATION_CASES:
        with subtests.test(case):
            check_collectives(recipes[case], json.loads((tmp_path / case / "collectives.json").read_text()))
            assert read_metric_column(tmp_path / case, "grad_norm") == pytest.approx(expected_grad_norms, rel=1e-2)


@pytest.mark.slow
def test_three_ranks_and_compiled_blocks_match_the_reference_loop(corpus, tmp_path, subtests):
    cases = [
        "train.batch_size=6 zero.stage=1 optimizer.name=muon",
        "train.batch_size=6 zero.stage=3 optimizer.name=muon",
        "train.batch_size=6 zero.stage=2 compile=true",
        "train.batch_size=6 zero.stage=3 compile=true activation_checkpointing=true",
        f"train.batch_size=6 zero.stage=1 compile=true {MASKING}",
    ]
    for case, recipe in launch_cases(3, corpus, tmp_path, cases).items():
        with subtests.test(case):
            reference.check_against_reference_loop(recipe)


@pytest.mark.slow
def test_a_checkpoint_resumes_at_another_world_size_and_stage(corpus, tmp_path):
    single_rank_recipes = {}
    two_rank_overrides = []
    for optimizer, single_rank_stage, two_rank_stage in [("adamw", 1, 3), ("muon", 3, 2)]:
        run_directory = tmp_path / optimizer
        arguments = (corpus, run_directory, f"optimizer.name={optimizer}", "checkpoint.every=2", "checkpoint.keep=3")
        single_rank_recipes[run_directory] = load_small_recipe(*arguments, f"zero.stage={single_rank_stage}")
        two_rank_overrides.append(build_small_overrides(*arguments, f"zero.stage={two_rank_stage}"))
    expected_losses = {}
    for run_directory, recipe in single_rank_recipes.items():
        run_pretraining(recipe)
        expected_losses[run_directory] = read_metric_column(run_directory, "loss")
        rewind_run(run_directory, 2)

    launch_recipes(2, tmp_path, two_rank_overrides)

    for run_directory, recipe in single_rank_recipes.items():
        assert len(list(get_checkpoint_directory(run_directory, 4).glob("*.safetensors"))) == 2
        rewind_run(run_directory, 4)
        run_pretraining(recipe)
        assert read_metric_column(run_directory, "loss") == pytest.approx(expected_losses[run_directory], rel=1e-5)


def test_bf16_gradients_are_accumulated_in_fp32(corpus, tmp_path, subtests):
    """A sum of 64 gradients in bf16 would have a relative error of several parts in a thousand."""
    overrides = "precision=bf16 train.steps=1 train.batch_size=64 train.micro_batch=1 optimizer.clip=0".split()
    recipe = load_small_recipe(corpus, tmp_path, *overrides)
    initial_model = reference.build_initial_model(recipe)
    model = factory.build_empty_model(initial_model.config, torch.bfloat16, attention.IMPLEMENTATION_NAME)
    model.load_state_dict(initial_model.state_dict())
    name = "transformer.h.0.mlp.c_fc.weight"
    compute_loss_sum = NextTokenLoss(model, 16, compiled=False, activation_checkpointing=False)
    gradients = [
        torch.autograd.grad(compute_loss_sum(sequence[None]) / 16, model.get_parameter(name))[0]
        for sequence in reference.read_batch(recipe, 1)
    ]
    expected_moment = (1 - recipe.optimizer.beta1) * torch.stack(gradients).float().mean(0).flatten()

    for case in ["zero.stage=1", "zero.stage=3", *(f"zero.stage={stage} zero.offload=true" for stage in (1, 2, 3))]:
        with subtests.test(case):
            run_directory = tmp_path / case
            run_pretraining(load_small_recipe(corpus, run_directory, *overrides, "validation.batches=1", *case.split()))
            moment = torch.empty_like(expected_moment)
            CheckpointReader(get_checkpoint_directory(run_directory, 1)).read_into(moment, f"{name}/exp_avg")
            assert compute_relative_error(moment, expected_moment) < 1e-5


@pytest.mark.parametrize("stage", [2, 3])
def test_bf16_training_keeps_fp32_master_weights_that_start_from_the_same_values(corpus, tmp_path, stage):
    recipe = load_small_recipe(corpus, tmp_path, f"zero.stage={stage}", "precision=bf16", "optimizer.lr=1e-6")
    run_pretraining(recipe)
    weights = load_exported_weights(tmp_path)
    for name, initial_weight in reference.build_initial_model(recipe).named_parameters():
        # bf16 cannot distinguish 1 from 1.00001, so only fp32 master weights change by so little.
        assert 0 < (weights[name] - initial_weight).abs().max() < 1e-5, name


def test_gradient_clipping_changes_the_weights(corpus, tmp_path):
    embeddings = []
    for max_norm in (0.5, 0):
        recipe = load_small_recipe(corpus, tmp_path / str(max_norm), f"optimizer.clip={max_norm}")
        run_pretraining(recipe)
        reference.check_against_reference_loop(recipe)
        embeddings.append(load_exported_weights(recipe.out)["transformer.wte.weight"])
    assert compute_relative_error(*embeddings) > 1e-3


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_rotary_frequencies_are_not_rounded_to_bf16(corpus, tmp_path, stage):
    """Rounding would rotate position 2,000 by another angle than the exported model does. Short sequences hide that."""
    recipe = load_small_recipe(corpus, tmp_path, *LLAMA.split(), "precision=bf16", f"zero.stage={stage}")
    expected = reference.build_initial_model(recipe).model.rotary_emb.inv_freq

    def check_frequencies(trainer):
        torch.testing.assert_close(get_model_with_loss(trainer).body.rotary_emb.inv_freq, expected, rtol=0, atol=0)

    inspect_after_step(recipe, 1, check_frequencies)


@pytest.mark.parametrize("stage", [2, 3])
def test_only_stage_3_shards_each_block_before_it_constructs_the_next(corpus, tmp_path, monkeypatch, stage):
    blocks = []
    unsharded_counts = []
    construct_block = GPT2Block.__init__

    def count_and_construct(block, *args, **kwargs):
        parameters = [parameter for previous_block in blocks for parameter in previous_block.parameters()]
        unsharded_counts.append(sum(parameter.numel() for parameter in parameters if not parameter.is_meta))
        construct_block(block, *args, **kwargs)
        blocks.append(block)

    monkeypatch.setattr(GPT2Block, "__init__", count_and_construct)
    inspect_after_step(load_small_recipe(corpus, tmp_path, f"zero.stage={stage}"), 1, lambda trainer: None)
    assert (max(unsharded_counts) == 0) == (stage == 3)
