"""Implements `norglm generate`: continues a prompt with any causal model, or runs a fine-tuned model on its task."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedConfig

from norglm.errors import UserError
from norglm.inference import classifier
from norglm.inference.sampler import GenerationRequest, Sampler
from norglm.models import attention, factory, generation_assets, packing
from norglm.models.chat_tokens import is_chat_model
from norglm.models.loading import ModelSource
from norglm.tasks.config import Task
from norglm.tasks.prompts import Prompt, PromptEncoder

_MIN_TEMPERATURE = 1e-4  # Lower ones mean greedy decoding, since dividing by them can overflow.
# The generation config keys that `Sampler` applies, that `SamplingConfig` overrides, or that do not affect the text.
_SUPPORTED_GENERATION_KEYS = {
    *("bos_token_id", "eos_token_id", "pad_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "max_length", "max_new_tokens"),
    *("use_cache", "output_attentions", "output_hidden_states", "transformers_version", "_from_model_config"),
}


class SamplingConfig(NamedTuple):
    max_new_tokens: int
    temperature: float
    """0 means greedy decoding."""
    top_p: float = 0.9
    seed: int = 0


def generate_text(location: str, prompt: str, sampling: SamplingConfig) -> str:
    """Return the prompt and its completion. The model's generation config applies."""
    if prompt.encode(errors="replace").decode() != prompt:
        raise UserError("The prompt is not UTF-8. Check the terminal's encoding.")
    source = ModelSource(location, key=None)
    config = source.load_config()
    tokenizer = source.load_tokenizer(config)
    prompt_ids = tokenizer(prompt).input_ids
    if prompt_ids[-1:] == [tokenizer.eos_token_id] and not prompt.endswith(tokenizer.eos_token):
        prompt_ids.pop()  # BERT's and T5's tokenizers append an EOS token, but this text is to be continued.
    prompt_ids = prompt_ids or [config.bos_token_id]
    max_length = _compute_max_length(config, prompt_ids, sampling)
    model = _load_model(AutoModelForCausalLM, location)
    has_supported_config = model.generation_config.to_diff_dict().keys() <= _SUPPORTED_GENERATION_KEYS
    if has_supported_config and packing.can_pack(model.config):
        model.config._attn_implementation = attention.IMPLEMENTATION_NAME
        configured_eos = model.generation_config.eos_token_id
        eos_token_ids = [configured_eos] if isinstance(configured_eos, int) else configured_eos or []
        completion = sample_completion(model, prompt_ids, max_length, eos_token_ids, sampling)
    else:
        with attention.disable_cudnn_attention():
            completion = _generate_with_transformers(model, tokenizer, prompt_ids, max_length, sampling)
    return str(tokenizer.decode(prompt_ids + completion, skip_special_tokens=True))


def build_task_prompt(location: str, task: Task, fields: dict[str, str]) -> Prompt:
    """Fill the task's template with `fields`, and encode it as in training."""
    tokenizer = ModelSource(location, key=None).load_tokenizer()
    (prompt,) = PromptEncoder(task, tokenizer).encode_prompts([fields])
    if prompt is None:
        raise UserError(
            f"The prompt cannot be truncated to the task's maximum of {task.max_tokens:,} tokens. Shorten it."
        )
    return prompt


def generate_answer(location: str, prompt: Prompt, sampling: SamplingConfig) -> str:
    """Decode as evaluation does, ignoring the base model's generation config, which was not chosen for the task."""
    source = ModelSource(location, key=None)
    config = source.load_config()
    max_length = _compute_max_length(config, prompt.token_ids, sampling)
    model = load_optimized_model(location)
    tokenizer = source.load_tokenizer()
    eos_token_ids = generation_assets.find_eos_token_ids(source, config, tokenizer)
    completion = sample_completion(model, prompt.token_ids, max_length, eos_token_ids, sampling)
    return str(tokenizer.decode(completion, skip_special_tokens=True)).strip()


def classify_prompt(location: str, prompt: Prompt) -> dict[str, float]:
    """Return the probability of each class by name, in descending order."""
    model = _load_model(AutoModelForSequenceClassification, location)
    probabilities, class_indices = classifier.compute_probabilities(model, [prompt])[0].sort(descending=True)
    class_names = [model.config.id2label[index] for index in class_indices.tolist()]
    return dict(zip(class_names, probabilities.tolist(), strict=True))


def load_optimized_model(location: str) -> Any:
    """Load a causal model for `sample_completion`."""
    config = factory.optimize_config(ModelSource(location, key=None).load_config())
    implementation = attention.IMPLEMENTATION_NAME if packing.can_pack(config) else None
    return _load_model(AutoModelForCausalLM, location, config=config, attn_implementation=implementation)


def has_chat_format(location: str) -> bool:
    source = ModelSource(location, key=None)
    tokenizer = source.load_tokenizer()
    return is_chat_model(tokenizer, generation_assets.find_eos_token_ids(source, source.load_config(), tokenizer))


def _load_model(auto_class: Any, location: str, **options: Any) -> Any:
    model = ModelSource(location, key=None).load_model(auto_class, **options)
    return model.cuda() if torch.cuda.is_available() else model


def _compute_max_length(config: PreTrainedConfig, prompt_ids: list[int], sampling: SamplingConfig) -> int:
    max_length = len(prompt_ids) + sampling.max_new_tokens
    context_length = getattr(config, "max_position_embeddings", max_length)
    if len(prompt_ids) >= context_length:
        raise UserError(
            f"The prompt is {len(prompt_ids):,} tokens, and the model's maximum sequence length is "
            f"{context_length:,} tokens. Shorten it."
        )
    return min(max_length, context_length)


def sample_completion(
    model: Any,
    prompt_ids: list[int],
    max_length: int,
    eos_token_ids: Sequence[int],
    sampling: SamplingConfig,
    is_complete: Callable[[list[int]], bool] | None = None,
) -> list[int]:
    """Return the completion's token ids. `is_complete` is called with each prefix of them, and may end it."""
    temperature = sampling.temperature if sampling.temperature > _MIN_TEMPERATURE else 0
    sampler = Sampler(
        1, temperature, tuple(eos_token_ids), max_cache_tokens=max_length, is_complete=is_complete, top_p=sampling.top_p
    )
    request = GenerationRequest(prompt_ids, max_length - len(prompt_ids), [sampling.seed])
    return sampler.generate_completions(model, [request])[0][0]


def _generate_with_transformers(
    model: Any, tokenizer: Any, prompt_ids: list[int], max_length: int, sampling: SamplingConfig
) -> list[int]:
    input_ids = torch.tensor([prompt_ids], device=model.device)
    do_sample = sampling.temperature > _MIN_TEMPERATURE
    torch.manual_seed(sampling.seed)
    output_ids = model.generate(
        input_ids,
        attention_mask=torch.ones_like(input_ids),
        max_new_tokens=max_length - len(prompt_ids),
        do_sample=do_sample,
        num_return_sequences=1,
        return_dict_in_generate=False,
        tokenizer=tokenizer,  # For `stop_strings`.
        **({"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": 0} if do_sample else {}),
    )
    return list(output_ids[0, len(prompt_ids) :].tolist())
