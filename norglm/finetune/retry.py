"""Prepares a retry with smaller micro-batches after the first step of a launch runs out of memory.

A retry loads the model again, so its result equals that of a run that started with the smaller size.
"""

import gc
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from norglm.distributed.out_of_memory import SharedOutOfMemoryError
from norglm.errors import UserError
from norglm.finetune.job import FinetuneJob
from norglm.finetune.memory import MicroBatchPlan
from norglm.io.schemas import RunInfo
from norglm.run.progress import log_info


def train_with_retries[JobType: FinetuneJob, T](job: JobType, train_model: Callable[[JobType], T]) -> T:
    """Return `train_model(job)`, halving the job's micro-batch size while that raises `SharedOutOfMemoryError`."""
    while True:
        try:
            return train_model(job)
        except SharedOutOfMemoryError as error:
            check_can_retry(job, error)
        job = halve_micro_batch(job)


def check_can_retry(job: FinetuneJob, error: SharedOutOfMemoryError) -> None:
    """Raise `UserError` if the micro-batch size cannot be reduced."""
    plan = job.micro_batch_plan
    if plan.micro_batch_size == 1:
        remedy = "" if plan.activation_checkpointing else "activation_checkpointing=true, "
        raise UserError(
            f"The first step ran out of memory with a micro-batch of 1. Try {remedy}a smaller task.max_tokens "
            f"or a device with more free memory. {error}"
        ) from None


def halve_micro_batch[JobType: FinetuneJob](job: JobType) -> JobType:
    """Free the memory of the failed step, and return `job` with half the micro-batch size.

    Every rank calls this, outside the `except` block: inside it, the traceback still references the model.
    """
    gc.collect()  # The traceback's reference cycles keep the model and its activations alive.
    gc.collect()  # Under ZeRO 3 the model survives the first collection.
    torch.cuda.empty_cache()
    plan = job.micro_batch_plan
    local_batch_size = math.ceil(job.recipe.train.batch_size / job.distributed.world_size)
    max_micro_batch_size = math.ceil(plan.micro_batch_size / 2)
    smaller_plan = MicroBatchPlan.split_batch(local_batch_size, max_micro_batch_size, plan.activation_checkpointing)
    job = replace(job, micro_batch_plan=smaller_plan)
    job.distributed.run_on_main_process(_record_micro_batch_size, job)
    return job


def _record_micro_batch_size(job: FinetuneJob) -> None:
    micro_batch_size = job.micro_batch_plan.micro_batch_size
    log_info(f"The first step ran out of memory. Restarting it with a micro-batch of {micro_batch_size}.")
    run_info = RunInfo.read(job.run_directory / "run.json")
    run_info.hardware["micro_batch"] = micro_batch_size
    run_info.write(job.run_directory / "run.json")
