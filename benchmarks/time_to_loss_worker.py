"""Trains one implementation of the time-to-loss benchmark: a complete run for its loss, or some steps for its speed."""

import contextlib
import gc
import json
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from transformers import TrainerCallback

from benchmarks.pretrain_worker import build_hf_trainer
from benchmarks.timing import PRETRAIN_EXPORT, detect_hardware, disable_saving, wait_for_next_step
from norglm.config.loader import load_config
from norglm.models.factory import get_blocks
from norglm.pretrain import preflight
from norglm.pretrain.config import PretrainRecipe
from norglm.pretrain.dataloader import ValidationSet
from norglm.pretrain.stage import run_pretraining
from norglm.training.lr_scheduler import compute_learning_rate

_WARMUP_STEPS = 10  # They include compilation.
# A shared CPU's speed varies by a third from second to second, so its intervals are short.
_CPU_INTERVAL_TOKENS = 4096
_GPU_INTERVAL_STEPS = 10
_VALIDATION_SEQUENCES = 1024


class StepCallback(TrainerCallback):
    def __init__(self, on_step):
        self._on_step = on_step

    def on_step_begin(self, args, state, control, **kwargs):
        self._on_step(state.global_step + 1)


class MuonCallback(TrainerCallback):
    """Steps `torch.optim.Muon` after the Trainer's AdamW, since the Trainer takes only one optimizer."""

    def __init__(self, muon, get_learning_rate, has_bf16):
        self._muon = muon
        self._get_learning_rate = get_learning_rate
        self._has_bf16 = has_bf16

    def on_optimizer_step(self, args, state, control, **kwargs):
        self._muon.param_groups[0]["lr"] = self._get_learning_rate(state.global_step + 1)
        # torch orthogonalises in bf16, which is many times slower than fp32 where the processor has to emulate it.
        with contextlib.nullcontext() if self._has_bf16 else mock.patch.object(torch, "bfloat16", torch.float32):
            self._muon.step()


def configure_optimizer(trainer, job):
    """Give the Trainer the recipe's schedule, and with `optimizer.name=muon`, torch's Muon for the blocks' matrices."""
    recipe = job.recipe
    config = recipe.optimizer

    def get_learning_rate(step):
        return compute_learning_rate(min(step, recipe.total_steps), recipe.total_steps, config.lr, recipe.schedule)

    if config.name == "muon":
        matrices = [parameter for parameter in get_blocks(trainer.model).parameters() if parameter.ndim == 2]
        muon_options = {"momentum": config.momentum, "ns_steps": config.ns_steps, "adjust_lr_fn": "match_rms_adamw"}
        muon = torch.optim.Muon(matrices, weight_decay=config.weight_decay, **muon_options)
        trainer.add_callback(MuonCallback(muon, get_learning_rate, job.device.bf16))
        embeddings = list({trainer.model.get_input_embeddings().weight, trainer.model.get_output_embeddings().weight})
        scale = config.embedding_lr_scale
        groups = [
            {"params": embeddings, "lr": scale * config.lr, "weight_decay": config.weight_decay / scale},
            {"params": [parameter for parameter in trainer.model.parameters() if parameter.ndim == 1]},
        ]
        trainer.optimizer = torch.optim.AdamW(
            groups, config.lr, (config.beta1, config.beta2), weight_decay=0, fused=True
        )
    else:
        trainer.create_optimizer()
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(
        trainer.optimizer, lambda completed_steps: get_learning_rate(completed_steps + 1) / config.lr
    )


def train_norglm(job, on_step):
    """Return the validation bits per byte."""
    # This imports DeepSpeed, which prints to standard output unless the device has been detected.
    from norglm.training.trainer import Trainer

    train_step = Trainer.train_step

    def announce_and_train_step(trainer, step):
        on_step(step)
        return train_step(trainer, step)

    with mock.patch.object(Trainer, "train_step", announce_and_train_step), disable_saving(PRETRAIN_EXPORT):
        return run_pretraining(job.recipe).val_bpb


def train_baseline(job, on_step):
    """Return the validation bits per byte of transformers' Trainer, on the same sequences as norglm."""
    recipe = job.recipe

    def build_example(sequence):
        # With shifted labels, the baseline predicts as many tokens of a sequence as norglm.
        return {"input_ids": sequence[:-1], "labels": sequence[1:], "shift_labels": sequence[1:]}

    def compute_loss_sums(sequences):
        loss_sums = 0.0
        for micro_batch in sequences.to(job.distributed.device).split(recipe.train.micro_batch):
            logits = model(micro_batch[:, :-1].clamp(min=0)).logits.flatten(0, 1).float()
            targets = micro_batch[:, 1:].flatten().clamp(min=-1)
            losses = torch.nn.functional.cross_entropy(logits, targets, ignore_index=-1, reduction="none")
            loss_sums += losses.view(len(micro_batch), -1).sum(0).double()
        return loss_sums

    trainer = build_hf_trainer(
        recipe,
        "tuned",
        build_example,
        [StepCallback(on_step)],
        adam_beta1=recipe.optimizer.beta1,
        adam_beta2=recipe.optimizer.beta2,
        seed=recipe.seed,
        logging_strategy="no",
        remove_unused_columns=False,
        label_names=["labels"],
        torch_compile=bool(recipe.compile),
    )
    configure_optimizer(trainer, job)
    trainer.train()
    model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False).eval()
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        return ValidationSet(job).compute_metrics(compute_loss_sums)["val_bpb"]


def run_training(is_norglm, recipe_name, overrides, on_step=lambda step: None):
    """Return the number of tokens that a complete run trains on, and its validation bits per byte."""
    with tempfile.TemporaryDirectory() as run_directory, contextlib.redirect_stdout(sys.stderr):
        overrides = [*overrides, f"out={run_directory}", "validation.every=1e9", "checkpoint.every=1e9"]
        overrides.append(f"validation.sequences={_VALIDATION_SEQUENCES}")
        recipe = load_config(PretrainRecipe, recipe_name, overrides)
        job = preflight.build_job(recipe, *detect_hardware())
        val_bpb = train_norglm(job, on_step) if is_norglm else train_baseline(job, on_step)
    gc.collect()
    torch.cuda.empty_cache()
    return {"tokens": recipe.total_tokens, "val_bpb": val_bpb}


def main():
    """Time intervals of steps, in rotation with the other implementations."""
    os.read(0, 1)
    result_path, implementation, interval_count, recipe_name, *overrides = sys.argv[1:]
    recipe = load_config(PretrainRecipe, recipe_name, overrides)
    cpu_interval_steps = max(1, _CPU_INTERVAL_TOKENS // recipe.tokens_per_step)
    interval_steps = _GPU_INTERVAL_STEPS if torch.cuda.is_available() else cpu_interval_steps
    interval_tokens = interval_steps * recipe.tokens_per_step
    start_times = []
    seconds_per_token = []

    def time_interval(step):
        if step <= _WARMUP_STEPS or (step - _WARMUP_STEPS - 1) % interval_steps:
            return
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        if start_times:
            seconds_per_token.append((time.perf_counter() - start_times[-1]) / interval_tokens)
        if len(seconds_per_token) == int(interval_count):
            Path(result_path).write_text(json.dumps({"seconds_per_token": seconds_per_token}))
            os._exit(0)
        wait_for_next_step()
        start_times.append(time.perf_counter())

    run_training(implementation == "norglm", recipe_name, overrides, time_interval)
    raise SystemExit(f"The run has too few steps to time {interval_count} intervals.")


if __name__ == "__main__":
    main()
