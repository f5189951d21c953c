"""The class behind `lm_eval --model norglm`. `site_hooks/` registers it, and so does importing this module."""

import tempfile
from typing import Any

import lm_eval.models  # noqa: F401  # The harness registers its own models only if the registry is empty.
import torch
from lm_eval.api.registry import register_model

from norglm.distributed.context import DistributedContext
from norglm.distributed.device import detect_device
from norglm.distributed.job import Job
from norglm.errors import UserError
from norglm.evaluate.noreval.config import NorevalRecipe
from norglm.evaluate.noreval.model import inspect_model
from norglm.harness.backend import HarnessBackend

_PRECISIONS = {"auto": "auto", "bfloat16": "bf16", "float32": "fp32"}


@register_model("norglm")
class NorglmLM(HarnessBackend):
    """`pretrained` and `step` are as `model` and `step` in a recipe. Batches are sized by tokens, not `batch_size`."""

    def __init__(
        self,
        pretrained: str,
        step: int | None = None,
        dtype: str = "auto",
        max_length: int | None = None,
        seed: int = 0,
        device: str | None = None,
        batch_size: Any = None,
        max_batch_size: Any = None,
    ) -> None:
        if dtype not in _PRECISIONS:
            raise UserError(f"dtype is {dtype}, and should be one of {', '.join(_PRECISIONS)}.")
        distributed = DistributedContext.from_environment()
        if distributed.world_size > 1:
            raise UserError("`lm_eval --model norglm` runs on one process. Use `norglm evaluate noreval` for several.")
        # The harness passes cuda:0 by default, also where there is no GPU.
        if torch.cuda.is_available() and device not in (None, "cuda", str(distributed.device)):
            raise UserError(f"device is {device}, and norglm uses {distributed.device}. Set CUDA_VISIBLE_DEVICES.")
        with tempfile.TemporaryDirectory() as output_directory:  # An empty one has no earlier run to resume.
            settings = {"model": str(pretrained), "step": step, "precision": _PRECISIONS[dtype]}
            recipe = NorevalRecipe.model_validate(settings | {"out": output_directory})
            model = inspect_model(Job(recipe, detect_device(distributed), distributed), recipe.model, recipe.step)
        super().__init__(
            model.load_model(),
            model.base_model.tokenizer,
            eos_token_ids=model.eos_token_ids,
            max_length=max_length,
            max_cache_tokens=model.compute_max_cache_tokens(),
            seed=seed,
        )
