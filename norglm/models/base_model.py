"""The base model of a task: its config and tokenizer are checked first, and its weights are loaded later.

`class_names` selects the head: none gives a causal language model, one a scalar score, and several a classifier.
"""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import torch
import transformers
from transformers import BitsAndBytesConfig, PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from norglm.errors import UserError
from norglm.models import attention, chat_tokens, factory, generation_assets, long_rope, packing, quantization
from norglm.models.chat_tokens import ChatTokens
from norglm.models.loading import ModelSource, get_encoder_max_length, is_encoder
from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.chat_template import install_chat_template
from norglm.tasks.config import Task

_DEFAULT_MAX_LENGTH = 2048
_GEMMA_4_TYPES = ("gemma4_text", "gemma4_unified_text")


@dataclass(frozen=True)
class BaseModelInfo:
    source: ModelSource
    config: PreTrainedConfig
    tokenizer: PreTrainedTokenizerBase
    fingerprint: str
    chat_tokens: ChatTokens = ChatTokens()  # noqa: RUF009 - A NamedTuple is immutable.

    @property
    def pad_token_id(self) -> int:
        """The config's id comes first, since a classifier uses it to find the end of a sequence."""
        candidates = (self.config.pad_token_id, self.tokenizer.pad_token_id, self.tokenizer.eos_token_id, 0)
        vocab_size = self.config.vocab_size
        return int(next(token_id for token_id in candidates if token_id is not None and 0 <= token_id < vocab_size))

    @cached_property
    def eos_token_ids(self) -> list[int]:
        configured_ids = generation_assets.find_eos_token_ids(self.source, self.config, self.tokenizer)
        return list(dict.fromkeys([*configured_ids, *self.chat_tokens.end_of_turn_ids]))

    @cached_property
    def is_chat_model(self) -> bool:
        return chat_tokens.is_chat_model(self.tokenizer, self.eos_token_ids)

    def prepare_for_chat(self) -> Self:
        """Return a copy with a chat template, norglm's if the model has none, that stops at its end-of-turn token."""
        if self.tokenizer.eos_token_id is None:
            raise UserError(f"model: the tokenizer of {self.source.location} has no EOS token. Set its eos_token.")
        tokenizer = self.tokenizer if self.tokenizer.chat_template else copy.deepcopy(self.tokenizer)
        new_ids = install_chat_template(tokenizer)
        end_of_turn_ids = ChatEncoder(tokenizer).end_of_turn_ids
        untrained_ids = new_ids
        if not (new_ids or self.is_chat_model):
            # Qwen's base models were trained with none of their template's tokens, such as <think> and <tool_call>.
            template = str(tokenizer.chat_template)
            template_ids = (token_id for token, token_id in tokenizer.get_added_vocab().items() if token in template)
            untrained_ids = sorted({*end_of_turn_ids, *template_ids}.intersection(range(self.config.vocab_size)))
        return replace(self, tokenizer=tokenizer, chat_tokens=ChatTokens(end_of_turn_ids, new_ids, untrained_ids))

    def build_padding_tokenizer(self) -> PreTrainedTokenizerBase:
        """Return a tokenizer that pads with `pad_token_id`. A trainer copies that id into the model's config."""
        tokenizer = copy.deepcopy(self.tokenizer)
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(self.pad_token_id)
        return tokenizer

    def apply_max_length[T: Task](self, task: T) -> T:
        """Return `task` with `max_tokens` set, after checking it against the model's maximum sequence length."""
        max_length = getattr(self.config, "max_position_embeddings", None) or task.max_tokens or _DEFAULT_MAX_LENGTH
        if is_encoder(self.config):
            max_length = get_encoder_max_length(self.config, self.tokenizer, max_length)
        if task.max_tokens and task.max_tokens > max_length:
            raise UserError(
                f"{task.key_prefix}max_tokens is {task.max_tokens:,}, but the model's maximum sequence length is "
                f"{max_length:,} tokens. Set it to that or less."
            )
        return task.model_copy(update={"max_tokens": task.max_tokens or min(max_length, _DEFAULT_MAX_LENGTH)})

    def check_token_id(self, max_token_id: int) -> None:
        """Raise `UserError` if the model has no embedding for `max_token_id`."""
        if max_token_id >= self.config.vocab_size and max_token_id not in self.chat_tokens.new_ids:
            token = self.tokenizer.convert_ids_to_tokens(max_token_id)
            raise UserError(
                f"model: the tokenizer of {self.source.location} maps {token} to the id {max_token_id:,}, "
                f"but the model has only {self.config.vocab_size:,} embeddings. Resize them."
            )

    def build_config(self, class_names: Sequence[str]) -> PreTrainedConfig:
        config = copy.deepcopy(self.config)
        if class_names:
            config.id2label = dict(enumerate(class_names))
            config.label2id = {name: index for index, name in enumerate(class_names)}
            config.problem_type = "single_label_classification" if len(class_names) > 1 else "regression"
            config.pad_token_id = self.pad_token_id
        return config

    def build_meta_model(self, class_names: Sequence[str]) -> PreTrainedModel:
        with torch.device("meta"):
            model_class = _select_model_class(self.config, class_names)
            build_model = getattr(model_class, "from_config", None) or model_class._from_config
            model: PreTrainedModel = build_model(self.build_config(class_names))
            chat_tokens.extend_embeddings(model, max(self.chat_tokens.new_ids, default=0) + 1)
        return model

    def load_optimized_model(
        self, class_names: Sequence[str], allow_packing: bool = True, **options: Any
    ) -> tuple[Any, set[str]]:
        """Call `load_model` without dropout, and with norglm's attention if the model supports packing.

        That attention ignores the padding mask, so pass `allow_packing=False` if the inputs rely on one.
        """
        config = factory.optimize_config(self.build_config(class_names))
        uses_packing = allow_packing and packing.can_pack(config)
        attn_implementation = attention.IMPLEMENTATION_NAME if uses_packing else None
        return self.load_model(class_names, config=config, attn_implementation=attn_implementation, **options)

    def load_model(
        self, class_names: Sequence[str], quantization_device: torch.device | None = None, **options: Any
    ) -> tuple[Any, set[str]]:
        """Return the model and the names of its newly initialized parameters.

        With a `quantization_device`, the model is loaded onto that device in 4 bits.
        """
        options = {"config": self.build_config(class_names)} | options
        if quantization_device:
            options["device_map"] = {"": quantization_device}
            options["quantization_config"] = self._build_quantization_config(class_names, options["dtype"])
        model, loading_info = self.source.load_model(
            _select_model_class(self.config, class_names),
            ignore_mismatched_sizes=True,
            output_loading_info=True,
            **options,
        )
        new_parameter_names = self._find_new_parameters(model, loading_info, class_names)
        if self.chat_tokens.new_ids and not class_names:
            # The EOS token separates documents, which is the closest that a base model has to the end of a turn.
            chat_tokens.initialize_embeddings(model, self.chat_tokens.new_ids, self.tokenizer.eos_token_id)
        for module in model.modules():
            if hasattr(module, "support_avx512bf16_for_cpu"):
                # Otherwise validation makes bitsandbytes permanently repack the weights for inference.
                module.support_avx512bf16_for_cpu = False
        long_rope.select_table_per_sequence(model)
        return model, new_parameter_names

    def _build_quantization_config(self, class_names: Sequence[str], dtype: torch.dtype) -> BitsAndBytesConfig:
        meta_model = self.build_meta_model(class_names)
        return BitsAndBytesConfig(
            load_in_4bit=True,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_use_double_quant=True,
            bnb_4bit_compute_dtype=dtype,
            llm_int8_skip_modules=[*_get_head_names(meta_model), *_get_pooler_names(meta_model)],
        )

    def _find_new_parameters(self, model: Any, loading_info: dict[str, Any], class_names: Sequence[str]) -> set[str]:
        """Return the names of the parameters without pretrained values. Only a head or a pooler may have any."""
        new_names = {*loading_info["missing_keys"], *(key for key, *_ in loading_info["mismatched_keys"])}
        head_prefixes = tuple(f"{name}." for name in _get_head_names(model)) if class_names else ()
        missing_names = [name for name in new_names if not name.startswith(head_prefixes) and ".pooler." not in name]
        if missing_names:
            raise UserError(
                f"model: {self.source.location} has no weights for {min(missing_names)}. Use a complete language model."
            )
        if model.config.id2label != self.config.id2label:  # A head for other classes may have the same shape.
            for name, module in model.named_modules():
                if f"{name}.".startswith(head_prefixes) and getattr(module, "out_features", None) == len(class_names):
                    new_names |= {parameter_name for parameter_name, _ in module.named_parameters(name)}
        return new_names


