"""Initializes embeddings for a new tokenizer: each token gets the mean of the old tokens that encode its bytes."""

import itertools
from pathlib import Path

import torch
from tokenizers import Tokenizer
from torch.nn import functional
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from norglm.models import factory
from norglm.tokenizer import token_bytes


def transfer_embeddings(
    weights: dict[str, torch.Tensor],
    config: PreTrainedConfig,
    old_tokenizer: PreTrainedTokenizerBase,
    new_tokenizer_directory: Path,
    random_init: bool,
    seed: int,
) -> None:
    """Replace the input embeddings, output weight and output bias in `weights`. `config` has the new vocabulary."""
    with torch.device("meta"):
        model = factory.build_empty_model(config, torch.float32)
    parameter_names = factory.get_vocab_parameter_names(model)
    old_vocab_size = min(len(weights[name]) for name in parameter_names)
    new_tokenizer = Tokenizer.from_file(str(new_tokenizer_directory / "tokenizer.json"))
    id_map = map_to_old_token_ids(old_tokenizer, new_tokenizer, config)
    id_map = [[old_id for old_id in old_ids if old_id < old_vocab_size] for old_ids in id_map]
    flat_old_ids = torch.tensor(list(itertools.chain.from_iterable(id_map)))
    offsets = torch.tensor([0, *itertools.accumulate(map(len, id_map))][:-1])
    generator = torch.Generator().manual_seed(seed)
    for name in parameter_names:
        old_table = weights[name].float().reshape(len(weights[name]), -1)
        if random_init:  # With the old mean and standard deviation, so that only the tokens' meaning is lost.
            noise = torch.randn(len(id_map), old_table.shape[1], generator=generator)
            new_table = old_table.mean(0) + old_table.std(0) * noise
        else:
            new_table = functional.embedding_bag(flat_old_ids, old_table, offsets, mode="mean")
            new_table[torch.tensor([not old_ids for old_ids in id_map])] = old_table.mean(0)
        weights[name] = new_table.reshape(model.get_parameter(name).shape)


def map_to_old_token_ids(
    old_tokenizer: PreTrainedTokenizerBase, new_tokenizer: Tokenizer, config: PreTrainedConfig
) -> list[list[int]]:
    """Return, for each new token id, the old token ids that encode it. The list is empty if there are none."""
    encode_fragment = token_bytes.create_fragment_encoder(old_tokenizer.backend_tokenizer)
    old_token_bytes = token_bytes.get_token_bytes(old_tokenizer.backend_tokenizer)
    new_token_bytes = token_bytes.get_token_bytes(new_tokenizer)
    old_id_by_bytes = {fragment: token_id for token_id, fragment in enumerate(old_token_bytes) if fragment}
    id_map = []
    for fragment in new_token_bytes:
        if fragment in old_id_by_bytes:  # A shared token keeps its embedding, even if the old tokenizer would split it.
            id_map.append([old_id_by_bytes[fragment]])
        else:
            id_map.append(encode_fragment(fragment) if fragment else [])
    # Match by token string too: special tokens have no bytes, and a byte-fallback token has those of another token.
    for token, old_id in old_tokenizer.get_vocab().items():
        new_id = new_tokenizer.token_to_id(token)
        if new_id is not None and new_token_bytes[new_id] == old_token_bytes[old_id]:
            id_map[new_id] = [old_id]
    for new_id, old_id in (
        (config.bos_token_id, old_tokenizer.bos_token_id),
        (config.eos_token_id, old_tokenizer.eos_token_id),
    ):
        if new_id is not None and old_id is not None and not id_map[new_id]:
            id_map[new_id] = [old_id]
    return id_map
