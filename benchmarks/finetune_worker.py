"""Runs one implementation of the fine-tuning benchmark. All train on the same token ids in the same steps."""

import numpy as np
import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoConfig, AutoModelForCausalLM
from trl import SFTConfig, SFTTrainer

from benchmarks.timing import StepTimer, build_trl_arguments, detect_hardware, run_worker, time_norglm_steps
from norglm.config.loader import load_config
from norglm.distributed.device import configure_process
from norglm.finetune import preflight
from norglm.finetune.config import FinetuneRecipe
from norglm.finetune.dataset import find_dataset_files
from norglm.finetune.sampler import EpochSampler
from norglm.finetune.stage import run_finetuning
from norglm.models.factory import DTYPES, disable_dropout


class AnswerLogitsTrainer(SFTTrainer):
    """Computes logits only for answer tokens on a CPU. TRL does that only where it has Triton."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.output_layer = self.model.get_output_embeddings()
        self.model.get_base_model().set_output_embeddings(torch.nn.Identity())

    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        targets = inputs.pop("labels")[:, 1:]
        is_answer = targets != -100
        hidden_states = model(**inputs, use_cache=False).logits[:, :-1][is_answer]
        logits = self.output_layer(hidden_states.to(self.output_layer.weight.dtype)).float()
        return torch.nn.functional.cross_entropy(logits, targets[is_answer], reduction="sum") / num_items_in_batch


def build_dataset(job):
    """Return norglm's batches in order, each sorted by length so that its micro-batches have the least padding."""
    sampler = EpochSampler(job.dataset.train, job.recipe.train.batch_size, job.recipe.seed)
    rows = []
    for step in range(1, job.total_steps + 1):
        for example in sorted(sampler.get_batch(step), key=lambda example: -len(example.token_ids)):
            labels = np.full(len(example.token_ids), -100)
            labels[example.target_positions] = example.token_ids[example.target_positions]
            rows.append({"input_ids": example.token_ids.tolist(), "labels": labels.tolist()})
    return Dataset.from_list(rows)


def time_trl_steps(recipe, baseline):
    """`baseline` is `defaults`, or a layout and a number of micro-batches, as in `padded-2` or `packed-1-compiled`."""
    device, distributed = detect_hardware()
    job = preflight.build_job(recipe, recipe.model, find_dataset_files(recipe), device, distributed)
    config = AutoConfig.from_pretrained(recipe.model)
    dtype = torch.float32
    accumulation_steps = 1
    options = {}
    if baseline != "defaults":
        layout, micro_batch_count, *flags = baseline.split("-")
        configure_process(distributed)
        config = disable_dropout(config)
        if config.model_type == "gpt2":
            config.activation_function = "gelu_pytorch_tanh"
        dtype = DTYPES[recipe.resolve_precision(device)]
        accumulation_steps = min(int(micro_batch_count), recipe.train.batch_size)
        options = {"padding_free": layout == "packed", "torch_compile": "compiled" in flags}
    arguments = build_trl_arguments(
        SFTConfig,
        recipe.out,
        device,
        is_tuned=baseline != "defaults",
        max_steps=job.total_steps,
        max_length=None,
        seed=recipe.seed,
        per_device_train_batch_size=recipe.train.batch_size // accumulation_steps,
        gradient_accumulation_steps=accumulation_steps,
        train_sampling_strategy="sequential",
        learning_rate=recipe.optimizer.lr,
        lr_scheduler_type="constant",
        bf16=device.bf16,
        **options,
    )
    lora_config = LoraConfig(
        task_type="CAUSAL_LM",
        r=recipe.lora.rank,
        lora_alpha=recipe.lora.alpha,
        lora_dropout=recipe.lora.dropout,
        target_modules="all-linear" if recipe.lora.targets == ["all"] else None,
    )
    timer = StepTimer()
    trainer_class = SFTTrainer if device.is_gpu or baseline == "defaults" else AnswerLogitsTrainer
    trainer_class(
        AutoModelForCausalLM.from_pretrained(recipe.model, config=config, dtype=dtype),
        arguments,
        train_dataset=build_dataset(job),
        processing_class=job.base_model.tokenizer,
        callbacks=[timer],
        peft_config=lora_config,
    ).train()
    return timer.steps


def measure_steps(implementation, overrides):
    recipe = load_config(FinetuneRecipe, "lora-summarization", overrides)
    if implementation == "norglm":
        steps = time_norglm_steps(run_finetuning, recipe, ["norglm.finetune.train.export_final_checkpoint"])
    else:
        steps = time_trl_steps(recipe, implementation)
    return steps, {"examples_a_step": recipe.train.batch_size}


if __name__ == "__main__":
    run_worker(measure_steps)
