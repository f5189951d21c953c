"""A local model: a run, a directory, a hub id or an adapter. It is checked on construction, and loaded on first use."""

import gc
from collections.abc import Sequence
from typing import Any, NamedTuple

from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForMaskedLM

from norglm.config import input_version
from norglm.distributed.job import Job
from norglm.errors import UserError
from norglm.evaluate.backends.peft_adapter import PeftAdapter, is_adapter
from norglm.hardware import GIB
from norglm.io import files
from norglm.models.base_model import BaseModelInfo
from norglm.models.factory import DTYPES, get_blocks
from norglm.models.loading import ModelSource, get_encoder_max_length, is_classifier, is_encoder
from norglm.models.path_resolution import resolve_model_path
from norglm.run.resume import get_pinned_commit
from norglm.tasks.config import SavedTask
from norglm.tokenizer.loading import compute_tokenizer_fingerprint

_DEFAULT_CONTEXT_LENGTH = 2048
_USABLE_MEMORY_FRACTION = 0.8
_CPU_MAX_CACHE_TOKENS = 2**14
_GPU_MAX_CACHE_TOKENS = 2**18


class ModelReference(NamedTuple):
    """The location of a model or an adapter, and the recipe key that sets it."""

    key: str
    location: str


class HuggingFaceModel:
    """`model` may itself refer to an adapter, whose configuration then names the base model."""

    def __init__(self, job: Job, model: ModelReference, adapter: ModelReference | None = None) -> None:
        self._job = job
        self._precision = job.recipe.resolve_precision(job.device)
        self._loaded_model: Any = None
        self.name = f"{model.location} with {adapter.location}" if adapter else model.location
        self.input_rules = input_version.get_rules()
        self.chunk_size = 256 if job.device.is_gpu else 64

        self.adapter = PeftAdapter.from_location(adapter.key, adapter.location) if adapter else None
        if not adapter and is_adapter(model.location):
            self.adapter = PeftAdapter.from_location(model.key, model.location)
            source = self.adapter.resolve_base_source()
        else:
            source = self._resolve_source(model)
        self.base_model = self._inspect_base_model(source)
        if self.adapter:
            self.base_model = self.adapter.apply_tokenizer(self.base_model)

        self.saved_task = SavedTask.from_model(self.adapter.location if self.adapter else source.location)
        if self.adapter and self.saved_task and self.saved_task.task.uses_chat_template:
            self.base_model = self.base_model.prepare_for_chat()  # An adapter has no generation config.
        self.eos_token_ids = self.input_rules.select_eos_token_ids(self.base_model.eos_token_ids)
        self.fingerprint = self._compute_fingerprint()
        self._check_memory()
        self._download_weights()

    @property
    def has_classification_head(self) -> bool:
        return self.adapter.has_classification_head if self.adapter else is_classifier(self.base_model.config)

    @property
    def uses_chat_template(self) -> bool:
        """Whether prompts are formatted in the chat template by default."""
        return not self.input_rules.ignores_chat_template and self.base_model.is_chat_model

    @property
    def context_length(self) -> int:
        config = self.base_model.config
        max_positions = getattr(config, "max_position_embeddings", None) or _DEFAULT_CONTEXT_LENGTH
        if is_encoder(config):
            return get_encoder_max_length(config, self.base_model.tokenizer, max_positions)
        return max_positions

    def load_model(self, class_names: Sequence[str] = ()) -> Any:
        """Return the cached model, loading it as a classifier for `class_names`, or else as a causal or masked LM."""
        if self._loaded_model is not None:
            return self._loaded_model
        dtype = DTYPES[self._precision]
        if is_encoder(self.base_model.config) and not class_names:
            model, loading_info = self.base_model.source.load_model(
                AutoModelForMaskedLM, dtype=dtype, output_loading_info=True
            )
            missing_keys = loading_info["missing_keys"]
        else:
            allow_packing = not (class_names or (self.adapter and self.adapter.needs_wrapper))
            model, missing_keys = self.base_model.load_optimized_model(
                class_names, allow_packing=allow_packing, dtype=dtype
            )
        if missing_keys and not (self.adapter and class_names):  # An adapter supplies the classification head.
            raise UserError(f"{self.name} has no weights for {min(missing_keys)}.")
        if self.adapter:
            model = self.adapter.apply_to_model(model)
        self._loaded_model = model.to(self._job.distributed.device)
        return self._loaded_model

    def unload_model(self) -> None:
        self._loaded_model = None
        gc.collect()

    def compute_max_cache_tokens(self) -> int:
        """Return the KV cache capacity. It ignores current free memory, so that every launch forms the same batches."""
        if not self._job.device.is_gpu:
            return _CPU_MAX_CACHE_TOKENS
        model = self.load_model()
        bytes_per_token = 2 * len(get_blocks(model)) * model.config.hidden_size * model.dtype.itemsize
        available_bytes = _USABLE_MEMORY_FRACTION * self._job.device.memory - model.get_memory_footprint()
        return int(min(available_bytes // bytes_per_token, _GPU_MAX_CACHE_TOKENS))

    def _resolve_source(self, model: ModelReference) -> ModelSource:
        source = ModelSource(resolve_model_path(model.location, model.key), model.key)
        return source.pin_revision(get_pinned_commit(self._job.recipe, model.key))

    def _inspect_base_model(self, source: ModelSource) -> BaseModelInfo:
        return BaseModelInfo(source, source.load_config(), source.load_tokenizer(), source.compute_fingerprint())

    def _download_weights(self) -> None:
        self.base_model.source.download_weights()

    def _compute_fingerprint(self) -> str:
        adapter_fingerprint = self.adapter.fingerprint if self.adapter else None
        weights_fingerprint = files.hash_values(self.base_model.fingerprint, adapter_fingerprint, self._precision)
        if self.input_rules.version == 1:
            return weights_fingerprint
        tokenizer_fingerprint = compute_tokenizer_fingerprint(self.base_model.tokenizer)
        return files.hash_values(weights_fingerprint, tokenizer_fingerprint, self.eos_token_ids)

    def _check_memory(self) -> None:
        device = self._job.device
        if not device.is_gpu or type(self.base_model.config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            return
        required_bytes = self.base_model.build_meta_model(()).num_parameters() * DTYPES[self._precision].itemsize
        if required_bytes > _USABLE_MEMORY_FRACTION * device.memory:
            raise UserError(
                f"{self.name} needs {required_bytes / GIB:.0f} GiB in {self._precision}, too much for {device.name}. "
                "Use precision=bf16, a larger GPU, or an endpoint that serves it on several GPUs."
            )
