"""Embeds texts by pooling a model's last hidden states."""

from collections.abc import Sequence

import torch
import transformers
from torch import nn

from norglm.errors import UserError
from norglm.models import batching
from norglm.models.loading import ModelSource, get_encoder_max_length


class TextEncoder:
    """Embeds a text as the mean of its tokens' hidden states, or with `use_last_token` as that of its last token."""

    def __init__(
        self, source: ModelSource, device: torch.device, max_length: int = 512, use_last_token: bool = False
    ) -> None:
        self._use_last_token = use_last_token
        self.fingerprint = source.compute_fingerprint()
        self._tokenizer = source.load_tokenizer()
        model, loading_info = source.load_model(transformers.AutoModel, dtype=torch.float32, output_loading_info=True)
        if missing_keys := sorted(name for name in loading_info["missing_keys"] if "pooler." not in name):
            raise UserError(
                f"{source.key}: {source.location} has no weights for {missing_keys[0]}. Use a complete encoder."
            )
        self._model = (model.get_encoder() if model.config.is_encoder_decoder else model).to(device)
        self._max_length = get_encoder_max_length(model.config, self._tokenizer, max_length)
        self.parameter_bytes: int = 4 * self._model.num_parameters()
        self.embed_texts(["Prøve"])  # An unusable model then fails before the texts to score are generated.

    @torch.no_grad()
    def embed_texts(self, texts: Sequence[str]) -> torch.Tensor:
        """Return a unit vector for each text, or a zero vector for an empty one."""
        sequences = self._tokenizer(
            list(texts), truncation=True, max_length=self._max_length, split_special_tokens=True
        ).input_ids
        nonempty_indices = [index for index, text in enumerate(texts) if text and sequences[index]]
        lengths = [len(sequences[index]) for index in nonempty_indices]
        embeddings = torch.zeros(len(texts), self._model.config.hidden_size)
        for batch in batching.batch_by_token_budget(lengths, batching.get_batch_token_budget(self._model.device)):
            indices = [nonempty_indices[position] for position in batch]
            embeddings[indices] = self._pool_hidden_states([sequences[index] for index in indices]).cpu()
        return nn.functional.normalize(embeddings)

    def similarities(self, references: Sequence[str], groups: Sequence[Sequence[str]]) -> list[list[float]]:
        """Return the cosine similarity of each text in `groups[i]` to `references[i]`."""
        if not references:
            return []
        embeddings = self.embed_texts([*references, *(text for group in groups for text in group)])
        reference_embeddings, *group_embeddings = embeddings.split([len(references), *map(len, groups)])
        return [
            (group @ reference).tolist()
            for reference, group in zip(reference_embeddings, group_embeddings, strict=True)
        ]

    def _pool_hidden_states(self, sequences: list[list[int]]) -> torch.Tensor:
        inputs = batching.pad_batch(sequences, self._tokenizer.pad_token_id or 0, self._model.device)
        hidden_states: torch.Tensor = self._model(**inputs).last_hidden_state
        if self._use_last_token:
            return hidden_states[range(len(sequences)), [len(sequence) - 1 for sequence in sequences]]
        return (hidden_states * inputs["attention_mask"][..., None]).sum(1)  # Once normalized, it equals the mean.
