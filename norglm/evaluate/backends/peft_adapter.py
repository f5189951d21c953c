"""Loads a PEFT adapter, and checks that it was trained on the given base model."""

import copy
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError

from norglm.config import input_version
from norglm.errors import UserError, build_load_error
from norglm.io import files
from norglm.io.hub import find_model_file, is_hub_id
from norglm.models import base_record, chat_tokens, multimodal, released
from norglm.models.base_model import BaseModelInfo
from norglm.models.loading import ModelSource
from norglm.models.path_resolution import ADAPTER_CONFIG_NAME, resolve_model_path

# These act inside the layers that they replace. Other types need `PeftModel.forward` and `PeftModel.generate`.
_LAYER_PEFT_TYPES = ("LORA", "ADALORA", "IA3", "LOHA", "LOKR", "OFT", "VERA")
_WRAPPER_OPTIONS = ("alora_invocation_tokens", "layer_replication", "arrow_config")


@dataclass(frozen=True)
class PeftAdapter:
    key: str
    """The recipe key that sets the adapter, for error messages."""
    location: str
    config: Any
    weights_path: Path
    loads_layers_only: bool

    @classmethod
    def from_location(cls, key: str, location: str) -> Self:
        from peft import PeftConfig  # It takes seconds to import.

        resolved_location = resolve_model_path(location, key, is_adapter=True)
        config_path = find_model_file(resolved_location, ADAPTER_CONFIG_NAME)
        weights_path = find_model_file(resolved_location, "adapter_model.safetensors")
        weights_path = weights_path or find_model_file(resolved_location, "adapter_model.bin")
        if not (config_path and weights_path):
            raise build_load_error(key, resolved_location, "it has no adapter")
        try:
            config = PeftConfig.from_pretrained(str(config_path.parent))
        except (ValueError, TypeError, KeyError) as error:
            raise build_load_error(key, resolved_location, error) from None
        if config.is_prompt_learning:
            raise UserError(
                f"{key}: {location} is a prompt-learning adapter. Use an adapter of the model's layers, such as LoRA."
            )
        config.base_model_name_or_path = released.get_base_id(resolved_location, config.base_model_name_or_path or "/")
        return cls(key, resolved_location, config, weights_path, input_version.get_rules().loads_adapter_layers_only)

    @property
    def has_classification_head(self) -> bool:
        return bool(self.config.task_type == "SEQ_CLS")

    @property
    def needs_wrapper(self) -> bool:
        """Whether the adapted model must be called through `PeftModel`."""
        has_wrapper_option = any(getattr(self.config, name, None) for name in _WRAPPER_OPTIONS)
        return not self.loads_layers_only and (has_wrapper_option or self.config.peft_type not in _LAYER_PEFT_TYPES)

    @property
    def fingerprint(self) -> str:
        config_path = self.weights_path.with_name(ADAPTER_CONFIG_NAME)
        return files.hash_values(files.hash_file(self.weights_path), files.hash_file(config_path))

    def resolve_base_source(self) -> ModelSource:
        """Return the base model that the adapter's configuration names."""
        try:
            base_location = resolve_model_path(self.config.base_model_name_or_path)
            return ModelSource(base_location, self.key).pin_revision(self.config.revision)
        except UserError as error:
            raise UserError(
                f"{self.key}: the base model of {self.location} cannot be loaded ({error}) "
                "Set model= to the base model, and tasks.NAME.adapter= to the adapter."
            ) from None

    def apply_tokenizer(self, base_model: BaseModelInfo) -> BaseModelInfo:
        """Return `base_model` with the adapter's tokenizer, if the adapter has one."""
        if self.loads_layers_only or not find_model_file(self.location, "tokenizer_config.json"):
            return base_model
        return replace(base_model, tokenizer=ModelSource(self.location, self.key).load_tokenizer(base_model.config))

    def check_base_model(self, base_model: BaseModelInfo, class_names: Sequence[str]) -> None:
        """Reject a mismatched base without loading weights. One with equal shapes would silently give wrong outputs."""
        source = base_model.source
        has_same_weights = base_record.matches_base(self.location, source)  # None if no hash was recorded.
        if not has_same_weights and self._names_other_base(base_model):
            raise UserError(
                f"{self.key}: {self.location} was trained on {self.config.base_model_name_or_path}, "
                f"and not on {source.location}."
            )
        with torch.device("meta"):
            meta_model = base_model.build_meta_model(class_names)
            self.apply_to_model(meta_model)
        if has_same_weights is False:
            raise UserError(
                f"{self.key}: {self.location} was trained on other weights than {source.location} has now. "
                "Restore that base model, or evaluate the run's merged model/ directory."
            )
        tokenizer = base_model.tokenizer
        if tokenizer.name_or_path == self.location and len(tokenizer) > len(source.load_tokenizer()):
            replace(base_model, config=meta_model.config).check_token_id(len(tokenizer) - 1)

    def apply_to_model(self, model: Any) -> Any:
        """Return the adapted model. The adapter is not merged, because merging in bf16 would round its update."""
        from peft import get_peft_model, load_peft_weights, set_peft_model_state_dict
        from peft.tuners.trainable_tokens import TrainableTokensLayer

        try:
            with warnings.catch_warnings(action="ignore"):  # peft warns about meta tensors and the base model's name.
                weights = load_peft_weights(str(self.weights_path.parent), "cpu")
                weights = {multimodal.get_text_adapter_name(name): weight for name, weight in weights.items()}
                _resize_embeddings(model, weights)
                _extend_to_trainable_tokens(model, self.config)
                peft_model = get_peft_model(model, copy.deepcopy(self.config), autocast_adapter_dtype=False)
                load_result: Any = set_peft_model_state_dict(peft_model, weights)
            # With resized embeddings, peft saves a second copy of each of `modules_to_save` that it never loads.
            unexpected_keys = [name for name in load_result.unexpected_keys if ".modules_to_save." not in name]
            parameters = dict(peft_model.named_parameters())  # A tied parameter is stored under its first name only.
            missing_keys = [name for name in load_result.missing_keys if ".default" in name and name in parameters]
            if mismatched_keys := unexpected_keys + missing_keys:
                raise ValueError(f"they differ in {mismatched_keys[0]}")
        except (ValueError, RuntimeError, KeyError, SafetensorError) as error:
            cause = " ".join(str(error).split())[:300]
            raise UserError(
                f"{self.key}: {self.location} is incompatible with {model.name_or_path} ({cause})."
            ) from None
        for module in model.modules():
            if isinstance(module, TrainableTokensLayer):
                module.merge()  # This is exact, and saves a copy of the embedding matrix in each decoding step.
        peft_model.eval()
        return peft_model if self.needs_wrapper else model

    def _names_other_base(self, base_model: BaseModelInfo) -> bool:
        """Return whether the adapter's configuration provably names a model other than `base_model`."""
        expected_location = self.config.base_model_name_or_path
        if Path(expected_location, "config.json").is_file():
            # A hub model's fingerprint is its commit, which is also the name of its directory in the cache.
            expected_fingerprints = (ModelSource(expected_location).compute_fingerprint(), Path(expected_location).name)
            return base_model.fingerprint not in expected_fingerprints
        # A directory may be a copy of a hub model, and nothing is known about a path that no longer exists.
        source = base_model.source
        are_hub_models = is_hub_id(expected_location) and not source.is_directory
        return bool(are_hub_models and expected_location.casefold() != source.location.casefold())


