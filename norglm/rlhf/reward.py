"""The `reward` step: add a scalar head to the fine-tuned model, and train it on preference pairs."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from norglm.distributed.job import ActiveRun
from norglm.errors import UserError
from norglm.finetune import export, export_settings, retry
from norglm.finetune.job import FinetuneJob
from norglm.io import files
from norglm.metrics.intervals import compute_wilson_interval
from norglm.metrics.preferences import compute_preference_accuracy
from norglm.rlhf.context import RlhfContext, StepContext
from norglm.rlhf.dataset import TOKENIZER_BATCH_SIZE
from norglm.rlhf.preference_dataset import SummaryGroup, read_preferences, split_preferences
from norglm.rlhf.result import RewardResult
from norglm.rlhf.reward_module import PreferenceExample, RewardModule, compute_margins
from norglm.rlhf.scoring import REWARD_CLASS_NAMES, encode_summaries
from norglm.rlhf.step_directory import load_step_result, open_step
from norglm.training.checkpoint.format import CheckpointReader
from norglm.training.checkpoint.paths import get_checkpoint_directory
from norglm.training.engine import open_engine, prepare_model_loading
from norglm.training.metrics_processor import TrainingPlan
from norglm.training.resume import check_total_steps
from norglm.training.trainer import Trainer


class RewardModel(NamedTuple):
    location: str
    result: RewardResult


@dataclass(frozen=True)
class RewardDataset:
    train: list[PreferenceExample]
    held_out: list[PreferenceExample]
    skipped_counts: Counter[str]
    fingerprint: str


def train_reward(context: RlhfContext, model_location: str, preferences_location: str) -> RewardModel:
    """Train a reward model from the model at `model_location`, on the pairs at `preferences_location`."""
    return train_reward_model(context, model_location, _load_dataset(context, preferences_location))


def train_reward_model(context: StepContext, model_location: str, dataset: RewardDataset) -> RewardModel:
    """Run the step for any task."""
    job = context.build_training_job("reward", model_location, REWARD_CLASS_NAMES)
    total_steps = job.recipe.train.compute_total_steps(len(dataset.train))
    input_fingerprints = {"weights": job.base_model.fingerprint, "preferences": dataset.fingerprint}

    with open_step(job, context.stop_controller) as run:
        result = load_step_result(job, input_fingerprints, RewardResult)
        if result is None or result.steps != total_steps:
            parent_locations = {"model": job.base_model.source.location}
            run.record_launch(parent_locations, input_fingerprints, micro_batch=job.micro_batch_plan.micro_batch_size)
            context.distributed.run_on_main_process(export_settings.save_export_settings, job, None)
            run.start()
            check_total_steps(job.recipe, total_steps)
            metrics = retry.train_with_retries(job, lambda job: _train_model(run, job, dataset, total_steps))
            context.distributed.run_on_main_process(_export_checkpoint, job, total_steps)
            result = run.finish(_build_result(job, dataset, metrics))
    return RewardModel(str(job.run_directory / "model"), result)


def _load_dataset(context: RlhfContext, location: str) -> RewardDataset:
    groups, skipped_counts = context.distributed.run_on_main_process(read_preferences, location, context.task)
    train_groups, held_out_groups = split_preferences(groups, context.dataset, context.recipe.split)
    train = _encode_groups(context, train_groups)
    held_out = _encode_groups(context, held_out_groups)
    if not (train and held_out):
        raise UserError(
            f"{location} has {len(train)} training articles and {len(held_out)} held-out articles whose pairs fit in "
            f"task.max_tokens={context.task.max_tokens}, and needs at least one of each."
        )
    skipped_counts += Counter(too_long=sum(len(group.pairs) for group in groups) - _count_pairs(train + held_out))
    fingerprint = files.hash_values([(group.key, group.summaries, group.pairs) for group in groups], len(held_out))
    return RewardDataset(train, held_out, skipped_counts, fingerprint)


def _encode_groups(context: RlhfContext, groups: list[SummaryGroup]) -> list[PreferenceExample]:
    """Truncate each article to fit its longest summary, and skip it if too little of it would remain."""
    examples = []
    for batch in itertools.batched(groups, TOKENIZER_BATCH_SIZE):
        encodings = encode_summaries(context, [group.summaries for group in batch])
        longest_completions = [max(completions, key=len) for completions in encodings]
        prompts = context.prompt_encoder.encode_prompts([group.fields for group in batch], longest_completions)
        examples += [
            PreferenceExample(
                np.array(prompt.token_ids, np.int32),
                completions,
                group.pairs,
                list(map(len, group.summaries)),
                prompt.is_truncated,
            )
            for group, completions, prompt in zip(batch, encodings, prompts, strict=True)
            if prompt
        ]
    return examples


def _train_model(run: ActiveRun, job: FinetuneJob, dataset: RewardDataset, total_steps: int) -> dict[str, float]:
    deepspeed_config = job.build_deepspeed_config()
    with prepare_model_loading(job, deepspeed_config):
        model, new_parameter_names = job.load_model()
        # The module calls the model directly, which only the flat gradient buffer supports.
        with open_engine(job, model, deepspeed_config, uses_gradient_buffer=True) as engine:
            module = RewardModule(job, model, engine.optimizer, new_parameter_names, dataset.train, dataset.held_out)
            plan = TrainingPlan(total_steps, module.sampler.count_tokens_through)
            return Trainer(run, job, engine, module, plan, shares_out_of_memory=True).train()


def _export_checkpoint(job: FinetuneJob, step: int) -> None:
    checkpoint = CheckpointReader(get_checkpoint_directory(job.run_directory, step))
    export.export_model(job, checkpoint.read_weight, saved_task=None)


def _build_result(job: FinetuneJob, dataset: RewardDataset, metrics: dict[str, float]) -> RewardResult:
    accuracy = metrics["val_accuracy"]
    length_margins = [compute_margins(example.text_lengths, example) for example in dataset.held_out]
    return RewardResult.model_validate(
        {
            **metrics,
            "parameters": job.model_summary.dimensions.parameter_count,
            "pairs": _count_pairs(dataset.train),
            "held_out_pairs": _count_pairs(dataset.held_out),
            "cut": sum(example.is_truncated for example in dataset.train + dataset.held_out),
            "left_out": dataset.skipped_counts,
            "reward_accuracy": accuracy,
            # A prompt's pairs share their completions, so the prompt counts as one trial.
            "reward_accuracy_interval": compute_wilson_interval(accuracy, len(dataset.held_out)),
            "longer_accuracy": compute_preference_accuracy(length_margins),
        }
    )


def _count_pairs(examples: list[PreferenceExample]) -> int:
    return sum(len(example.pairs) for example in examples)
