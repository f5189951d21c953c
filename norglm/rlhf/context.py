"""The state that the steps of an RLHF run share: the recipe, the data, the base model and the memory plan."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from norglm.config import input_version
from norglm.distributed.job import Job
from norglm.finetune.job import FinetuneJob, ModelSummary
from norglm.finetune.memory import MicroBatchPlan
from norglm.inference.kv_cache import get_cache_dtype
from norglm.inference.sampler import GenerationRequest, Sampler
from norglm.inference.text_encoder import TextEncoder
from norglm.models.base_model import BaseModelInfo, inspect_base_model
from norglm.models.factory import DTYPES
from norglm.models.loading import ModelSource
from norglm.rlhf.config import BaseRlhfRecipe, RlhfRecipe
from norglm.rlhf.dataset import (
    Article,
    ArticleDataset,
    ArticleSplits,
    build_record,
    compute_max_new_tokens,
    hash_articles,
)
from norglm.rlhf.memory import MemoryPlan
from norglm.rlhf.splitting import SplitDataset, Splittable
from norglm.rlhf.step_directory import ResumeRules, check_steps_resumable
from norglm.run.stop_controller import StopController
from norglm.tasks.config import Task
from norglm.tasks.overlap import Overlap
from norglm.tasks.prompts import PromptEncoder
from norglm.tasks.reading import convert_to_text


@dataclass(frozen=True, kw_only=True)
class StepContext(Job, ABC):
    """What the stage and its steps need for any task."""

    recipe: BaseRlhfRecipe
    stop_controller: StopController
    base_model: BaseModelInfo
    task: Task
    dataset: SplitDataset[Any]
    memory_plan: MemoryPlan
    resume_rules: ResumeRules

    @abstractmethod
    def hash_examples(self, examples: Iterable[Any]) -> str:
        """Return a fingerprint of `examples`, which are from `dataset`."""

    @abstractmethod
    def build_split_record(self, example: Any) -> dict[str, Any]:
        """Return the record of `example` in its file in `splits_directory`."""

    @abstractmethod
    def compute_reward_fingerprints(self) -> dict[str, str]:
        """Return the fingerprints of the inputs under `reward`, by recipe key."""

    @abstractmethod
    def format_data_summary(self) -> list[str]:
        """Return the lines that describe the splits and the skipped rows."""

    @property
    def splits_directory(self) -> Path:
        return self.run_directory / "parts"

    @property
    def parent_locations(self) -> dict[str, str | None]:
        return {"model": self.recipe.model}

    @property
    def eos_token_ids(self) -> list[int]:
        return input_version.get_rules().select_eos_token_ids(self.base_model.eos_token_ids)

    @functools.cached_property
    def input_fingerprints(self) -> dict[str, str]:
        """The fingerprints by recipe key. A hub model's is its commit, which a later launch pins."""
        split_sizes = " ".join(map(str, self.dataset.split_sizes.values()))
        return {
            "data": f"{self.hash_examples(self.dataset.examples)} {split_sizes}",
            "model": self.base_model.fingerprint,
            **self.compute_reward_fingerprints(),
            input_version.VERSION_KEY: str(self.dataset.split_policy.version),
        }

    def check_resumable(self) -> None:
        """Raise `UserError` if a setting has changed after a step that depends on it saved progress."""
        data_advice = input_version.format_mismatch_advice(self.dataset.split_policy.version)
        check_steps_resumable(self.recipe, self.resume_rules, self.input_fingerprints, data_advice)

    def count_overlap(self, examples: Iterable[Splittable]) -> Overlap:
        """Count the `examples` that an ancestor of the model was trained on."""
        return self.dataset.split_policy.inherited.count_overlap(example.example_fingerprint for example in examples)

    def inspect_model(self, location: str) -> BaseModelInfo:
        if location == self.base_model.source.location:
            return self.base_model
        return inspect_base_model(ModelSource(location).pin_revision(), self.task)

    def load_inference_model(
        self, model_info: BaseModelInfo, class_names: Sequence[str] = (), dtype: torch.dtype | None = None
    ) -> Any:
        """Load a model onto this rank's device. `dtype` defaults to the recipe's precision."""
        dtype = dtype or DTYPES[self.recipe.resolve_precision(self.device)]
        model, _ = model_info.load_optimized_model(class_names, dtype=dtype)
        return model.to(self.distributed.device)

    def build_inference_job(self, step_name: str) -> Job:
        return Job(self.recipe.build_inference_recipe(step_name), self.device, self.distributed)

    def build_training_job(self, step_name: str, model_location: str, class_names: Sequence[str] = ()) -> FinetuneJob:
        """Return the job of the `reward` or `rl` step. Every rank calls this."""
        recipe = self.recipe.build_training_recipe(step_name, model_location, self.task)
        base_model = self.inspect_model(model_location)
        # The ranks may differ in memory.
        max_micro_batch_size = min(self.distributed.all_gather_object(self.memory_plan.max_micro_batch_size))
        local_batch_size = math.ceil(recipe.train.batch_size / self.distributed.world_size)
        return FinetuneJob(
            recipe=recipe,
            device=self.device,
            distributed=self.distributed,
            base_model=base_model,
            model_summary=ModelSummary.from_base_model(base_model, class_names, self.task, recipe),
            micro_batch_plan=MicroBatchPlan.split_batch(
                local_batch_size, max_micro_batch_size, self.memory_plan.activation_checkpointing
            ),
        )

    def get_max_cache_tokens(self, model: Any) -> int:
        """Return the KV cache size for a model with the dimensions of `base_model`, in the dtype of `model`."""
        return self.memory_plan.cache_capacity // get_cache_dtype(model.dtype, model.device).itemsize

    def generate_completions(
        self, model: Any, requests: Sequence[GenerationRequest], completion_count: int, temperature: float
    ) -> list[list[list[int]]]:
        sampler = Sampler(completion_count, temperature, self.eos_token_ids, self.get_max_cache_tokens(model))
        return sampler.generate_completions(model, requests)

    def ends_with_eos(self, token_ids: list[int]) -> bool:
        return token_ids[-1] in self.eos_token_ids

    def get_unfinished_penalty(self, token_ids: list[int]) -> float:
        return 0.0 if self.ends_with_eos(token_ids) else self.recipe.rl.unfinished_penalty


