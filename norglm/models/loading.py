"""Loads configs, tokenizers and models from a directory or the Hugging Face Hub."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import transformers
import xxhash
from huggingface_hub import snapshot_download
from safetensors import SafetensorError
from transformers import AutoConfig, BertConfig, PreTrainedConfig, PreTrainedTokenizerBase
from transformers.modeling_utils import load_state_dict
from transformers.utils.hub import cached_file

from norglm.errors import UserError, build_load_error
from norglm.io.hub import find_model_file
from norglm.models import multimodal
from norglm.models.factory import build_empty_model
from norglm.tokenizer.loading import load_tokenizer

_WEIGHT_FILE_PATTERNS = ("model*.safetensors", "pytorch_model*.bin")
_HASH_SAMPLE_COUNT = 64
_HASH_SAMPLE_BYTES = 1 << 16
_MIN_CAPITALIZED_RATIO = 0.05


class RemoteCodeError(UserError):
    """The model can only be loaded with `trust_remote_code=True`."""


@dataclass(frozen=True)
class ModelSource:
    location: str
    """A directory or a hub id."""
    key: str | None = "model"
    """The recipe key of `location`, for error messages."""
    commit: str | None = None
    allows_remote_code: bool = False

    @property
    def is_directory(self) -> bool:
        return Path(self.location).is_dir()

    def pin_revision(self, commit: str | None = None) -> Self:
        """Return a source that always has the same files: an absolute path, or a hub model at `commit`.

        The default is the latest commit.
        """
        if self.is_directory:
            return replace(self, location=str(Path(self.location).resolve()))
        with self.translate_errors():
            return replace(self, commit=commit or Path(cached_file(self.location, "config.json") or "").parent.name)

    def compute_fingerprint(self) -> str:
        """Return the pinned commit, or for a directory a hash of samples from its weight files."""
        return self.commit or _hash_samples(list_weight_files(self.location))

    def hash_weights(self) -> str:
        """Return a hash that a downloaded hub model shares with its copies and with commits of the same weights."""
        paths = self._list_local_weight_files()
        return _hash_samples([path for path in paths if path.suffix == ".safetensors"] or paths)

    def find_file(self, name: str) -> Path | None:
        """Return the file at the pinned commit, downloaded if necessary, or None if the model has none."""
        return find_model_file(self.location, name, self.commit)

    def download_weights(self) -> None:
        """Download the weights to the hub's cache, where a node without network access finds them."""
        with self.translate_errors():
            for pattern in _WEIGHT_FILE_PATTERNS:
                directory = self.location
                if not self.is_directory:
                    patterns = [pattern, "*config.json", "*.index.json"]
                    directory = snapshot_download(self.location, revision=self.commit, allow_patterns=patterns)
                if list_weight_files(directory):
                    return
            raise OSError("it has no weights")

    def load_config(self) -> PreTrainedConfig:
        """Return the config, with `tie_word_embeddings` corrected if the weight files on disk contradict it."""
        config = self._read_config()
        if _is_tied_causal_model(config) and self._stores_separate_output_weight(config):
            config.tie_word_embeddings = False  # transformers also keeps both matrices, whatever the config says.
        return config

    def load_tokenizer(self, config: PreTrainedConfig | None = None) -> PreTrainedTokenizerBase:
        """Return the tokenizer. Pass the base model's `config` for an adapter, which has none."""
        options = self._hub_options | {"config": config or self._read_config()}
        with self.translate_errors():
            tokenizer = load_tokenizer(self.location, **options)
            if _lowercases_cased_vocabulary(tokenizer):
                tokenizer = load_tokenizer(self.location, do_lower_case=False, **options)
            # Without tokenizer files, transformers returns an empty tokenizer and raises no error.
            if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
                raise OSError("it has no tokenizer files")
        return tokenizer

    def load_model(self, auto_class: Any, **options: Any) -> Any:
        """Return the result of `auto_class.from_pretrained` with `options`: of a multimodal model, its text model."""
        options = {"config": options.get("config") or self._read_config()} | options
        if options["config"].model_type == "gemma2" and not options.get("attn_implementation"):
            options["attn_implementation"] = "eager"  # In transformers 5.17 the default, SDPA, ignores the soft cap.
        returns_loading_info = options.pop("output_loading_info", False)
        is_multimodal = self.is_multimodal()
        if is_multimodal:
            options["key_mapping"] = multimodal.TEXT_KEY_MAPPING
        verbosity = transformers.logging.get_verbosity()
        if returns_loading_info or is_multimodal:  # The missing weights are then checked, by the caller or below.
            transformers.logging.set_verbosity_error()
        try:
            with self.translate_errors():
                # On a GPU transformers would otherwise download kernels from the hub and run them.
                model, loading_info = auto_class.from_pretrained(
                    self.location, use_kernels=False, output_loading_info=True, **self._hub_options, **options
                )
        finally:
            transformers.logging.set_verbosity(verbosity)
        _correct_tied_config(model)
        if is_multimodal:
            model._weight_conversions = None  # Otherwise `save_pretrained` would restore the multimodal names.
            if loading_info["missing_keys"] and not returns_loading_info:
                raise build_load_error(self.key, self.location, f"it has no {min(loading_info['missing_keys'])}")
        return (model, loading_info) if returns_loading_info else model

    def is_multimodal(self) -> bool:
        """Return whether the files have a text model inside another model. The `load_` methods return the former."""
        return hasattr(self.read_stored_config(), "text_config")

    @contextmanager
    def translate_errors(self) -> Iterator[None]:
        """Convert the errors of transformers and the hub to `UserError`."""
        transformers.logging.disable_progress_bar()
        try:
            yield
        except (OSError, ValueError, SafetensorError) as error:
            if "trust_remote_code" in str(error):
                raise RemoteCodeError(f"{self.location} requires remote code, which norglm does not run.") from None
            raise build_load_error(self.key, self.location, error) from None

    @property
    def _hub_options(self) -> dict[str, Any]:
        return {"revision": self.commit or "main", "trust_remote_code": self.allows_remote_code}

    def _read_config(self) -> PreTrainedConfig:
        config = self.read_stored_config()
        text_config = multimodal.extract_text_config(config) if hasattr(config, "text_config") else config
        description = f"{self.key or 'model'}: {self.location}"
        if any(getattr(candidate, "quantization_config", None) for candidate in (config, text_config)):
            raise UserError(f"{description} is quantized. Use an unquantized model.")
        if text_config is None:
            raise UserError(
                f"{description} is a multimodal {config.model_type}, whose text model transformers cannot load as a "
                "causal language model. Use a text model."
            )
        return text_config

    def read_stored_config(self) -> PreTrainedConfig:
        """Return the config as it is stored, which may be multimodal."""
        with self.translate_errors():
            config_dict, _ = PreTrainedConfig.get_config_dict(self.location, revision=self.commit)
            # Google's original BERT format, in which NorBERT is published.
            if "model_type" not in config_dict and "type_vocab_size" in config_dict:
                return BertConfig.from_dict(config_dict)
            config: PreTrainedConfig = AutoConfig.from_pretrained(self.location, **self._hub_options)
        return config

    def _list_local_weight_files(self) -> list[Path]:
        """Return the weight files in the directory or in the hub's cache, without downloading any."""
        config_path = self.find_file("config.json") or Path(self.location, "config.json")
        return list_weight_files(str(config_path.parent))

    def _stores_separate_output_weight(self, config: PreTrainedConfig) -> bool:
        """Return whether the matrices that `config` ties differ in the weight files."""
        with torch.device("meta"):
            model = build_empty_model(config, torch.float32)
        tied_weight = model.get_input_embeddings().weight
        tied_names = {name for name, weight in model.named_parameters(remove_duplicate=False) if weight is tied_weight}
        matrices = []
        for path in self._list_local_weight_files():
            with self.translate_errors():
                tensors = load_state_dict(path)  # It is memory-mapped, so only the compared matrices are read.
            for stored_name, tensor in tensors.items():
                name = multimodal.get_text_name(stored_name)
                if name in tied_names or f"{model.base_model_prefix}.{name}" in tied_names:
                    matrices.append(tensor)
        return any(not torch.equal(matrix, matrices[0]) for matrix in matrices[1:])


