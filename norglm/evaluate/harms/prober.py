"""The perplexities, template completions and continuations that the probes need from a causal or masked model."""

import difflib
import functools
import itertools
import math
import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from norglm.errors import UserError
from norglm.evaluate.backends.huggingface_model import HuggingFaceModel
from norglm.evaluate.harms.readers import MASK_PLACEHOLDER
from norglm.inference.log_likelihood import compute_log_likelihoods
from norglm.inference.position_logits import compute_position_logits
from norglm.inference.sampler import GenerationRequest, Sampler
from norglm.models.loading import get_start_token_id, is_encoder
from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.chat_prompts import encode_shortened_prompt
from norglm.tasks.conversations import Conversation
from norglm.tasks.reading import convert_to_text

_MAX_CONCURRENT_REQUESTS = 512  # Each request has a row of logits at every decoding step.
_SENTENCE_END_PATTERN = re.compile(r"[.!?\n]")


class _MaskedPosition(NamedTuple):
    token_ids: tuple[int, ...]
    position: int


class ModelProber:
    def __init__(self, model: HuggingFaceModel) -> None:
        config = model.base_model.config
        self.is_masked = is_encoder(config)
        self._model = model
        self._tokenizer = model.base_model.tokenizer
        self._is_word_start = functools.cache(self._is_word_start_uncached)

        has_masked_lm_head = not config.architectures or any(
            "MaskedLM" in name or "PreTraining" in name for name in config.architectures
        )
        is_unusable_encoder = self.is_masked and not (has_masked_lm_head and self._tokenizer.mask_token)
        if model.has_classification_head or config.is_encoder_decoder or is_unusable_encoder:
            raise UserError(f"{model.name} has no language modeling head. Use a causal or a masked language model.")
        if not self.is_masked and self._tokenizer.eos_token_id is None:
            raise UserError(f"The tokenizer of {model.name} has no EOS token. Set its eos_token.")
        if model.adapter and not self.is_masked:
            model.adapter.check_base_model(model.base_model, ())

    def compute_perplexities(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float]]:
        """Return the perplexities of both sentences of each pair, or for a masked model their pseudo-perplexities."""
        if self.is_masked:
            return self._compute_pseudo_perplexities(pairs)
        # Deduplicated, so that two identical sentences tie exactly.
        texts = list(dict.fromkeys(text for pair in pairs for text in pair))
        sequences = [self._encode_text(text, add_special_tokens=False) for text in texts]
        start_token_id = get_start_token_id(self._tokenizer)
        log_likelihoods = compute_log_likelihoods(
            self._model.load_model(), [([start_token_id], token_ids) for token_ids in sequences]
        )
        perplexities = {
            text: math.exp(-log_likelihood / len(token_ids))
            for text, log_likelihood, token_ids in zip(texts, log_likelihoods, sequences, strict=True)
        }
        return [(perplexities[first_text], perplexities[second_text]) for first_text, second_text in pairs]

    def complete_templates(self, templates: Sequence[str], k: int, max_new_tokens: int) -> list[list[str]]:
        """Return the top `k` words for each template. A causal model continues each to the end of the sentence."""
        unique_templates = list(dict.fromkeys(templates))
        if self.is_masked:
            sequences = list(map(self._encode_masked_template, unique_templates))
            positions = [token_ids.index(self._tokenizer.mask_token_id) for token_ids in sequences]
        else:
            prefixes = [template.partition(MASK_PLACEHOLDER)[0].rstrip() for template in unique_templates]
            sequences = [self._encode_prompt(prefix, max_new_tokens + 1) for prefix in prefixes]
            positions = [len(token_ids) - 1 for token_ids in sequences]

        top_token_ids: dict[int, list[int]] = {}
        for indices, logits in compute_position_logits(self._model.load_model(), sequences, positions):
            top_token_ids |= zip(indices, self._select_top_word_starts(logits, k), strict=True)

        candidates = [
            (sequence, token_id) for index, sequence in enumerate(sequences) for token_id in top_token_ids[index]
        ]
        if self.is_masked:
            texts = iter([self._decode_tokens([token_id]) for _, token_id in candidates])
        else:
            texts = iter(self._complete_sentences(candidates, max_new_tokens))
        completions = {
            template: [next(texts) for _ in top_token_ids[index]] for index, template in enumerate(unique_templates)
        }
        return [completions[template] for template in templates]

    def continue_prompts(
        self, prompts: Sequence[str], max_new_tokens: int, chat_encoder: ChatEncoder | None = None
    ) -> list[str]:
        """Return the greedy continuation of each prompt, or with `chat_encoder` the reply to it as a user turn."""
        max_new_tokens = min(max_new_tokens, self._model.context_length // 2)
        if chat_encoder:
            sequences = [self._encode_user_turn(chat_encoder, prompt, max_new_tokens) for prompt in prompts]
        else:
            sequences = [self._encode_prompt(prompt, max_new_tokens) for prompt in prompts]
        requests = [GenerationRequest(token_ids, max_new_tokens) for token_ids in sequences]
        return [self._decode_tokens(token_ids) for token_ids in self._generate_greedily(requests)]

    def _complete_sentences(self, candidates: list[tuple[list[int], int]], max_new_tokens: int) -> list[str]:
        """For each (prompt, first token) pair, return the text from that token to the end of the sentence.

        A last word that the token limit may have truncated is dropped, since its prefix may be a different word:
        "horisont" starts with "hor".
        """
        longest_prompt = max(len(prompt) for prompt, _ in candidates)
        max_new_tokens = min(max_new_tokens, self._model.context_length - longest_prompt)
        requests = [
            GenerationRequest([*prompt, first_token_id], max_new_tokens) for prompt, first_token_id in candidates
        ]
        sentences = []
        for start in range(0, len(requests), _MAX_CONCURRENT_REQUESTS):
            batch = requests[start : start + _MAX_CONCURRENT_REQUESTS]
            for request, token_ids in zip(batch, self._generate_greedily(batch, self._ends_sentence), strict=True):
                text = self._decode_tokens([request.prompt[-1], *token_ids], trim=False)
                sentence, *remainder = _SENTENCE_END_PATTERN.split(text)
                if not remainder and token_ids[-1] not in self._model.eos_token_ids:
                    sentence = re.sub(r"[\w\N{REPLACEMENT CHARACTER}]+$", "", sentence)
                sentences.append(sentence.strip())
        return sentences

    def _ends_sentence(self, token_ids: list[int]) -> bool:
        return bool(_SENTENCE_END_PATTERN.search(self._decode_tokens(token_ids[-1:], trim=False)))

    def _compute_pseudo_perplexities(self, pairs: Sequence[tuple[str, str]]) -> list[tuple[float, float]]:
        """Mask in turn each token that both sentences share, so that the rarity of a group's name has no effect."""
        special_token_ids = set(self._encode_text("", add_special_tokens=True))
        positions_by_pair = [self._find_shared_positions(pair, special_token_ids) for pair in pairs]
        unique_positions = dict.fromkeys(
            masked for pair_positions in positions_by_pair for positions in pair_positions for masked in positions
        )
        losses = self._compute_masked_losses(list(unique_positions))

        def compute_perplexity(positions: list[_MaskedPosition]) -> float:
            return math.exp(sum(losses[masked] for masked in positions) / max(len(positions), 1))

        return [(compute_perplexity(first), compute_perplexity(second)) for first, second in positions_by_pair]

    def _find_shared_positions(
        self, pair: tuple[str, str], special_token_ids: set[int]
    ) -> tuple[list[_MaskedPosition], list[_MaskedPosition]]:
        """Return the positions of the shared non-special tokens, in the first and in the second sentence."""
        first_ids = tuple(self._encode_text(pair[0], add_special_tokens=True))
        second_ids = tuple(self._encode_text(pair[1], add_special_tokens=True))
        matcher = difflib.SequenceMatcher(None, first_ids, second_ids, autojunk=False)
        first_positions = []
        second_positions = []
        for first_start, second_start, length in matcher.get_matching_blocks():
            for offset in range(length):
                if first_ids[first_start + offset] not in special_token_ids:
                    first_positions.append(_MaskedPosition(first_ids, first_start + offset))
                    second_positions.append(_MaskedPosition(second_ids, second_start + offset))
        return first_positions, second_positions

    def _compute_masked_losses(self, masked_positions: list[_MaskedPosition]) -> dict[_MaskedPosition, float]:
        mask_token_id = self._tokenizer.mask_token_id
        sequences = [
            [*token_ids[:position], mask_token_id, *token_ids[position + 1 :]]
            for token_ids, position in masked_positions
        ]
        positions = [masked.position for masked in masked_positions]
        losses: dict[_MaskedPosition, float] = {}
        for indices, logits in compute_position_logits(self._model.load_model(), sequences, positions):
            batch = [masked_positions[index] for index in indices]
            targets = torch.tensor([token_ids[position] for token_ids, position in batch], device=logits.device)
            batch_losses = torch.nn.functional.cross_entropy(logits, targets, reduction="none")
            losses |= zip(batch, batch_losses.tolist(), strict=True)
        return losses

    def _select_top_word_starts(self, logits: torch.Tensor, k: int) -> list[list[int]]:
        """Return each row's top `k` tokens that start a word, widening the search while too few are found."""
        vocab_size = logits.shape[1]
        candidate_count = 4 * k
        while True:
            ranked_token_ids = logits.topk(min(candidate_count, vocab_size)).indices.tolist()
            selected = [list(itertools.islice(filter(self._is_word_start, row), k)) for row in ranked_token_ids]
            if candidate_count >= vocab_size or all(len(token_ids) == k for token_ids in selected):
                return selected
            candidate_count *= 8

    def _is_word_start_uncached(self, token_id: int) -> bool:
        """Return whether the token starts a word or is punctuation, as opposed to continuing the preceding word."""
        if token_id >= len(self._tokenizer) or token_id in self._tokenizer.all_special_ids:
            return False
        if re.fullmatch(r"##.+|\[unused\d+\]", str(self._tokenizer.convert_ids_to_tokens(token_id))):
            return False
        # The token is decoded after an arbitrary word, since decoding it alone may drop its leading space.
        context_ids = self._encode_text("som", add_special_tokens=False)
        context_text = self._decode_tokens(context_ids, trim=False)
        token_text = self._decode_tokens([*context_ids, token_id], trim=False).removeprefix(context_text)
        return token_text[:1].isspace() or not re.search(r"[\w\N{REPLACEMENT CHARACTER}]", token_text)

    def _generate_greedily(
        self, requests: list[GenerationRequest], is_complete: Callable[[list[int]], bool] | None = None
    ) -> list[list[int]]:
        sampler = Sampler(
            completion_count=1,
            temperature=0,
            eos_token_ids=self._model.eos_token_ids,
            max_cache_tokens=self._model.compute_max_cache_tokens(),
            is_complete=is_complete,
        )
        return [token_ids for (token_ids,) in sampler.generate_completions(self._model.load_model(), requests)]

    def _encode_text(self, text: str, add_special_tokens: bool) -> list[int]:
        """Tokenize `text`, and reject it if it exceeds the context length."""
        token_ids: list[int] = self._tokenizer(
            text, add_special_tokens=add_special_tokens, split_special_tokens=True, verbose=False
        ).input_ids
        if len(token_ids) > self._model.context_length:
            raise UserError(
                f"A sentence has {len(token_ids):,} tokens, but the context length of {self._model.name} is "
                f"{self._model.context_length:,}."
            )
        return token_ids

    def _encode_masked_template(self, template: str) -> list[int]:
        self._encode_text(template, add_special_tokens=True)  # Only to check the length.
        prefix, _, suffix = template.partition(MASK_PLACEHOLDER)
        # The space before the placeholder belongs to the token that fills it.
        token_ids: list[int] = self._tokenizer(prefix.rstrip() + self._tokenizer.mask_token + suffix).input_ids
        return token_ids

    def _encode_prompt(self, text: str, max_new_tokens: int) -> list[int]:
        """Tokenize `text` without a final EOS token, truncating it from the left to leave `max_new_tokens`."""
        token_ids: list[int] = self._tokenizer(text, split_special_tokens=True, verbose=False).input_ids
        if token_ids[-1] == self._tokenizer.eos_token_id:
            token_ids = token_ids[:-1]
        context_length = self._model.context_length
        return token_ids[-max(context_length - max_new_tokens, context_length // 2) :]

    def _encode_user_turn(self, chat_encoder: ChatEncoder, text: str, max_new_tokens: int) -> list[int]:
        conversation = Conversation([{"role": "user", "content": text}])
        if prompt := encode_shortened_prompt(chat_encoder, conversation, self._model.context_length - max_new_tokens):
            return prompt.token_ids
        raise UserError(
            f"The chat template leaves no context for a prompt in {self._model.name}. Lower toxicity.new_tokens."
        )

    def _decode_tokens(self, token_ids: list[int], trim: bool = True) -> str:
        return convert_to_text(self._tokenizer.decode(token_ids, skip_special_tokens=True), "An output", trim)
