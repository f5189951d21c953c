"""Runs one implementation of the DPO benchmark. All train the same adapter on the same token ids in the same steps."""

import time
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

from benchmarks.timing import StepTimer, build_trl_arguments, detect_hardware, run_worker, time_norglm_steps
from norglm.config.loader import load_config
from norglm.distributed.device import configure_process
from norglm.dpo import preflight, reference
from norglm.dpo.config import DpoRecipe
from norglm.dpo.encoding import split_pair
from norglm.dpo.losses import build_trl_options
from norglm.dpo.preferences import find_dataset_files
from norglm.dpo.stage import run_dpo
from norglm.finetune.sampler import EpochSampler
from norglm.models.factory import DTYPES, optimize_config
from norglm.models.path_resolution import resolve_model_path


class TimedTrainer(DPOTrainer):
    """Takes token ids, and times the forward passes of the precomputed reference after one untimed pass."""

    reference_seconds = 0.0

    def _prepare_dataset(self, dataset, *args):
        return dataset

    def compute_ref_log_probs(self, model, inputs):
        if not self.reference_seconds:
            super().compute_ref_log_probs(model, inputs)
        start_time = time.perf_counter()
        log_probs = super().compute_ref_log_probs(model, inputs)
        log_probs[0].tolist()  # Wait for the device.
        self.reference_seconds += time.perf_counter() - start_time
        return log_probs


def add_compact_head(model, **unused):
    """Compute logits once and only for completion tokens, and no statistics of them.

    TRL's own head skips the prompt and the padding only where it has Triton, and recomputes the logits.
    """

    def forward(input_ids, attention_mask, labels, **unused):
        output = model.base_model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False)
        targets = labels[:, 1:]
        is_completion = targets != -100
        logits = model.get_output_embeddings()(output.last_hidden_state[:, :-1][is_completion]).float()
        losses = torch.nn.functional.cross_entropy(logits, targets[is_completion], reduction="none")
        zeros = losses.new_zeros(targets.shape)
        log_probs = zeros.masked_scatter(is_completion, -losses)
        return SimpleNamespace(log_probs=log_probs, entropy=zeros, mean_logits=zeros, is_top1=zeros.bool())

    model.forward = forward


def build_dataset(job):
    """Return norglm's batches in order, each sorted by length so that its micro-batches have the least padding."""
    sampler = EpochSampler(job.dataset.train, job.recipe.train.batch_size, job.recipe.seed)
    rows = [
        dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), (ids.tolist() for ids in split_pair(pair)), strict=True))
        for step in range(1, job.total_steps + 1)
        for pair in sorted(sampler.get_batch(step), key=lambda pair: -len(pair.token_ids))
    ]
    return Dataset.from_list(rows)


def time_trl(recipe, baseline):
    """`baseline` is `defaults`, or `tuned-N` or `compact-N` with N micro-batches a step."""
    device, distributed = detect_hardware()
    model_location = resolve_model_path(recipe.model)
    job = preflight.build_job(recipe, model_location, find_dataset_files(recipe), device, distributed)
    config = AutoConfig.from_pretrained(model_location)
    dtype = DTYPES[recipe.resolve_precision(device)]
    accumulation_steps = 1
    options = {}
    if baseline != "defaults":
        configure_process(distributed)
        config = optimize_config(config)
        accumulation_steps = min(int(baseline.partition("-")[2]), recipe.train.batch_size)
        options = {"precompute_ref_log_probs": True, "pad_to_multiple_of": None}
    arguments = build_trl_arguments(
        DPOConfig,
        recipe.out,
        device,
        is_tuned=baseline != "defaults",
        **build_trl_options(recipe.loss),
        loss_weights=recipe.loss.weights or None,
        max_steps=job.total_steps,
        max_length=None,
        per_device_train_batch_size=recipe.train.batch_size // accumulation_steps,
        gradient_accumulation_steps=accumulation_steps,
        train_sampling_strategy="sequential",
        learning_rate=recipe.optimizer.lr,
        lr_scheduler_type="constant",
        bf16=dtype == torch.bfloat16,
        **options,
    )
    model = AutoModelForCausalLM.from_pretrained(model_location, config=config, dtype=dtype)
    if recipe.method != "full":
        targets = {"all": "all-linear", "attention": None}.get(recipe.lora.targets[0], recipe.lora.targets)
        lora_config = LoraConfig(
            task_type="CAUSAL_LM", r=recipe.lora.rank, lora_alpha=recipe.lora.alpha, target_modules=targets
        )
        torch.manual_seed(recipe.seed)
        model = get_peft_model(model, lora_config, autocast_adapter_dtype=False)
    timer = StepTimer()
    head_patch = mock.patch("trl.trainer.dpo_trainer.add_fused_lm_head", add_compact_head)
    with head_patch if baseline.startswith("compact") else nullcontext():
        trainer = TimedTrainer(
            model,
            args=arguments,
            train_dataset=build_dataset(job),
            processing_class=job.base_model.build_padding_tokenizer(),
            callbacks=[timer],
        )
    trainer.train()
    return timer.steps, trainer.reference_seconds


def time_norglm(recipe):
    compute_values = reference._compute_values
    durations = []

    def time_values(job, engine, pairs):
        values = [] if durations else compute_values(job, engine, pairs[:1])  # The held-out pair is the warm-up.
        start_time = time.perf_counter()
        values += compute_values(job, engine, pairs[len(values) :])
        durations.append(time.perf_counter() - start_time)
        return values

    with mock.patch.object(reference, "_compute_values", time_values):
        steps = time_norglm_steps(run_dpo, recipe, ["norglm.finetune.train.export_final_checkpoint"])
    return steps, sum(durations)


def measure_steps(implementation, overrides):
    recipe = load_config(DpoRecipe, "dpo", overrides)
    steps, reference_seconds = time_norglm(recipe) if implementation == "norglm" else time_trl(recipe, implementation)
    return steps, {"reference_seconds": reference_seconds, "pairs_per_step": recipe.train.batch_size}


if __name__ == "__main__":
    run_worker(measure_steps)
