"""What norglm/training/deepspeed_adapter.py assumes about DeepSpeed's private attributes.

Run these tests first when upgrading DeepSpeed. tests/pretrain/test_parity.py covers several ranks.
"""

import gc
import weakref
from contextlib import contextmanager

import pytest
import torch
from torch import nn

from norglm.distributed.context import init_distributed
from norglm.distributed.job import set_up_process
from norglm.training.deepspeed_adapter import count_trainable_parameters, get_unsharded_shape, init_deepspeed
from norglm.training.deepspeed_config import build_deepspeed_config
from norglm.training.engine import open_engine, prepare_model_construction
from norglm.training.job import TrainingJob
from tests.support import load_small_recipe

SHAPES = {"0.weight": (5, 3), "0.bias": (5,), "1.weight": (7, 5), "1.bias": (7,)}
# The ZeRO stage, and whether the gradient buffer is used.
ENGINE_CASES = [(1, False), (1, True), (2, False), (2, True), (3, False)]


def build_model():
    return nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 7))


@pytest.fixture
def open_small_engine(tmp_path):
    """A function that opens an engine with two micro-batches per step, and yields it with its model."""

    @contextmanager
    def open_for_stage(stage, uses_gradient_buffer, precision="fp32"):
        recipe = load_small_recipe(tmp_path, tmp_path, f"zero.stage={stage}", f"precision={precision}")
        job = TrainingJob(recipe, *set_up_process(recipe))
        init_distributed(job.distributed, recipe.stop.timeout)
        config = build_deepspeed_config(
            recipe,
            recipe.architecture.compute_dimensions(10),
            job.device,
            1,
            block_class_names=[],
            trainable_parameter_count=800,
            compiled=False,
            uses_gradient_buffer=uses_gradient_buffer,
            gradient_accumulation_steps=2,
        )
        with prepare_model_construction(job, config):
            model = build_model()
        with open_engine(job, model, config, uses_gradient_buffer=uses_gradient_buffer) as engine:
            yield engine, model

    return open_for_stage


def get_device(engine):
    return engine.optimizer.update_count.device


def copy_weights_to_engine(reference_model, engine):
    for shard, state in engine.optimizer.shard_states.items():
        state["weight"].copy_(reference_model.get_parameter(shard.name).detach().flatten())
    engine.copy_master_weights_to_model()


def test_the_world_group_is_created_once_and_reused_by_deepspeed(open_small_engine):
    from deepspeed.utils import groups

    with open_small_engine(2, False) as (engine, _):
        world_group = groups._WORLD_GROUP
        init_deepspeed(timeout=None)
        assert engine._deepspeed_engine.data_parallel_group is world_group is groups._WORLD_GROUP


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(("stage", "uses_gradient_buffer"), ENGINE_CASES)
def test_shards_address_the_fp32_master_weights(open_small_engine, stage, uses_gradient_buffer, precision):
    with open_small_engine(stage, uses_gradient_buffer, precision) as (engine, model):
        assert {name: get_unsharded_shape(parameter) for name, parameter in model.named_parameters()} == SHAPES
        assert count_trainable_parameters(model) == 62
        assert {shard.name: shard.shape for shard in engine.optimizer.shard_states} == SHAPES
        assert {state["weight"].dtype for state in engine.optimizer.shard_states.values()} == {torch.float32}

        dtype = torch.bfloat16 if precision == "bf16" else torch.float32
        reference_model = build_model().to(get_device(engine), dtype)
        copy_weights_to_engine(reference_model, engine)
        inputs = torch.randn(2, 3).to(get_device(engine), dtype)
        with torch.no_grad():
            torch.testing.assert_close(engine(inputs), reference_model(inputs))


@pytest.mark.parametrize(("stage", "uses_gradient_buffer"), ENGINE_CASES)
def test_the_optimizer_receives_the_sum_over_micro_batches_once(open_small_engine, stage, uses_gradient_buffer):
    with open_small_engine(stage, uses_gradient_buffer) as (engine, _):
        reference_model = build_model().to(get_device(engine))
        copy_weights_to_engine(reference_model, engine)
        micro_batches = torch.randn(2, 4, 3).to(get_device(engine))
        reference_model(micro_batches).square().sum().backward()
        expected_norm = torch.cat([parameter.grad.flatten() for parameter in reference_model.parameters()]).norm()

        for step in (1, 2):  # The second step shows that the gradients were reset.
            engine.optimizer.begin_step(0.0, embeddings_only=False)
            for index, micro_batch in enumerate(micro_batches):
                engine.backward(engine(micro_batch).square().sum(), is_last_micro_batch=index == 1)
            engine.step()
            torch.testing.assert_close(engine.optimizer.grad_norm, expected_norm)
            assert engine.optimizer.update_count == step


@pytest.mark.parametrize(("stage", "uses_gradient_buffer"), ENGINE_CASES)
def test_closing_releases_the_model_after_a_failed_forward_pass(open_small_engine, stage, uses_gradient_buffer):
    def run_failing_forward():
        with open_small_engine(stage, uses_gradient_buffer) as (engine, model):
            with pytest.raises(RuntimeError):
                engine(torch.randn(2, 4).to(get_device(engine)))
            return weakref.ref(model)

    model_reference = run_failing_forward()
    gc.collect()
    gc.collect()  # Under ZeRO 3 the model survives the first collection.
    assert model_reference() is None
