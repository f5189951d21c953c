"""The memory estimate for long sequences and grouped-query attention."""

import json

import pytest
import torch

from norglm.config.loader import load_config
from norglm.hardware import get_device_by_name
from norglm.models import attention, factory, families, pretrained
from norglm.models.architecture import ArchitectureConfig
from norglm.pretrain import memory
from norglm.pretrain.config import PretrainRecipe
from tests.models.test_rope import build_config


def measure_saved_bytes(model, sequence_length, compiled=False):
    """Return the bytes that the last block saves for the backward pass, without its weights."""
    block = factory.get_blocks(model)[-1]
    # This backend partitions the graph as Inductor does, and generates no code.
    forward = torch.compile(block.forward, backend="aot_eager_decomp_partition") if compiled else block.forward
    storages = {}

    def record_tensor(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    def run_block(*args, **kwargs):
        with torch.autograd.graph.saved_tensors_hooks(record_tensor, lambda tensor: tensor):
            return forward(*args, **kwargs)

    block.forward = run_block
    model.base_model(torch.zeros(1, sequence_length, dtype=torch.long), use_cache=False)
    del block.forward
    weight_pointers = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(storage.nbytes() for pointer, storage in storages.items() if pointer not in weight_pointers)


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("family", "heads", "kv_heads"), [("llama", 4, 1), ("qwen3", 4, 1), ("qwen3", 8, 4)])
def test_the_activation_estimate_matches_the_saved_tensors(family, heads, kv_heads, compiled):
    sizes = {"layers": 1, "width": 128, "head_size": 32, "context": 64}
    architecture = ArchitectureConfig(family=family, heads=heads, kv_heads=kv_heads, **sizes)
    config = factory.build_hf_config(architecture, 32, 0)
    model = factory.build_empty_model(config, torch.bfloat16, attention.IMPLEMENTATION_NAME)
    dimensions = architecture.compute_dimensions(32)
    assert pretrained.measure_dimensions(model, 64) == dimensions
    block_values = dimensions.count_activations_per_token(False, compiled) / 2  # One stored block and the running one.
    assert 2 * 64 * block_values == pytest.approx(measure_saved_bytes(model, 64, compiled), rel=0.08)


@pytest.mark.parametrize(("implementation", "is_quadratic"), [(attention.IMPLEMENTATION_NAME, False), ("eager", True)])
def test_the_estimate_grows_with_the_sequence_length_as_the_saved_tensors_do(monkeypatch, implementation, is_quadratic):
    # Only a family outside the fast path uses transformers' eager attention.
    monkeypatch.setattr(families, "supports_attention", lambda config: not is_quadratic)
    model = factory.build_empty_model(build_config("llama", intermediate_size=48), torch.bfloat16, implementation)
    recipe = load_config(PretrainRecipe, "norqwen-tiny", ["train.micro_batch=1", "compile=false"])

    def estimate_bytes(sequence_length):
        dimensions = pretrained.measure_dimensions(model, sequence_length)
        return memory.estimate_device_memory(recipe, dimensions, get_device_by_name("H100"), 1)["activations"]

    measured_growth = measure_saved_bytes(model, 512) / measure_saved_bytes(model, 128)
    assert estimate_bytes(512) / estimate_bytes(128) == pytest.approx(measured_growth, rel=0.05)
    assert (measured_growth > 4) == is_quadratic


@pytest.mark.parametrize("gpu_count", [1, 8])
def test_a_3b_model_at_32768_tokens_fits_80_gb(run_cli, tmp_path, monkeypatch, gpu_count):
    monkeypatch.chdir(tmp_path)
    architecture = load_config(PretrainRecipe, "norqwen-3b").architecture
    factory.build_hf_config(architecture, 64_000, 0).save_pretrained(tmp_path / "model")

    def run_plan(*arguments):
        options = ["architecture.context=32768", "--gpu", "H100", "--gpus", gpu_count, "--json"]
        return json.loads(run_cli("plan", *arguments, *options).out)

    for arguments in (["norqwen-3b", "rope.theta=1e6"], ["continue", f"model={tmp_path}/model", "rope.scaling=yarn"]):
        estimates = run_plan(*arguments)
        assert not estimates["fits"]
        assert estimates["best"]["activation_checkpointing"] and not estimates["best"]["offload"]
        adjusted_estimates = run_plan(*arguments, *estimates["best"]["overrides"].split())
        assert adjusted_estimates["fits"]
        assert adjusted_estimates["parameters"] == architecture.compute_dimensions(64_000).parameter_count
