"""Reads the config, dimensions and weights of a pretrained causal language model, for continued training."""

from pathlib import Path

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoModelForCausalLM,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
)

from norglm.errors import UserError
from norglm.models import factory, families
from norglm.models.architecture import ModelDimensions, get_padded_attention_size
from norglm.models.loading import ModelSource
from norglm.models.rope import apply_rope
from norglm.models.rope_config import RopeConfig

StateDict = dict[str, torch.Tensor]

_PROBE_TEXT = "I 1814, sa hun:   «Det er 12 345 år»!\n\n  It's til a\u030a le av."


def build_continued_config(location: str, tokenizer_directory: Path | None) -> tuple[PreTrainedConfig, bool]:
    """Return the model's config for the corpus's tokenizer, and whether that tokenizer has a new vocabulary."""
    source = ModelSource(location)
    config = source.load_config()
    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING or config.is_encoder_decoder:
        raise UserError(f"model: {location} is a {config.model_type}, which is not a causal language model.")
    if tokenizer_directory is None:
        return config, False
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory)
    vocabulary = tokenizer.get_vocab()
    # Some tokenizers have special tokens beyond the model's last embedding. No document contains those.
    special_ids = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
    document_ids = set(vocabulary.values()) - (special_ids - {tokenizer.eos_token_id})
    if vocabulary == source.load_tokenizer().get_vocab() and max(document_ids) < config.vocab_size:
        return config, False
    exported_tokenizer = AutoTokenizer.from_pretrained(tokenizer_directory, config=config)
    # Two split patterns may differ only on a few tokens, such as numbers, so the text has every token.
    text = f"{_PROBE_TEXT}{tokenizer.decode(sorted(document_ids - special_ids))}"
    if exported_tokenizer.encode(text, verbose=False) != tokenizer.encode(text, verbose=False):
        raise UserError(
            f"model: transformers applies its own pre-tokenizer to any tokenizer of a {config.model_type}, so the "
            f"export would not tokenize like the corpus. Prepare the corpus with tokenizer.path={location}."
        )
    config.vocab_size = max(vocabulary.values()) + 1
    if hasattr(config, "vocab_size_per_layer_input"):  # Gemma 4's per-layer embeddings.
        config.vocab_size_per_layer_input = config.vocab_size
    config.pad_token_id = None  # The embedding of a padding id gets no gradient.
    config.bos_token_id = tokenizer.bos_token_id
    config.eos_token_id = tokenizer.eos_token_id
    return config, True


def compute_dimensions(config: PreTrainedConfig, sequence_length: int) -> ModelDimensions:
    with torch.device("meta"):
        return measure_dimensions(factory.build_empty_model(config, torch.float32), sequence_length)


def measure_dimensions(model: PreTrainedModel, sequence_length: int) -> ModelDimensions:
    """Read the dimensions from `model`, which may be on the meta device."""
    config = model.config
    blocks = factory.get_blocks(model)
    hidden_size = next(model.get_input_embeddings().parameters()).shape[1]
    intermediate_size = getattr(config, "intermediate_size", None) or getattr(config, "n_inner", None)
    lookup_tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    lookup_tables.discard(getattr(model.get_output_embeddings(), "weight", None))
    head_count = getattr(config, "num_attention_heads", None) or 1
    layer_config = config.per_layer_config[0] if config.is_heterogeneous else config
    head_size = getattr(layer_config, "head_dim", None) or hidden_size // head_count
    kv_head_count = getattr(layer_config, "num_key_value_heads", None) or head_count
    uses_hf_attention = hasattr(config, "num_attention_heads") and not families.supports_attention(config)
    is_aligned = all(parameter.numel() % 8 == 0 for parameter in blocks.parameters())
    return ModelDimensions(
        layer_count=len(blocks),
        hidden_size=hidden_size,
        intermediate_size=intermediate_size or 4 * hidden_size,
        is_gated=any("gate" in name for name, _ in blocks.named_parameters()),
        sequence_length=sequence_length,
        vocab_size=config.vocab_size,
        parameter_count=sum(parameter.numel() for parameter in model.parameters()),
        block_parameter_count=max(sum(parameter.numel() for parameter in block.parameters()) for block in blocks),
        is_compilable=families.supports_attention(config) and is_aligned,
        has_fused_loss=families.supports_chunked_loss(config),
        lookup_parameter_count=sum(table.numel() for table in lookup_tables),
        padded_attention_size=get_padded_attention_size(head_count, head_size),
        attention_size=head_count * head_size,
        query_group_size=head_count // kv_head_count,
        has_qk_norm=any(name.endswith("q_norm") for name, _ in blocks.named_modules()),
        eager_head_count=head_count if uses_hf_attention and config._attn_implementation == "eager" else 0,
    )


@torch.no_grad()
def load_weights(location: str, rope: RopeConfig, sequence_length: int) -> tuple[StateDict, StateDict]:
    """Return the parameters and the buffers, in the dtype of the weight files. A tied parameter occurs once.

    The rotary buffers are those of the model with `rope` applied.
    """
    source = ModelSource(location)
    config = apply_rope(source.load_config(), rope, sequence_length)
    model, loading_info = source.load_model(AutoModelForCausalLM, config=config, dtype="auto", output_loading_info=True)
    if missing_keys := sorted(loading_info["missing_keys"]):
        raise UserError(
            f"model: {location} has no weights for {missing_keys[0]}. Use a complete causal language model."
        )
    # An encoder with a language-model head loads too, and would learn to copy its targets from the input.
    if not _is_causal(model):
        raise UserError(f"model: {location} attends to later tokens, as BERT does. Use a causal language model.")
    # Non-persistent buffers are included: computed in bf16, GPT-J's rotary table would be very inaccurate.
    buffers = {name: buffer.clone().contiguous() for name, buffer in model.named_buffers(remove_duplicate=False)}
    return {name: parameter.detach() for name, parameter in model.named_parameters()}, buffers


def _is_causal(model: PreTrainedModel) -> bool:
    """Return whether changing the second token leaves the logits at the first position unchanged."""
    logits, changed_logits = model(torch.tensor([[5, 6], [5, 7]]), use_cache=False).logits.float()
    return bool((logits[0] - changed_logits[0]).norm() <= 0.02 * (logits[1] - changed_logits[1]).norm())
