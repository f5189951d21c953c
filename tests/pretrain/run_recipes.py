"""A script for a launcher: pretrains once for each list of overrides in a JSON file.

A run of a single step also records that step's collectives, in `collectives.json` in its directory.
"""

import json
import sys
from contextlib import nullcontext
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from norglm.config.loader import load_config
from norglm.pretrain.config import PretrainRecipe
from norglm.pretrain.stage import run_pretraining
from tests.pretrain.support import wrap_train_step


class CollectiveRecorder(TorchDispatchMode):
    """Records every collective, whichever library calls it, and every embedding lookup and its backward."""

    def __init__(self):
        super().__init__()
        self.events = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if operator.namespace == "c10d" or name in ("embedding", "embedding_dense_backward"):
            byte_count = max(leaf.nbytes for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor))
            self.events.append((name, byte_count))
        return operator(*args, **kwargs or {})


def record_collectives(train_step, trainer, step):
    with CollectiveRecorder() as recorder:
        loss = train_step(trainer, step)
    if trainer.job.distributed.is_main_process:
        (trainer.job.run_directory / "collectives.json").write_text(json.dumps(recorder.events))
    return loss


if __name__ == "__main__":
    for overrides in json.loads(Path(sys.argv[-1]).read_text()):
        recipe = load_config(PretrainRecipe, "norgpt-tiny", overrides)
        with wrap_train_step(record_collectives) if recipe.total_steps == 1 else nullcontext():
            run_pretraining(recipe)
