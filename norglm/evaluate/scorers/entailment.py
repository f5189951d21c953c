"""Scores whether a prediction is entailed by its source text, with a natural language inference classifier."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForSequenceClassification

from norglm.errors import UserError
from norglm.evaluate.config import EntailmentConfig
from norglm.inference import classifier
from norglm.metrics.text import split_sentences
from norglm.models import released
from norglm.models.loading import ModelSource, get_encoder_max_length, is_classifier
from norglm.models.path_resolution import resolve_model_path
from norglm.tasks.config import SavedTask, Task
from norglm.tasks.labels import normalize_label
from norglm.tasks.prompts import Prompt, PromptEncoder

_ENTAILMENT_LABELS = ("entailment", "entailed", "entails", "supports", "supported")
_MAX_LENGTH = 512


class EntailmentScorer:
    """`key` is the recipe key or command-line option of `config.model`, for error messages."""

    def __init__(self, key: str, config: EntailmentConfig, device: torch.device) -> None:
        self.name = config.model or ""
        self._device = device
        self._source = ModelSource(resolve_model_path(self.name, key), key).pin_revision()
        model_config = self._source.load_config()
        self._tokenizer = self._source.load_tokenizer()

        # NorGLM's released classifier has unnamed classes, and was trained with both texts in one segment.
        self._is_released_model = self.name.casefold() == released.ENTAILMENT_MODEL.casefold()
        if not (is_classifier(model_config) or self._is_released_model):
            raise UserError(f"{key}: {self.name} is not a classifier. `norglm finetune entailment` trains one.")
        self._entailment_index = self._find_entailment_index(key, config.label, model_config.id2label or {})

        self._max_length = get_encoder_max_length(model_config, self._tokenizer, _MAX_LENGTH)
        task = Task.model_validate({"name": "entailment", "max_tokens": self._max_length})
        saved_task = SavedTask.from_model(self._source.location)
        if saved_task and saved_task.matches_task(task):
            task = saved_task.apply_to_task(task)
        self._prompt_encoder = PromptEncoder(task, self._tokenizer)

        self.fingerprint: list[object] = [self._source.compute_fingerprint(), self._entailment_index]
        if self._is_released_model:
            self.fingerprint.append("one segment")
        self._source.download_weights()

    def score_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[dict[str, float]]:
        """Score each (source text, prediction) pair from 0 to 100. An empty prediction scores 0.

        `entailment` is the percentage of the prediction's sentences that some window of the source entails.
        `paper_entailment` classifies the concatenation of both texts, truncated to the maximum length.
        """
        sentence_pairs = [
            [(source, sentence) for line in prediction.splitlines() for sentence in split_sentences(line)]
            for source, prediction in pairs
        ]
        unsupported = self._find_unsupported_claims({claim for claims in sentence_pairs for claim in claims})

        concatenated_texts = [f"{source} [SEP] {prediction}" for source, prediction in pairs]
        sequences = self._tokenizer(concatenated_texts, truncation=True, max_length=self._max_length).input_ids
        paper_labels = self._predict_entailment([Prompt(token_ids, False, len(token_ids)) for token_ids in sequences])
        return [
            {
                "entailment": 100 * sum(claim not in unsupported for claim in claims) / max(len(claims), 1),
                "paper_entailment": 100.0 * bool(claims and is_entailed),
            }
            for claims, is_entailed in zip(sentence_pairs, paper_labels, strict=True)
        ]

    def _find_entailment_index(self, key: str, label: str | None, id2label: dict[Any, str]) -> int:
        class_indices = {normalize_label(name): int(index) for index, name in id2label.items()}
        label = label or (released.ENTAILMENT_LABEL if self._is_released_model else None)
        candidates = [normalize_label(label)] if label else _ENTAILMENT_LABELS
        matches = [class_indices[name] for name in candidates if name in class_indices]
        if len(matches) != 1:
            label_key = "--entailment-label" if key.startswith("-") else "entailment.label="
            raise UserError(
                f"{key}: {self.name} has the classes {', '.join(class_indices)}. "
                f"Select the one that means entailment with {label_key}."
            )
        return matches[0]

    def _find_unsupported_claims(self, claims: set[tuple[str, str]]) -> set[tuple[str, str]]:
        """Return the (source text, sentence) pairs for which no window of the source entails the sentence."""
        windows = {source: self._split_windows(source) for source in {source for source, _ in claims}}
        unsupported = set(claims)
        window_index = 0
        # One window per iteration, so that an entailed sentence is not classified again.
        while pending := sorted(claim for claim in unsupported if window_index < len(windows[claim[0]])):
            prompts = self._prompt_encoder.encode_prompts(
                [{"evidence": windows[source][window_index], "claim": sentence} for source, sentence in pending]
            )
            predictions = self._predict_entailment([prompt for prompt in prompts if prompt])
            unsupported -= {claim for claim, is_entailed in zip(pending, predictions, strict=True) if is_entailed}
            window_index += 1
        return unsupported

    def _split_windows(self, text: str) -> list[str]:
        """Split `text` into windows that overlap by 25%, and leave 25% of the maximum length for the claim."""
        encoding = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        offsets = encoding.offset_mapping
        if not offsets:
            return []
        window_size = self._max_length * 3 // 4
        overlap = window_size // 4
        windows = []
        for start in range(0, max(len(offsets) - overlap, 1), window_size - overlap):
            window_offsets = offsets[start : start + window_size]
            windows.append(text[window_offsets[0][0] : window_offsets[-1][1]])
        return windows

    def _predict_entailment(self, prompts: list[Prompt]) -> list[bool]:
        if self._is_released_model:
            prompts = [prompt._replace(second_segment_start=len(prompt.token_ids)) for prompt in prompts]
        return classifier.compute_probabilities(self._model, prompts).argmax(1).eq(self._entailment_index).tolist()

    @functools.cached_property
    def _model(self) -> Any:
        return self._source.load_model(AutoModelForSequenceClassification, dtype=torch.float32).to(self._device)
