"""Opens a model, an adapter or pretraining checkpoints as a `CausalModel`, without holding its weights in memory."""

import copy
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict

from norglm.errors import UserError
from norglm.evaluate.backends.peft_adapter import PeftAdapter
from norglm.export.gguf_file import CausalModel
from norglm.models import multimodal
from norglm.models.base_model import BaseModelInfo
from norglm.models.generation_assets import find_eos_token_ids
from norglm.models.loading import ModelSource, list_weight_files
from norglm.models.path_resolution import resolve_model_path
from norglm.pretrain.run_options import ASSETS_DIRECTORY
from norglm.tasks.config import SavedTask
from norglm.training.checkpoint.averaging import CheckpointMean


def open_model(directory: Path) -> CausalModel:
    source = ModelSource(str(directory), key=None)
    # GPT-2 was published without the prefix `transformer.`, so names are compared without it.
    locations: dict[str, tuple[Path, str]] = {}
    with source.translate_errors():
        for path in list_weight_files(str(directory)):  # safetensors files come first.
            for stored_name in load_state_dict(path, map_location="meta"):
                name = multimodal.get_text_name(stored_name).removeprefix("transformer.")
                locations.setdefault(name, (path, stored_name))

    def read_weight(name: str) -> torch.Tensor:
        if not (location := locations.get(name.removeprefix("transformer."))):
            raise UserError(f"{directory} has no weights for {name}. Use a complete language model.")
        with source.translate_errors():
            return _read_stored_tensor(*location)

    return _build_model(source, read_weight)


def _read_stored_tensor(path: Path, name: str) -> torch.Tensor:
    """Map the file again for each tensor, so that the pages of earlier tensors do not stay resident."""
    if path.suffix != ".safetensors":
        return load_state_dict(path)[name]
    with safe_open(path, "pt") as file:
        tensor: torch.Tensor = file.get_tensor(name)
    return tensor


def open_pretraining_checkpoints(run_directory: Path, steps: list[int]) -> CausalModel:
    source = ModelSource(str(run_directory / ASSETS_DIRECTORY), key=None)
    return _build_model(source, CheckpointMean(run_directory, steps).read_weight)


def _build_model(source: ModelSource, read_weight: Callable[[str], torch.Tensor]) -> CausalModel:
    config = source.load_config()
    tokenizer = source.load_tokenizer()
    return CausalModel(source.location, config, tokenizer, find_eos_token_ids(source, config, tokenizer), read_weight)


def open_adapter(directory: Path, base_location: str | None) -> CausalModel:
    """Return the adapter merged into `base_location`, by default the base model that it names."""
    adapter = PeftAdapter.from_location("adapter", str(directory))
    if adapter.has_classification_head or adapter.needs_wrapper:
        raise UserError(f"{directory} cannot be exported as GGUF: it does not merge into a causal language model.")
    if base_location:
        source = ModelSource(resolve_model_path(base_location), key=None).pin_revision()
    else:
        try:
            source = adapter.resolve_base_source()
        except UserError:
            raise UserError(
                f"The base model of {directory} ({adapter.config.base_model_name_or_path}) cannot be loaded. "
                "Pass its directory or hub id as --base-model."
            ) from None
    source.download_weights()
    base_model = BaseModelInfo(source, source.load_config(), source.load_tokenizer(), source.compute_fingerprint())
    base_model = adapter.apply_tokenizer(base_model)
    adapter.check_base_model(base_model, class_names=())
    if (saved_task := SavedTask.from_model(str(directory))) and saved_task.task.uses_chat_template:
        base_model = base_model.prepare_for_chat()  # An adapter has no generation config with the end-of-turn token.
    model, _ = base_model.load_model(class_names=(), dtype="auto")  # In their stored dtype, weights are memory-mapped.
    read_weight = partial(_read_merged_weight, adapter.apply_to_model(model))
    if model.config.tie_word_embeddings:  # An adapter may change only one of the two matrices.
        input_name = next(name for name, module in model.named_modules() if module is model.get_input_embeddings())
        is_tied = torch.equal(read_weight(f"{input_name}.weight"), read_weight("lm_head.weight"))
        model.config.tie_word_embeddings = is_tied
    return CausalModel(str(directory), model.config, base_model.tokenizer, base_model.eos_token_ids, read_weight)


@torch.no_grad()
def _read_merged_weight(model: Any, name: str) -> torch.Tensor:
    """Merge a copy of the module that owns the parameter `name`, in fp32."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils.other import AuxiliaryTrainingWrapper

    module_name, _, parameter_name = name.rpartition(".")
    module: Any = model.get_submodule(module_name)
    if isinstance(module, AuxiliaryTrainingWrapper):
        module = copy.deepcopy(module).float()
        with warnings.catch_warnings(action="ignore"):  # Trainable tokens are already merged, and peft says so.
            module = module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    elif isinstance(module, BaseTunerLayer):
        module = copy.deepcopy(module)
        module.float().merge()
        module = module.get_base_layer()
    weight: torch.Tensor = getattr(module, parameter_name)
    return weight.detach()
