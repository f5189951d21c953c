"""Selects the layers to adapt, and attaches LoRA adapters to them with peft."""

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraLayer, ParamWrapper
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING as ATTENTION_TARGETS
from peft.utils.other import TrainableTokensWrapper
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from norglm.errors import UserError
from norglm.finetune.config import FinetuneRecipe
from norglm.models.factory import get_blocks
from norglm.training.checkpoint.format import CheckpointReader
from norglm.training.checkpoint.paths import get_checkpoint_directory, list_checkpoint_steps
from norglm.training.deepspeed_adapter import get_unsharded_shape


def attach_adapter(
    model: PreTrainedModel,
    recipe: FinetuneRecipe,
    new_parameter_names: Collection[str] = (),
    adapter_in_fp32: bool = False,
    revision: str | None = None,
    trainable_token_ids: Sequence[int] = (),
) -> Any:
    """Return `model` wrapped in a `PeftModel`, or unchanged with `method=full`.

    `new_parameter_names` are the parameters that the base model has no weights for. Their modules are trained in full
    and saved with the adapter. `revision` is the base model's hub commit, which the adapter's config records.
    The input and output embeddings of `trainable_token_ids` are trained too.
    """
    if recipe.method == "full":
        return model
    modules, parameters = _find_targets(model, recipe)
    if parameters and recipe.zero.stage == 3:
        raise UserError(
            f"lora.targets includes {parameters[0]}, a parameter that LoRA cannot adapt with zero.stage=3. "
            "Use zero.stage=2, or lora.targets=attention."
        )
    if trainable_token_ids and recipe.zero.stage == 3:
        raise UserError(
            f"{recipe.model} needs new embeddings for its chat template, which LoRA cannot train with zero.stage=3. "
            "Use zero.stage=2, or method=full."
        )
    new_modules = {"pooler" if ".pooler." in name else name.partition(".")[0] for name in new_parameter_names}
    lora_config = LoraConfig(
        task_type="CAUSAL_LM" if model.can_generate() else "SEQ_CLS",
        r=recipe.lora.rank,
        lora_alpha=recipe.lora.alpha,
        lora_dropout=0.0 if parameters else recipe.lora.dropout,  # peft rejects dropout on a parameter.
        target_modules=modules,
        target_parameters=parameters or None,
        fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
        modules_to_save=sorted(new_modules) or None,
        trainable_token_indices=_map_trainable_tokens(model, list(trainable_token_ids)),
    )
    try:
        peft_model = get_peft_model(model, lora_config, autocast_adapter_dtype=adapter_in_fp32, revision=revision)
    except ValueError as error:
        raise UserError(f"lora.targets: peft cannot adapt these on a {model.config.model_type} ({error}).") from None
    if parameters and recipe.lora.dropout:  # Restore dropout on the adapted modules.
        for layer in find_layers(model):
            if isinstance(layer, LoraLayer) and not isinstance(layer, ParamWrapper):
                layer.lora_dropout["default"] = nn.Dropout(recipe.lora.dropout)
    if isinstance(output_layer := model.get_output_embeddings(), TrainableTokensWrapper):
        # The fused losses read the bias, which peft does not expose. `setattr` would register it a second time.
        vars(output_layer)["bias"] = output_layer.original_module.bias
    assert not isinstance(model.get_output_embeddings(), BaseTunerLayer)
    return peft_model


def find_layers(model: nn.Module) -> list[BaseTunerLayer]:
    return [module for module in model.modules() if isinstance(module, BaseTunerLayer)]


@contextmanager
def disable_layers(layers: Sequence[BaseTunerLayer]) -> Iterator[None]:
    """Compute with the base weights alone. peft's `disable_adapter` walks through all modules several times."""
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)


def strip_peft_prefix(name: str) -> str:
    """Return the name that a `PeftModel`'s parameter has in the unwrapped model."""
    return name.removeprefix("base_model.model.").replace(".modules_to_save.default", "")


def _map_trainable_tokens(model: Any, token_ids: list[int]) -> dict[str, list[int]] | None:
    """Return `token_ids` for each embedding layer, by name. peft itself extends them to a tied output layer."""
    if not (token_ids and model.can_generate()):
        return None
    layers = [model.get_input_embeddings()]
    layers += [] if model.config.tie_word_embeddings else [model.get_output_embeddings()]
    return {name: token_ids for name, module in model.named_modules() if module in layers}


def _find_targets(model: PreTrainedModel, recipe: FinetuneRecipe) -> tuple[list[str], list[str]]:
    """Return the names within a block of the modules to adapt, and of the parameters."""
    targets = recipe.lora.targets
    blocks = get_blocks(model)
    modules = _strip_block_indices(
        name for name, module in blocks.named_modules() if isinstance(module, nn.Linear | Conv1D)
    )
    parameters = _strip_block_indices(_find_expert_parameters(blocks))
    if targets == ["attention"]:
        default_targets = ATTENTION_TARGETS.get(model.config.model_type, [])
        attention_modules = [name for name in modules if re.search("attn|attention", name, re.IGNORECASE)]
        return _select_targets(default_targets, modules) or attention_modules or modules, []
    if targets == ["all"]:
        if parameters and _has_checkpoint_without_adapter(Path(recipe.out), parameters[0]):
            return modules, []  # Release 0.1.0 adapted only modules, and its checkpoints must stay loadable.
        return modules, parameters
    if unknown_targets := [target for target in targets if not _select_targets([target], modules + parameters)]:
        names = ", ".join(modules + parameters)
        raise UserError(f"lora.targets: {unknown_targets[0]} is not attention, all or any of: {names}.")
    return _select_targets(targets, modules), _select_targets(targets, parameters)


def _find_expert_parameters(blocks: nn.Module) -> Iterator[str]:
    """Yield the names of a mixture of experts' stacked 3-D weights and router weights, which are in no `nn.Linear`."""
    for module_name, module in blocks.named_modules():
        is_router = type(module).__name__.endswith(("Router", "Gate")) and not isinstance(module, nn.Linear)
        is_expert = "expert" in f"{module_name} {type(module).__name__}".lower()
        for name, parameter in module.named_parameters(module_name, recurse=False):
            dimension_count = len(get_unsharded_shape(parameter))
            if (dimension_count == 3 and is_expert) or (dimension_count == 2 and is_router):
                yield name


def _has_checkpoint_without_adapter(run_directory: Path, parameter_name: str) -> bool:
    """Return whether the run has a checkpoint, and the newest one has no LoRA weights for `parameter_name`.

    The input version cannot replace this check: a run of version 1 with no checkpoint yet adapts the parameter.
    """
    steps = list_checkpoint_steps(run_directory)
    if not steps:
        return False
    shards = CheckpointReader(get_checkpoint_directory(run_directory, steps[-1])).metadata.slices
    module_name = parameter_name.rpartition(".")[0]  # peft wraps the module that owns the parameter.
    return not any(f".{module_name}.lora_A." in shard.key for shard in shards)


def _strip_block_indices(names: Iterable[str]) -> list[str]:
    return sorted({name.partition(".")[2] for name in names})


def _select_targets(targets: Iterable[str], names: list[str]) -> list[str]:
    return [target for target in targets if any(f".{name}".endswith(f".{target}") for name in names)]