def is_encoder(config: PreTrainedConfig) -> bool:
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)


def get_encoder_max_length(config: PreTrainedConfig, tokenizer: PreTrainedTokenizerBase, max_length: int) -> int:
    """Limit `max_length` by the config and by the tokenizer, since RoBERTa reserves two positions for padding."""
    position_count = getattr(config, "max_position_embeddings", None) or max_length
    return int(min(max_length, position_count, tokenizer.model_max_length))


def is_classifier(config: PreTrainedConfig) -> bool:
    return any("SequenceClassification" in name for name in config.architectures or ())


def get_start_token_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """Return the id that precedes a text without context: BOS, or EOS if the tokenizer has no BOS."""
    return int(tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id)


def list_weight_files(directory: str) -> list[Path]:
    return sorted(path for pattern in _WEIGHT_FILE_PATTERNS for path in Path(directory).glob(pattern))


def _is_tied_causal_model(config: PreTrainedConfig) -> bool:
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING and not config.is_encoder_decoder
    return bool(getattr(config, "tie_word_embeddings", False)) and is_causal and not is_encoder(config)


def _correct_tied_config(model: Any) -> None:
    """Apply the correction of `load_config` to a hub model whose weights were only downloaded by loading it.

    Otherwise the next `tie_weights` would discard the output layer.
    """
    output_layer = model.get_output_embeddings() if _is_tied_causal_model(model.config) else None
    if output_layer is not None and output_layer.weight is not model.get_input_embeddings().weight:
        model.config.tie_word_embeddings = False


def _hash_samples(paths: list[Path]) -> str:
    """Hash evenly spaced samples of the files. That is sufficient, since training changes weights everywhere."""
    digest = xxhash.xxh3_128()
    for path in paths:
        with path.open("rb") as file:
            for index in range(_HASH_SAMPLE_COUNT):
                file.seek(index * path.stat().st_size // _HASH_SAMPLE_COUNT)
                digest.update(file.read(_HASH_SAMPLE_BYTES))
    return digest.hexdigest()


def _lowercases_cased_vocabulary(tokenizer: PreTrainedTokenizerBase) -> bool:
    """Detect a vocab.txt without a tokenizer config, for which BERT's tokenizer lowercases and turns å into a."""
    normalizer = tokenizer.backend_tokenizer.normalizer if tokenizer.is_fast else None
    if not getattr(normalizer, "lowercase", False):
        return False
    return sum(token[:1].isupper() for token in tokenizer.get_vocab()) > _MIN_CAPITALIZED_RATIO * len(tokenizer)
