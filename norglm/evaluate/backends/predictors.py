"""The three prediction methods of a local model: a classification head, label likelihoods and greedy decoding."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from norglm.errors import UserError
from norglm.evaluate.backends.base import (
    Prediction,
    apply_stop_strings,
    check_label_words,
    describe_truncation,
    get_choice_texts,
    get_class_names,
    verbalize_fewshot_labels,
)
from norglm.evaluate.backends.huggingface_model import HuggingFaceModel
from norglm.evaluate.config import EvalTaskConfig
from norglm.inference import classifier
from norglm.inference.log_likelihood import compute_log_likelihoods
from norglm.inference.sampler import GenerationRequest, Sampler
from norglm.models import released
from norglm.models.loading import get_start_token_id
from norglm.tasks import fewshot, labels
from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.chat_prompts import ChatPromptEncoder, create_prompt_encoder
from norglm.tasks.prompts import Prompt, PromptEncoder
from norglm.tasks.reading import Row, convert_to_text

type _Encoder = PromptEncoder | ChatPromptEncoder | fewshot.FewshotPromptEncoder


class HeadPredictor:
    """Classifies with the model's head. Output `i` of the head counts towards the task's class `class_indices[i]`."""

    def __init__(
        self, model: HuggingFaceModel, task: EvalTaskConfig, head_class_names: list[str], class_indices: list[int]
    ) -> None:
        self._model = model
        self._class_names = task.class_names
        self._head_class_names = head_class_names
        self._class_indices = torch.tensor(class_indices)
        self._prompt_encoder = PromptEncoder(task, model.base_model.tokenizer)

    def predict_examples(self, examples: Sequence[Row]) -> list[Prediction]:
        prompts = _encode_prompts(self._prompt_encoder, examples)
        head_probabilities = classifier.compute_probabilities(self._model.load_model(self._head_class_names), prompts)
        probabilities = torch.zeros(len(examples), len(self._class_names))
        probabilities.index_add_(1, self._class_indices, head_probabilities)
        return [
            _build_class_prediction(self._class_names, class_probabilities, prompt)
            for class_probabilities, prompt in zip(probabilities, prompts, strict=True)
        ]


class LabelLikelihoodPredictor:
    """Classifies with a causal model, by the log-likelihood of each choice or label word after its prompt."""

    def __init__(self, model: HuggingFaceModel, task: EvalTaskConfig, question_task: EvalTaskConfig) -> None:
        self._model = model
        self._task = task
        self._prompt_encoder = _create_encoder(question_task, model.base_model.tokenizer)
        self._has_row_choices = bool(task.choices or labels.get_word_fields(task.label_words))
        check_label_words(task)

    def predict_examples(self, examples: Sequence[Row]) -> list[Prediction]:
        @functools.cache  # All examples have the same words, unless they come from columns.
        def encode_words(*words: str) -> list[list[int]]:
            return [token_ids[:-1] for token_ids in self._prompt_encoder.encode_answers(words)]  # Without EOS.

        examples = [verbalize_fewshot_labels(self._task, example) for example in examples]
        choices_by_example = [encode_words(*get_choice_texts(self._task, example)) for example in examples]
        longest_choices = [max(choices, key=len) for choices in choices_by_example]
        prompts = _encode_prompts(self._prompt_encoder, examples, longest_choices)
        pairs = [
            (prompt.token_ids, choice)
            for prompt, choices in zip(prompts, choices_by_example, strict=True)
            for choice in choices
        ]
        log_likelihoods = torch.tensor(compute_log_likelihoods(self._model.load_model(), pairs))
        log_likelihoods_by_example = log_likelihoods.split(list(map(len, choices_by_example)))
        return list(map(self._build_prediction, examples, prompts, log_likelihoods_by_example))

    def _build_prediction(self, example: Row, prompt: Prompt, log_likelihoods: torch.Tensor) -> Prediction:
        class_names = get_class_names(self._task, example)
        prediction = _build_class_prediction(class_names, log_likelihoods.softmax(0), prompt)
        if self._has_row_choices:
            # Characters, unlike tokens, do not depend on the model. The harness's `acc_norm` uses them too.
            lengths = torch.tensor([max(len(text), 1) for text in get_choice_texts(self._task, example)])
            prediction["prediction_norm"] = class_names[int((log_likelihoods / lengths).argmax())]
        return prediction


class GenerationPredictor:
    """Generates text by greedy decoding. `task` must have `max_tokens` and `new_tokens` resolved."""

    def __init__(
        self, model: HuggingFaceModel, task: EvalTaskConfig, *, computes_perplexity: bool, strips_speaker_labels: bool
    ) -> None:
        self._model = model
        self._task = task
        self._computes_perplexity = computes_perplexity
        self._strips_speaker_labels = strips_speaker_labels
        self._max_length = task.max_tokens or 0
        self._max_new_tokens = task.new_tokens or 0
        self._tokenizer = model.base_model.tokenizer
        self._prompt_encoder = _create_encoder(task, self._tokenizer)
        end_of_turn_ids = ChatEncoder(self._tokenizer).end_of_turn_ids if task.is_chat else []
        self._eos_token_ids = list(dict.fromkeys([*model.eos_token_ids, *end_of_turn_ids]))
        # A token that is decoded alone may be part of a multi-byte character.
        self._final_stop_characters = {stop_string[-1] for stop_string in task.stop} | {"\N{REPLACEMENT CHARACTER}"}
        self._can_end_stop_string: dict[int, bool] = {}

    def predict_examples(self, examples: Sequence[Row]) -> list[Prediction]:
        if self._strips_speaker_labels:
            examples = list(map(_strip_speaker_labels, examples))
        prompts = _encode_prompts(self._prompt_encoder, examples)
        requests = [
            GenerationRequest(prompt.token_ids, min(self._max_new_tokens, self._max_length - len(prompt.token_ids)))
            for prompt in prompts
        ]
        sampler = Sampler(
            completion_count=1,
            temperature=0,
            eos_token_ids=self._eos_token_ids,
            max_cache_tokens=self._model.compute_max_cache_tokens(),
            no_repeat_ngram_size=self._task.no_repeat,
            is_complete=self._has_stop_string if self._task.stop else None,
        )
        completions = sampler.generate_completions(self._model.load_model(), requests)

        predictions: list[Prediction] = []
        for prompt, (token_ids,) in zip(prompts, completions, strict=True):
            text = apply_stop_strings(self._decode_tokens(token_ids), self._task.stop)
            is_finished = token_ids[-1] in self._eos_token_ids or self._has_stop_string(token_ids)
            truncation = describe_truncation(prompt.is_truncated, prompt.dropped_example_count)
            predictions.append({"prediction": convert_to_text(text, "An output"), **truncation, "ended": is_finished})
        if self._computes_perplexity:
            self._add_likelihoods(examples, predictions)
        return predictions

    def _decode_tokens(self, token_ids: list[int]) -> str:
        return str(self._tokenizer.decode(token_ids, skip_special_tokens=True))

    def _has_stop_string(self, token_ids: list[int]) -> bool:
        """Decode the whole completion only if its last token can end a stop string."""
        last_token_id = token_ids[-1]
        if last_token_id not in self._can_end_stop_string:
            characters = {" ", *self._decode_tokens([last_token_id])}  # Decoding may have dropped a leading space.
            self._can_end_stop_string[last_token_id] = not self._final_stop_characters.isdisjoint(characters)
        if not self._can_end_stop_string[last_token_id]:
            return False
        text = self._decode_tokens(token_ids).lstrip()
        return any(stop_string in text for stop_string in self._task.stop)

    def _add_likelihoods(self, examples: Sequence[Row], predictions: list[Prediction]) -> None:
        """Add each reference's log-likelihood given its prompt, and each output's unconditional (paper) perplexity."""
        encoded_references = self._prompt_encoder.encode_answers([example.target for example in examples])
        # The EOS token is scored only if it is the whole reference.
        references = [token_ids[:-1][: self._max_length // 2] or token_ids for token_ids in encoded_references]
        prompts = _encode_prompts(self._prompt_encoder, examples, references)
        reference_pairs = [(prompt.token_ids, reference) for prompt, reference in zip(prompts, references, strict=True)]

        output_texts = [prediction["prediction"] for prediction in predictions]
        encoding = self._tokenizer(output_texts, add_special_tokens=False, split_special_tokens=True, verbose=False)
        outputs = [token_ids[: self._max_length] for token_ids in encoding.input_ids]
        start_token_id = get_start_token_id(self._tokenizer)
        output_pairs = [([start_token_id], output) for output in outputs if output]

        log_likelihoods = compute_log_likelihoods(self._model.load_model(), [*reference_pairs, *output_pairs])
        _check_finite(torch.tensor(log_likelihoods))
        reference_log_likelihoods = log_likelihoods[: len(reference_pairs)]
        output_log_likelihoods = iter(log_likelihoods[len(reference_pairs) :])
        for prediction, reference, log_likelihood, output in zip(
            predictions, references, reference_log_likelihoods, outputs, strict=True
        ):
            prediction["log_likelihood"] = log_likelihood
            prediction["tokens"] = len(reference)
            prediction["bytes"] = len(str(self._tokenizer.decode(reference)).lstrip().encode())
            prediction["paper_perplexity"] = math.exp(-next(output_log_likelihoods) / len(output)) if output else None


def _strip_speaker_labels(example: Row) -> Row:
    prompt = released.strip_speaker_labels(example.fields["prompt"])
    fewshot_examples = tuple(map(_strip_speaker_labels, example.fewshot_examples))
    return dataclasses.replace(example, fields=example.fields | {"prompt": prompt}, fewshot_examples=fewshot_examples)


def _create_encoder(task: EvalTaskConfig, tokenizer: Any) -> _Encoder:
    if task.num_fewshot:
        return fewshot.FewshotPromptEncoder(task, tokenizer, task.num_fewshot, task.fewshot_delimiter)
    return create_prompt_encoder(task, tokenizer)


def _encode_prompts(encoder: _Encoder, examples: Sequence[Row], answers: Sequence[list[int]] = ()) -> list[Prompt]:
    prompts = encoder.encode_prompts(list(map(fewshot.merge_fields, examples)), answers)
    if None in prompts:
        source_location = examples[prompts.index(None)].source_location
        raise UserError(
            f"{source_location}: too little of the input fits in max_tokens. Lower the task's answer_tokens."
        )
    return [prompt for prompt in prompts if prompt]


def _build_class_prediction(class_names: list[str], probabilities: torch.Tensor, prompt: Prompt) -> Prediction:
    _check_finite(probabilities)
    return {
        "prediction": class_names[int(probabilities.argmax())],
        **describe_truncation(prompt.is_truncated, prompt.dropped_example_count),
        "probabilities": dict(zip(class_names, probabilities.tolist(), strict=True)),
    }


def _check_finite(outputs: torch.Tensor) -> None:
    if not outputs.isfinite().all():
        raise UserError("The model's outputs are not finite. Its weights may be corrupt.")
