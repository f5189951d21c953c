"""Times litgpt's own pretraining loop. It runs in litgpt's environment, so it imports nothing from this project."""

import json
import os
import resource
import statistics
import sys
import time
from itertools import pairwise
from pathlib import Path
from unittest import mock

import torch
from litgpt import Config, pretrain
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule


class TensorDataModule(DataModule):
    def __init__(self, sequences):
        super().__init__()
        self.sequences = sequences

    def connect(self, batch_size, **kwargs):
        self.batch_size = batch_size

    def train_dataloader(self):
        return torch.utils.data.DataLoader(self.sequences, self.batch_size)

    val_dataloader = train_dataloader


def time_steps(output_directory, settings):
    accumulation_steps = settings["batch_size"] // settings["micro_batch"]
    pauses = []
    get_lr = pretrain.get_lr

    def wait_and_get_lr(learning_rate, iteration, *args):
        if iteration % accumulation_steps == 0:
            pause_start = time.perf_counter()
            os.write(0, b".")
            os.read(0, 1)
            pauses.append((pause_start, time.perf_counter()))
        return get_lr(learning_rate, iteration, *args)

    def create_fused_optimizer(optimizer_name, parameters, **kwargs):
        """By default litgpt fuses AdamW only on a GPU."""
        return torch.optim.AdamW(parameters, fused=True)

    config = Config(
        block_size=settings["context"],
        n_layer=settings["layers"],
        n_head=settings["heads"],
        n_embd=settings["width"],
        intermediate_size=settings["intermediate_size"],
        padded_vocab_size=settings["vocab_size"],
        rotary_percentage=1.0,
        parallel_residual=False,
        bias=False,
        norm_class_name="RMSNorm",
        mlp_class_name="LLaMAMLP",
    )
    train_arguments = TrainArgs(
        save_interval=None,
        global_batch_size=settings["batch_size"],
        micro_batch_size=settings["micro_batch"],
        max_tokens=(settings["steps"] + 1) * settings["batch_size"] * settings["context"],
        max_norm=1.0,
        lr_warmup_steps=1,
        tie_embeddings=settings["tie_embeddings"],
    )
    # Speed does not depend on the token ids.
    sequences = torch.randint(settings["vocab_size"], (settings["batch_size"], settings["context"] + 1))
    with (
        mock.patch.object(pretrain, "get_lr", wait_and_get_lr),
        mock.patch.object(pretrain, "save_checkpoint"),
        mock.patch.object(pretrain, "validate"),
        mock.patch.object(pretrain, "instantiate_torch_optimizer", create_fused_optimizer),
    ):
        pretrain.setup(
            "llama",
            config,
            output_directory,
            "bf16-mixed" if settings["bf16"] else "32-true",
            data=TensorDataModule(sequences),
            train=train_arguments,
            eval=EvalArgs(interval=10**9, final_validation=False),
            devices=1,
            logger_name="csv",
        )
    return [step_end - step_start for (_, step_start), (step_end, _) in pairwise(pauses)]


def main():
    os.read(0, 1)
    result_path = Path(sys.argv[1])
    settings = json.loads(sys.argv[2])
    try:
        step_seconds = time_steps(result_path.with_suffix(""), settings)[settings["warmup_steps"] :]
    except torch.OutOfMemoryError:
        result_path.write_text(json.dumps({"error": "out of memory", "micro_batch": settings["micro_batch"]}))
        return
    if torch.cuda.is_available():
        peak_gib = torch.cuda.max_memory_allocated() / 2**30
    else:
        peak_gib = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    tokens_per_s = settings["batch_size"] * settings["context"] / statistics.median(step_seconds)
    result_path.write_text(
        json.dumps({"step_seconds": step_seconds, "peak_gib": peak_gib, "tokens_per_s": tokens_per_s})
    )


if __name__ == "__main__":
    main()
