"""Simulates a device with too little memory. As a script it fine-tunes once for each case in a JSON file."""

import dataclasses
import json
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from norglm.distributed.context import DistributedContext
from norglm.distributed.out_of_memory import share_out_of_memory
from norglm.finetune.stage import run_finetuning
from norglm.models import varlen_attention
from tests.finetune.support import load_finetune_recipe


@contextmanager
def limit_micro_batch(max_example_count, phase="forward"):
    """In training, attention raises in `phase` if its micro-batch has more than `max_example_count` examples."""
    build_segments = varlen_attention.build_segments
    compute_attention = varlen_attention.compute_attention
    example_counts = {}

    def build_and_count(trees, device):
        segments = build_segments(trees, device)
        example_counts[id(segments)] = len(trees)
        return segments

    def raise_error(*unused):
        raise torch.OutOfMemoryError("The simulated device is full.")

    def compute_within_limit(query, key, value, segments, *options):
        output = compute_attention(query, key, value, segments, *options)
        if output.requires_grad and example_counts[id(segments)] > max_example_count:
            if phase == "forward":
                raise_error()
            output.register_hook(raise_error)
        return output

    with mock.patch.multiple(varlen_attention, build_segments=build_and_count, compute_attention=compute_within_limit):
        yield


def guard_collectives(monkeypatch):
    """Run the first step under the dispatch mode that several ranks use."""

    def share_among_two_ranks(distributed):
        return share_out_of_memory(dataclasses.replace(distributed, world_size=2))

    monkeypatch.setattr("norglm.training.trainer.share_out_of_memory", share_among_two_ranks)


if __name__ == "__main__":
    for case in json.loads(Path(sys.argv[-1]).read_text()):
        with limit_micro_batch(case["limits"][DistributedContext.from_environment().rank], case["phase"]):
            run_finetuning(load_finetune_recipe(case["arguments"]))
        dist.barrier()
