"""Runs one implementation of the RLHF benchmark. All take the same articles, and generate equally many tokens."""

import dataclasses
import functools
import statistics
from pathlib import Path
from unittest import mock

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification
from trl import RLOOConfig, RLOOTrainer

from benchmarks.timing import StepTimer, build_trl_arguments, detect_hardware, run_worker, time_norglm_steps
from norglm.config.loader import load_config
from norglm.distributed.device import configure_process
from norglm.finetune.sampler import EpochSampler
from norglm.inference.sampler import Sampler
from norglm.models.factory import DTYPES, optimize_config
from norglm.rlhf import preflight, steps
from norglm.rlhf.config import RlhfRecipe
from norglm.rlhf.reward import RewardModel
from norglm.rlhf.stage import run_rlhf
from norglm.run.metrics_log import read_metrics

_EXPORT_FUNCTION = "norglm.finetune.export.export_model"


class CompletionLogitsTrainer(RLOOTrainer):
    """Computes logits only for completion tokens on a CPU. TRL does that only where it has Triton."""

    def _get_per_token_logps_and_entropies(
        self, model, input_ids, attention_mask, logits_to_keep, batch_size=None, **kwargs
    ):
        batch_size = batch_size or len(input_ids)
        chunks = []
        for token_ids, mask in zip(input_ids.split(batch_size), attention_mask.split(batch_size), strict=True):
            output = model(input_ids=token_ids, attention_mask=mask, logits_to_keep=logits_to_keep + 1, use_cache=False)
            log_probs = output.logits[:, :-1].float().log_softmax(-1)
            chunks.append(log_probs.gather(-1, token_ids[:, -logits_to_keep:, None])[..., 0])
        token_log_probs = torch.cat(chunks)
        return token_log_probs, torch.zeros_like(token_log_probs), None


def select_truncated_articles(context):
    """Keep only the RL articles that were truncated, so that all prompts have the same length."""
    articles = [article for article in context.splits.rl if article.is_truncated]
    dataset = dataclasses.replace(context.dataset, splits=context.splits._replace(rl=articles))
    return dataclasses.replace(context, dataset=dataset)


def build_reward_model(context, dtype):
    """Load the model with a random reward head. Speed does not depend on the weights."""
    config = optimize_config(context.base_model.build_config(["reward"]))
    return AutoModelForSequenceClassification.from_pretrained(context.recipe.model, config=config, dtype=dtype)


def run_rl_only(context):
    reward_directory = context.run_directory / "random-reward"
    build_reward_model(context, torch.float32).save_pretrained(reward_directory)
    context.base_model.tokenizer.save_pretrained(reward_directory)
    reward_model = RewardModel(str(reward_directory), None)
    return steps.optimise(select_truncated_articles(context), context.base_model.source.location, reward_model).result


def create_sampler_without_eos(*args, **kwargs):
    return dataclasses.replace(Sampler(*args, **kwargs), eos_token_ids=-1)


def time_norglm(recipe):
    """Return the seconds and the loss of each step, and the mean completion length."""
    with mock.patch("norglm.rlhf.context.Sampler", create_sampler_without_eos):
        timed_steps = time_norglm_steps(functools.partial(run_rlhf, chain=run_rl_only), recipe, [_EXPORT_FUNCTION])
    return timed_steps, statistics.mean(record["length"] for record in read_metrics(Path(recipe.out)))


def time_trl(recipe, baseline):
    """`baseline` is `defaults`, or `tuned-N` with N micro-batches a step. Both have weights in norglm's precision."""
    device, distributed = detect_hardware()
    context = select_truncated_articles(preflight.build_context(recipe, device, distributed))
    dtype = DTYPES[recipe.resolve_precision(device)]
    config = context.base_model.config
    trainer_class = RLOOTrainer
    accumulation_steps = 1
    options = {"generation_kwargs": {"min_new_tokens": context.task.answer_tokens}}
    if baseline != "defaults":
        configure_process(distributed)
        config = optimize_config(config)
        trainer_class = RLOOTrainer if device.is_gpu else CompletionLogitsTrainer
        accumulation_steps = int(baseline.partition("-")[2])
        options["generation_kwargs"]["use_cache"] = True
        options |= {"disable_dropout": True, "pad_to_multiple_of": None}
    tokenizer = context.base_model.build_padding_tokenizer()
    tokenizer.padding_side = "left"
    sampler = EpochSampler(
        context.splits.rl, recipe.rl.batch_size, recipe.seed, lambda article: len(article.prompt_ids)
    )
    articles = [article for step in range(1, recipe.rl.steps + 1) for article in sampler.get_batch(step)]
    arguments = build_trl_arguments(
        RLOOConfig,
        recipe.out,
        device,
        is_tuned=baseline != "defaults",
        max_steps=recipe.rl.steps,
        per_device_train_batch_size=recipe.rl.batch_size * recipe.rl.samples // accumulation_steps,
        gradient_accumulation_steps=accumulation_steps,
        num_generations=recipe.rl.samples,
        max_completion_length=context.task.answer_tokens,
        beta=recipe.rl.kl,
        learning_rate=recipe.rl.lr,
        shuffle_dataset=False,
        bf16=dtype == torch.bfloat16,
        **options,
    )
    timer = StepTimer()
    trainer = trainer_class(
        AutoModelForCausalLM.from_pretrained(recipe.model, config=config, dtype=dtype),
        build_reward_model(context, dtype),
        arguments,
        Dataset.from_dict({"prompt": [tokenizer.decode(article.prompt_ids) for article in articles]}),
        processing_class=tokenizer,
        reward_processing_classes=context.base_model.build_padding_tokenizer(),
        callbacks=[timer],
        peft_config=LoraConfig(task_type="CAUSAL_LM", r=recipe.lora.rank, lora_alpha=recipe.lora.alpha),
    )
    del context  # Its text encoder must not count towards the baseline's memory.
    trainer.train()
    return timer.steps, statistics.mean(log["completions/mean_length"] for log in trainer.state.log_history[:-1])


def measure_steps(implementation, overrides):
    recipe = load_config(RlhfRecipe, "rlhf_summ", overrides)
    timed_steps, length = time_norglm(recipe) if implementation == "norglm" else time_trl(recipe, implementation)
    return timed_steps, {"length": length, "episodes_a_step": recipe.rl.batch_size * recipe.rl.samples}


if __name__ == "__main__":
    run_worker(measure_steps)