@dataclass(frozen=True, kw_only=True)
class RlhfContext(StepContext):
    """The argument of a summarisation chain, and the first argument of each of its steps."""

    recipe: RlhfRecipe
    is_finetuned: bool
    """Whether `base_model` is already fine-tuned on the task, so that the `sft` step is skipped."""
    prompt_encoder: PromptEncoder
    dataset: ArticleDataset
    encoder: TextEncoder
    """The model that computes the similarity between a summary and its reference."""

    @property
    def splits(self) -> ArticleSplits:
        return self.dataset.splits

    @property
    def has_unknown_training_data(self) -> bool:
        """Whether another program fine-tuned `base_model`."""
        return self.is_finetuned and not self.dataset.split_policy.inherited.fingerprints

    def hash_examples(self, examples: Iterable[Article]) -> str:
        return hash_articles(examples)

    def build_split_record(self, example: Article) -> dict[str, Any]:
        return build_record(example.row, self.task)

    def compute_reward_fingerprints(self) -> dict[str, str]:
        return {"reward.encoder": self.encoder.fingerprint}

    def format_data_summary(self) -> list[str]:
        dataset = self.dataset
        truncation = f"{dataset.truncated_count:,} were truncated to {self.task.max_tokens:,} tokens."
        skipped = "".join(f" Skipped {count:,} as {reason}." for reason, count in dataset.skipped_counts.items())
        return [f"Articles: {dataset.format_split_sizes()}. {truncation}{skipped}"]

    def count_overlap(self, examples: Iterable[Splittable]) -> Overlap:
        overlap = super().count_overlap(examples)
        if self.has_unknown_training_data:
            overlap.is_complete = False
        return overlap

    def generate_summaries(
        self, model: Any, articles: Sequence[Article], summary_count: int = 1, temperature: float = 0, step: int = 0
    ) -> list[list[list[int]]]:
        """Return the token ids of `summary_count` summaries for each article. The default is greedy decoding.

        The samples depend on the recipe's seed, `step` and the article, and not on the rank or the batch.
        """
        requests = [
            GenerationRequest(
                article.prompt_ids.tolist(),
                compute_max_new_tokens(self.task, len(article.prompt_ids)),
                [self.recipe.seed, step, article.key],
            )
            for article in articles
        ]
        return self.generate_completions(model, requests, summary_count, temperature)

    def decode_summary(self, token_ids: list[int]) -> str:
        return convert_to_text(self.base_model.tokenizer.decode(token_ids, skip_special_tokens=True), "A summary")
