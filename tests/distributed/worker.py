"""One of two ranks: python -m tests.distributed.worker CORPUS OUTPUT_DIRECTORY. It prints its observations as JSON."""

import json
import sys
import time
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from norglm.distributed import interconnect
from norglm.distributed.job import Job, open_run, set_up_process
from norglm.errors import UserError
from norglm.run.stop_controller import StopController
from tests.support import load_small_recipe

original_all_reduce = dist.all_reduce


def capture_error(function):
    try:
        function()
    except UserError as error:
        return str(error)


def inject_corruption(distributed, corrupt):
    """Apply `corrupt` to the result of each large all-reduce on rank 1, as a faulty network would."""

    def run_all_reduce(tensor, *arguments, **options):
        handle = original_all_reduce(tensor, *arguments, **options)
        if distributed.rank == 1 and tensor.nbytes >= 2 * 2**20:
            corrupt(tensor)
        return handle

    return mock.patch.object(dist, "all_reduce", run_all_reduce)


def raise_user_error():
    raise UserError("rank 0 failed")


def main(corpus, output_directory):
    recipe = load_small_recipe(corpus, output_directory / "healthy", "train.steps=1", "stop.timeout_minutes=47")
    device, distributed = set_up_process(recipe)
    with open_run(Job(recipe, device, distributed), StopController(Path(recipe.out), recipe.stop)):
        observations = {"is_deepspeed_imported_by_runtime": "deepspeed" in sys.modules}

    from norglm.pretrain.stage import run_pretraining

    run_pretraining(recipe)

    from deepspeed.utils import groups

    backend = groups._get_data_parallel_group()._get_backend(torch.device("cpu"))
    observations["deepspeed_timeout_seconds"] = backend.options._timeout.total_seconds()

    with inject_corruption(distributed, lambda tensor: tensor[5_000_000].add_(1)):
        observations["one_wrong_value"] = capture_error(
            lambda: run_pretraining(load_small_recipe(corpus, output_directory / "corrupt"))
        )
    for name, corrupt in {
        "nan": lambda tensor: tensor[-1].fill_(torch.nan),
        "misplaced_chunk": lambda tensor: tensor[:4096].copy_(tensor[4096:8192]),
    }.items():
        with inject_corruption(distributed, corrupt):
            observations[name] = capture_error(lambda: interconnect.check_all_reduce(distributed))

    with mock.patch.object(dist, "all_gather_object", side_effect=AssertionError):
        observations["broadcast_value"] = distributed.run_on_main_process(lambda: f"from rank {distributed.rank}")
        observations["broadcast_error"] = capture_error(lambda: distributed.run_on_main_process(raise_user_error))

    dist.set_timeout(timedelta(seconds=3))
    observations["slow_main_process_value"] = distributed.run_on_main_process(lambda: time.sleep(4) or "exported")
    print(json.dumps(observations))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
