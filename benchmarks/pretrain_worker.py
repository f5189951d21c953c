"""Runs one implementation of the pretraining benchmark. None saves, and start-up and compilation are not timed."""

import json
import os
import statistics
import sys
from pathlib import Path

import torch
from transformers import (
    AttentionInterface,
    AttentionMaskInterface,
    AutoConfig,
    AutoModelForCausalLM,
    GPT2Config,
    Trainer,
    TrainingArguments,
    training_args,
)
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from benchmarks.timing import (
    PRETRAIN_EXPORT,
    SILENT_TRAINER_OPTIONS,
    StepTimer,
    detect_hardware,
    get_peak_memory_gib,
    time_norglm_steps,
)
from norglm.config.loader import load_config
from norglm.distributed.context import init_distributed
from norglm.distributed.device import configure_process, measure_peak_flops
from norglm.io.schemas import Manifest
from norglm.models.factory import DTYPES, build_hf_config
from norglm.models.pretrained import compute_dimensions
from norglm.pretrain.config import PretrainRecipe
from norglm.pretrain.preflight import open_corpus
from norglm.pretrain.stage import run_pretraining
from norglm.training.deepspeed_adapter import init_deepspeed
from norglm.training.deepspeed_config import get_reduce_bucket_size


def compute_model_dimensions(recipe):
    if recipe.model:
        return compute_dimensions(AutoConfig.from_pretrained(recipe.model), recipe.architecture.context)
    manifest = Manifest.read(Path(recipe.data) / "manifest.json")
    return recipe.architecture.compute_dimensions(manifest.tokenizer.vocab_size)


def build_window_mask(*args, **kwargs):
    """Return a mask for the sliding-window layers only, so that the others run the causal kernel."""
    return sdpa_mask(*args, **kwargs) if kwargs.get("local_size") else None


def build_hf_trainer(recipe, baseline, build_example, callbacks, **extra_arguments):
    """Build transformers' Trainer for `recipe`. `build_example` takes `architecture.context` + 1 token ids."""
    device, distributed = detect_hardware()
    manifest, mixture = open_corpus(recipe)
    if recipe.model:
        config = AutoConfig.from_pretrained(recipe.model)
    else:
        config = build_hf_config(recipe.architecture, manifest.tokenizer.vocab_size, manifest.tokenizer.eos_id)
    options = {}
    attn_implementation = "sdpa"
    if baseline == "shipped":
        for key in ("activation_function", "embd_pdrop", "attn_pdrop", "resid_pdrop"):
            setattr(config, key, getattr(GPT2Config(), key))
    else:
        configure_process(distributed)
        # When compiled, the model builds a full mask, which halves the speed of attention. Under a name with
        # no mask function, the same code runs the causal kernel.
        attn_implementation = "sdpa_unmasked"
        AttentionInterface.register(attn_implementation, sdpa_attention_forward)
        if getattr(config, "sliding_window", None):
            AttentionMaskInterface.register(attn_implementation, build_window_mask)
        options = {
            "bf16": recipe.resolve_precision(device) == "bf16",
            "optim": "adamw_torch_fused",
            "torch_compile": True,
            "logging_nan_inf_filter": False,
            "dataloader_pin_memory": device.is_gpu,
        }
    if baseline == "deepspeed":
        os.environ |= {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "LOCAL_WORLD_SIZE": "1"}
        init_distributed(distributed, recipe.stop.timeout)
        init_deepspeed(recipe.stop.timeout)
        # With use_cpu the Trainer disables DeepSpeed, and without it, it queries a GPU for bf16 support.
        training_args.is_torch_bf16_gpu_available = lambda: device.bf16
        automatic_keys = ("train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping")
        parameter_count = compute_model_dimensions(recipe).parameter_count
        options["deepspeed"] = dict.fromkeys(automatic_keys, "auto") | {
            "bf16": {"enabled": "auto"},
            "zero_optimization": {"stage": 1, "reduce_bucket_size": get_reduce_bucket_size(parameter_count)},
        }
    micro_batch_size = recipe.get_micro_batch_size(1)
    sequences = torch.from_numpy(mixture.read_sequences(range(recipe.total_samples)))
    arguments = TrainingArguments(
        recipe.out,
        max_steps=recipe.total_steps,
        per_device_train_batch_size=micro_batch_size,
        gradient_accumulation_steps=recipe.train.batch_size // micro_batch_size,
        learning_rate=recipe.optimizer.lr,
        lr_scheduler_type="cosine",
        weight_decay=recipe.optimizer.weight_decay,
        use_cpu=not device.is_gpu and baseline != "deepspeed",
        **SILENT_TRAINER_OPTIONS | options | extra_arguments,
    )
    torch.manual_seed(recipe.seed)
    with distributed.device:
        model = AutoModelForCausalLM.from_config(config, attn_implementation=attn_implementation)
    if recipe.model:
        model.load_state_dict(AutoModelForCausalLM.from_pretrained(recipe.model).state_dict())
    return Trainer(model, arguments, train_dataset=list(map(build_example, sequences)), callbacks=callbacks)


def time_baseline_steps(recipe, baseline):
    def build_example(sequence):
        return {"input_ids": sequence[:-1], "labels": sequence[:-1]}

    timer = StepTimer()
    trainer = build_hf_trainer(recipe, baseline, build_example, [timer], logging_steps=1)
    trainer.train()
    uses_deepspeed = type(trainer.model_wrapped).__name__ == "DeepSpeedEngine"
    assert uses_deepspeed == (baseline == "deepspeed"), trainer.model_wrapped
    return timer.steps


def measure_throughput(implementation, warmup_steps, recipe):
    device, distributed = detect_hardware()
    try:
        if implementation == "norglm":
            steps = time_norglm_steps(run_pretraining, recipe, PRETRAIN_EXPORT)
        else:
            steps = time_baseline_steps(recipe, implementation)
    except torch.OutOfMemoryError:
        return {"error": "out of memory"}
    step_seconds = [seconds for seconds, _ in steps[warmup_steps:]]
    tokens_per_s = recipe.tokens_per_step / statistics.median(step_seconds)
    dtype = DTYPES[recipe.resolve_precision(device)]
    peak_flops = device.peak_flops or measure_peak_flops(distributed.device, dtype)
    return {
        "tokens_per_s": tokens_per_s,
        "mfu": tokens_per_s * compute_model_dimensions(recipe).flops_per_token / peak_flops,
        "peak_gib": get_peak_memory_gib(),
        "ceiling_tflops": peak_flops / 1e12,
        "step_seconds": step_seconds,
        "last_loss": steps[-1][1],
    }


def main():
    os.read(0, 1)
    result_path, implementation, warmup_steps, recipe_name, *overrides = sys.argv[1:]
    recipe = load_config(PretrainRecipe, recipe_name, [*overrides, "log_every=1", "validation.batches=1"])
    metrics = measure_throughput(implementation, int(warmup_steps), recipe)
    Path(result_path).write_text(json.dumps(metrics | {"micro_batch": recipe.get_micro_batch_size(1)}))


if __name__ == "__main__":
    main()