def inspect_base_model(source: ModelSource, task: Task, load_in_4bit: bool = False) -> BaseModelInfo:
    """Check that the model suits `task`, without loading it. The revision of `source` must be pinned."""
    if load_in_4bit and not quantization.IS_INSTALLED:
        raise UserError("method=qlora needs bitsandbytes. Run `pip install bitsandbytes`.")
    config = source.load_config()
    description = f"model: {source.location} is a {config.model_type}"
    if task.answer and (is_encoder(config) or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise UserError(f"{description}, and a task with answers needs a causal model.")
    if config.is_encoder_decoder or (task.label and not supports_classification(config)):
        raise UserError(f"{description}. Use a causal model, or an encoder for classification.")
    return BaseModelInfo(source, config, source.load_tokenizer(), source.compute_fingerprint())


def supports_classification(config: PreTrainedConfig) -> bool:
    return type(config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING


def supports_reward_model(config: PreTrainedConfig) -> bool:
    """Unlike a fine-tuned classifier, a reward model is of use even if unmodified transformers cannot load it."""
    return supports_classification(config) or config.model_type in _GEMMA_4_TYPES


def _select_model_class(config: PreTrainedConfig, class_names: Sequence[str]) -> Any:
    if not class_names:
        return transformers.AutoModelForCausalLM
    if config.model_type in _GEMMA_4_TYPES and not supports_classification(config):
        from norglm.models import gemma4_classifier  # Other models need not import Gemma 4's modules.

        return gemma4_classifier.CLASSES[config.model_type]
    return transformers.AutoModelForSequenceClassification


def _get_head_names(model: PreTrainedModel) -> list[str]:
    return [name for name, module in model.named_children() if module is not model.base_model]


def _get_pooler_names(model: PreTrainedModel) -> list[str]:
    return [name for name, _ in model.named_modules() if name.endswith(".pooler")]
