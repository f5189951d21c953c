"""Pretraining tests that need a GPU. `make gpu-check` runs them."""

import json

import pytest
import torch

from norglm.config.loader import load_config
from norglm.distributed.context import DistributedContext
from norglm.distributed.device import detect_device
from norglm.models import fp8
from norglm.models.attention import compute_causal_attention
from norglm.pretrain.config import PretrainRecipe
from norglm.pretrain.memory import estimate_device_memory
from norglm.pretrain.stage import run_pretraining
from tests.models.checks import check_fp8, check_optimized_model
from tests.pretrain import reference
from tests.pretrain.support import read_metric_column, select_multi_rank_engine, wrap_train_step
from tests.support import (
    build_deepspeed_command,
    build_small_overrides,
    load_small_recipe,
    run_command,
    write_random_corpus,
)

pytestmark = pytest.mark.gpu
ALIGNED_SIZES = "architecture.width=48 architecture.feed_forward=64"


@pytest.fixture(scope="module")
def random_corpus(tmp_path_factory):
    return write_random_corpus(tmp_path_factory.mktemp("corpus"), 401, 10_000)


@pytest.fixture(autouse=True)
def _reset_compiled_code():
    torch._dynamo.reset()


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
def test_the_compiled_fast_path_matches_the_unmodified_model(family):
    counters = torch._dynamo.utils.counters
    counters.clear()
    check_optimized_model(family, device="cuda", dtype=torch.bfloat16, compiled=True)
    assert counters["stats"]["unique_graphs"] == 3  # One for both blocks, and one for each size of a loss chunk.


@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen3"])
def test_compiled_fp8_is_near_bf16(family):
    if torch.cuda.get_device_capability() < fp8.MIN_COMPUTE_CAPABILITY:
        pytest.skip("needs a GPU with FP8")
    check_fp8(family, device="cuda", compiled=True)


@pytest.mark.parametrize("head_size", [64, 84, 192])
def test_attention_runs_in_flash_or_cudnn(head_size):
    heads = torch.randn(1, 4, 2048, head_size, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        compute_causal_attention(None, heads, heads, heads, None, scaling=0.1)[0].sum().backward()
    assert any("flash_attention" in event.name or "cudnn_attention" in event.name for event in profile.events())


@pytest.mark.parametrize(
    "case",
    [
        "zero.stage=2 train.micro_batch=1",
        "zero.stage=2 precision=bf16 train.micro_batch=1 optimizer.lr=0.003",
        "zero.stage=1 precision=bf16 optimizer.name=muon",
        "zero.stage=2 precision=bf16 optimizer.name=muon zero.offload=true",
        "zero.stage=3 precision=bf16 zero.offload=true",
        f"zero.stage=3 precision=bf16 activation_checkpointing=true compile=true {ALIGNED_SIZES}",
    ],
)
def test_training_matches_the_reference_loop(random_corpus, tmp_path, monkeypatch, case):
    select_multi_rank_engine(monkeypatch)
    recipe = load_small_recipe(random_corpus, tmp_path, *case.split())
    run_pretraining(recipe)
    assert json.loads((tmp_path / "run.json").read_text())["hardware"]["cores"] is None
    reference.check_against_reference_loop(recipe)
    assert run_pretraining(load_small_recipe(random_corpus, tmp_path, *case.split(), "train.steps=7")).steps == 7


def test_norgpt_369m_never_synchronizes_and_stays_within_its_memory_estimate(tmp_path, record_property):
    data = write_random_corpus(tmp_path / "data", 64_000, 500_000)
    recipe = load_config(PretrainRecipe, "norgpt-369m", [f"data={data}", f"out={tmp_path}/run", "train.steps=6"])

    def forbid_synchronization(train_step, trainer, step):
        torch.cuda.set_sync_debug_mode("error" if step > 1 else "default")  # The first step compiles.
        try:
            return train_step(trainer, step)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    with wrap_train_step(forbid_synchronization):
        result = run_pretraining(recipe)
    assert result.val_loss < read_metric_column(recipe.out, "loss")[0]
    dimensions = recipe.architecture.compute_dimensions(64_000)
    device = detect_device(DistributedContext.from_environment())
    estimated_bytes = sum(estimate_device_memory(recipe, dimensions, device, 1).values())
    ratio = estimated_bytes / torch.cuda.max_memory_reserved()
    record_property("planned_over_reserved_memory", ratio)
    assert 1 <= ratio < 2


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_match_the_reference_loop(random_corpus, tmp_path):
    case = ["zero.stage=3", "precision=bf16", "optimizer.name=muon"]
    overrides = build_small_overrides(random_corpus, tmp_path, *case)
    run_command(build_deepspeed_command(2, "launch/pretrain.py", "norgpt-tiny", *overrides))
    reference.check_against_reference_loop(load_small_recipe(random_corpus, tmp_path, *case))
