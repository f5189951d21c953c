"""A checked fine-tuning job, and how it loads its model. RLHF's training steps also use `FinetuneJob`."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from norglm.config import input_version
from norglm.finetune import lora
from norglm.finetune.config import FinetuneRecipe
from norglm.finetune.dataset import TokenizedDataset
from norglm.finetune.memory import MicroBatchPlan
from norglm.finetune.splitting import SplitPolicy
from norglm.harness.validation_tasks import BenchmarkExamples
from norglm.models import factory, families, optimizations, packing, pretrained
from norglm.models.architecture import ModelDimensions
from norglm.models.base_model import BaseModelInfo
from norglm.tasks.config import SavedTask, Task
from norglm.training import deepspeed_config
from norglm.training.job import TrainingJob
from norglm.training.optimizer import ShardedOptimizer

_MIN_STEPS_TO_COMPILE = 500  # In a shorter run, compiling takes more time than it saves.


@dataclass(frozen=True)
class ModelSummary:
    """The size and structure of the model to train, measured on the meta device without loading weights."""

    class_names: Sequence[str]
    """The outputs of the classification head. It is empty for a model that generates text."""
    dimensions: ModelDimensions
    block_class_names: list[str]
    trainable_parameter_count: int

    @classmethod
    def from_base_model(
        cls, base_model: BaseModelInfo, class_names: Sequence[str], task: Task, recipe: FinetuneRecipe
    ) -> Self:
        meta_model = base_model.build_meta_model(class_names)
        dimensions = pretrained.measure_dimensions(meta_model, task.max_tokens or 0)
        block_class_names = sorted({type(block).__name__ for block in factory.get_blocks(meta_model)})
        token_ids = base_model.chat_tokens.untrained_ids
        with torch.device("meta"):
            parameters = lora.attach_adapter(meta_model, recipe, trainable_token_ids=token_ids).parameters()
            trainable_parameter_count = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        return cls(class_names, dimensions, block_class_names, trainable_parameter_count)


@dataclass(frozen=True)
class FinetuneJob(TrainingJob):
    """A job that trains a base model or an adapter for it, on any data and with any loss."""

    recipe: FinetuneRecipe
    base_model: BaseModelInfo
    model_summary: ModelSummary
    micro_batch_plan: MicroBatchPlan
    benchmarks: BenchmarkExamples = field(default_factory=dict, kw_only=True)

    @property
    def uses_packing(self) -> bool:
        config = self.base_model.config
        has_dropout = self.recipe.method != "full" and self.recipe.lora.dropout > 0
        if has_dropout and input_version.get_rules().keeps_dropout_masks:
            sequence_length = self.model_summary.dimensions.sequence_length
            return packing.can_pack(config) and families.was_packed_in_first_release(config, sequence_length)
        return packing.can_pack(config)

    @property
    def uses_compile(self) -> bool:
        return False

    @property
    def uses_gradient_buffer(self) -> bool:
        """An adapter's gradients are small enough to keep unsharded. DeepSpeed's hooks for them cost host time."""
        return self.recipe.method != "full" and self.recipe.zero.stage < 3 and not self.recipe.zero.offload

    @property
    def dtype(self) -> torch.dtype:
        return factory.DTYPES[self.recipe.resolve_precision(self.device)]

    def build_deepspeed_config(self) -> dict[str, Any]:
        return deepspeed_config.build_deepspeed_config(
            self.recipe,
            self.model_summary.dimensions,
            self.device,
            self.distributed.world_size,
            block_class_names=self.model_summary.block_class_names,
            trainable_parameter_count=self.model_summary.trainable_parameter_count,
            compiled=self.uses_compile,
            uses_gradient_buffer=self.uses_gradient_buffer,
            gradient_accumulation_steps=self.micro_batch_plan.gradient_accumulation_steps,
        )

    def load_model(self) -> tuple[Any, set[str]]:
        """Return the model to train, and the names of its parameters that the base model has no weights for."""
        recipe = self.recipe
        model, new_parameter_names = self.base_model.load_optimized_model(
            self.model_summary.class_names,
            allow_packing=self.uses_packing,
            quantization_device=self.distributed.device if recipe.method == "qlora" else None,
            dtype=self.dtype,
        )
        # ZeRO 3 releases a block's weights when its input gets a gradient, or too early if the input requires none.
        # torch.compile would build a separate graph for a first block whose input requires no gradient.
        if recipe.zero.stage == 3 or self.uses_compile:
            model.enable_input_require_grads()
        torch.manual_seed(recipe.seed)
        token_ids = self.base_model.chat_tokens.untrained_ids
        adapted_model = lora.attach_adapter(model, recipe, new_parameter_names, trainable_token_ids=token_ids)
        optimizations.wrap_blocks(
            model, self.uses_compile, self.micro_batch_plan.activation_checkpointing, dynamic_shapes=True
        )
        return adapted_model, new_parameter_names

    def initialize_new_parameters(self, new_parameter_names: Collection[str], optimizer: ShardedOptimizer) -> None:
        """Initialize the master weights of `new_parameter_names` randomly, except for a classifier's output layer.

        That layer starts at zero, so that all classes are equally likely.
        """
        layer_count = self.model_summary.dimensions.layer_count
        for shard, state in optimizer.shard_states.items():
            name = lora.strip_peft_prefix(shard.name)
            if name not in new_parameter_names:
                continue
            is_matrix = len(shard.shape) == 2
            factory.initialize_shard(state["weight"], name, shard.start, is_matrix, layer_count, self.recipe.seed)
            if is_matrix and shard.shape[0] == len(self.model_summary.class_names):
                state["weight"].zero_()


@dataclass(frozen=True)
class TaskJob(FinetuneJob):
    """The job of `norglm finetune`: supervised training on the examples of one task."""

    dataset: TokenizedDataset
    split_policy: SplitPolicy

    @property
    def total_steps(self) -> int:
        return self.recipe.train.compute_total_steps(len(self.dataset.train))

    def build_saved_task(self) -> SavedTask | None:
        """Return the `task.json` to export with the model."""
        longest_answer = max(int(np.diff(example.answer_spans).max()) for example in self.dataset.train)
        return SavedTask(task=self.dataset.task, longest_answer=longest_answer)

    @cached_property
    def input_fingerprints(self) -> dict[str, str]:
        """The `inputs` of `run.json`, which a later launch compares before it resumes."""
        return {
            "data": self.dataset.compute_fingerprint(),
            "model": self.base_model.fingerprint,
            input_version.VERSION_KEY: str(self.split_policy.version),
        }

    @property
    def uses_compile(self) -> bool:
        recipe = self.recipe
        if recipe.compile is not None:
            return recipe.compile
        return (
            self.device.is_gpu
            and self.uses_packing
            and self.model_summary.dimensions.is_compilable
            and recipe.method != "qlora"
            and recipe.zero.stage < 3
            and self.total_steps >= _MIN_STEPS_TO_COMPILE
        )