def _resize_embeddings(model: Any, adapter_weights: dict[str, torch.Tensor]) -> None:
    """Resize the embeddings for an adapter that extends the vocabulary, and so stores the whole embedding matrix."""
    embeddings = model.get_input_embeddings()
    module_name = next(name for name, module in model.named_modules() if module is embeddings)
    pattern = rf"base_model\.model\.{re.escape(module_name)}(\.token_adapter)?(\.base_layer)?\.weight"
    for name, weight in adapter_weights.items():
        if re.fullmatch(pattern, name) and len(weight) != model.config.vocab_size:
            model.resize_token_embeddings(len(weight), mean_resizing=False)


def _extend_to_trainable_tokens(model: Any, config: Any) -> None:
    """Add rows for the new tokens of an adapter that stores only their embeddings."""
    indices = getattr(config, "trainable_token_indices", None) or []
    for token_ids in indices.values() if isinstance(indices, dict) else [indices]:
        chat_tokens.extend_embeddings(model, max(token_ids, default=0) + 1)


def is_adapter(location: str) -> bool:
    expanded_path = Path(location).expanduser()
    can_exist = expanded_path.is_dir() or is_hub_id(location)
    return can_exist and find_model_file(str(expanded_path), ADAPTER_CONFIG_NAME) is not None
