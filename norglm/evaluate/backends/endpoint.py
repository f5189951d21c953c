"""The backend for a model behind an endpoint, which returns only text."""

import dataclasses
import functools
import re
import string
from collections.abc import Callable, Iterable

from norglm.errors import UserError
from norglm.evaluate.backends.base import (
    Prediction,
    TaskPredictor,
    apply_stop_strings,
    check_label_words,
    describe_truncation,
    get_choice_texts,
    verbalize_fewshot_labels,
)
from norglm.evaluate.config import EvalTaskConfig
from norglm.inference.endpoint_client import Completion, EndpointClient, PromptTooLongError
from norglm.inference.endpoint_config import EndpointConfig
from norglm.io import files
from norglm.tasks import chat_prompts, fewshot, labels
from norglm.tasks.config import SavedTask
from norglm.tasks.conversations import Conversation, format_openai_request
from norglm.tasks.reading import Row, convert_to_text

_DEFAULT_MAX_NEW_TOKENS = 256
_LABEL_MAX_NEW_TOKENS = 16
_MIN_FIELD_CHARACTERS = 100
_CHOICES_FIELD = "choices#"


class EndpointBackend:
    def __init__(self, config: EndpointConfig, model_name: str) -> None:
        self.name = model_name
        # Two servers may use the same name for different weights.
        self.fingerprint = files.hash_values(model_name, config.chat, config.identity or config.url)
        self.saved_task: SavedTask | None = None
        self.chunk_size = 32
        self._client = EndpointClient(config, model_name)
        self._is_chat = config.chat

    def create_predictor(self, task: EvalTaskConfig, references: list[str]) -> TaskPredictor:
        if task.is_chat and not self._is_chat:
            raise UserError("endpoint.chat is false, but conversations need /chat/completions. Set it to true.")
        if task.choices:
            method = "endpoint, naming a choice's number"
            predict_example = functools.partial(self._predict_choice, task)
        elif task.label:
            check_label_words(task)
            method = "endpoint, naming a class"
            predict_example = functools.partial(self._predict_label, task)
        else:
            method = "endpoint"
            generation_settings = {
                "new_tokens": task.new_tokens or _DEFAULT_MAX_NEW_TOKENS,
                "no_repeat": 0,
                "stop": [] if self._is_chat else task.stop,
            }
            task = task.model_copy(update=generation_settings)
            predict_example = functools.partial(self._predict_text, task)
        return TaskPredictor(task, method, functools.partial(self._client.map_concurrently, predict_example))

    def unload_model(self) -> None:
        """Do nothing: the model is remote."""

    def _predict_text(self, task: EvalTaskConfig, example: Row) -> Prediction:
        completion, truncation = self._complete_example(task, example, task.new_tokens or 0)
        text = apply_stop_strings(completion.text, task.stop)
        return {
            "prediction": convert_to_text(text, "An output"),
            **truncation,
            "ended": completion.is_finished or text != completion.text.lstrip(),
        }

    def _predict_label(self, task: EvalTaskConfig, example: Row) -> Prediction:
        def list_words(row: Row) -> Row:
            return _add_choices_field(row, ", ".join(get_choice_texts(task, row)))

        prompt = task.question or f"{task.prompt}\nSvar med ett av disse: {{{_CHOICES_FIELD}}}.\nSvar:"
        reply = self._request_class(task, prompt, verbalize_fewshot_labels(task, example), list_words)
        return {"prediction": _parse_class_name(reply["reply"], task, get_choice_texts(task, example))} | reply

    def _predict_choice(self, task: EvalTaskConfig, example: Row) -> Prediction:
        def number_choices(row: Row) -> Row:
            listing = "\n".join(f"{number}. {choice}" for number, choice in enumerate(row.choices, 1))
            return dataclasses.replace(_add_choices_field(row, listing), target=str(row.choices.index(row.target) + 1))

        prompt = (
            f"{task.question or task.prompt}\n{{{_CHOICES_FIELD}}}\nSvar med nummeret til riktig alternativ.\nSvar:"
        )
        reply = self._request_class(task, prompt, example, number_choices)
        numbers = [str(number) for number in range(1, len(example.choices) + 1)]
        numbered_task = task.model_copy(update={"labels": [[number] for number in numbers]})
        number = _parse_class_name(reply["reply"], numbered_task, numbers)
        return {"prediction": example.choices[int(number) - 1] if number else ""} | reply

    def _request_class(
        self, task: EvalTaskConfig, prompt: str, example: Row, add_choices: Callable[[Row], Row]
    ) -> Prediction:
        """Send `prompt`, after applying `add_choices` to `example` and to its few-shot examples."""
        fewshot_examples = tuple(map(add_choices, example.fewshot_examples))
        example = dataclasses.replace(add_choices(example), fewshot_examples=fewshot_examples)
        question_task = task.model_copy(update={"prompt": prompt})
        completion, truncation = self._complete_example(question_task, example, _LABEL_MAX_NEW_TOKENS)
        return {**truncation, "probabilities": None, "reply": completion.text}

    def _complete_example(
        self, task: EvalTaskConfig, example: Row, max_new_tokens: int
    ) -> tuple[Completion, Prediction]:
        """Return the completion, and the result of `describe_truncation`.

        The server's tokenizer is unknown, so the few-shot examples are dropped and then the longest field is
        shortened, until the server accepts the prompt.
        """
        if task.is_chat:
            conversation = chat_prompts.parse_prompt(example.fields)
            completion, is_truncated = self._complete_conversation(conversation, max_new_tokens)
            return completion, describe_truncation(is_truncated)
        complete_fields = fewshot.merge_fields(example)
        fields = dict(complete_fields)
        example_count = task.num_fewshot
        while True:
            template = string.Formatter().parse(fewshot.build_template(task, example_count, task.fewshot_delimiter))
            prompt = "".join(text + fields.get(name or "", "") for text, name, _, _ in template)
            truncation = describe_truncation(fields != complete_fields, task.num_fewshot - example_count)
            try:
                return self._client.complete_prompt(prompt, max_new_tokens), truncation
            except PromptTooLongError:
                if example_count:
                    example_count = example_count * 3 // 4
                    continue
                own_fields = (name for name in example.fields if name != _CHOICES_FIELD)
                longest_field = max(own_fields, key=lambda name: len(fields[name]))
                text = fields[longest_field]
                length = len(text) * 3 // 4
                if length < _MIN_FIELD_CHARACTERS:
                    raise
                fields[longest_field] = text[:length] if task.cut == "end" else text[-length:]

    def _complete_conversation(self, conversation: Conversation, max_new_tokens: int) -> tuple[Completion, bool]:
        remainder = conversation
        while True:
            try:
                completion = self._client.complete_prompt(format_openai_request(remainder), max_new_tokens)
            except PromptTooLongError:
                if not (shortened := chat_prompts.shorten_conversation(remainder)):
                    raise
                remainder = shortened
            else:
                return completion, remainder is not conversation


def _add_choices_field(row: Row, listing: str) -> Row:
    return dataclasses.replace(row, fields=row.fields | {_CHOICES_FIELD: listing})


def _parse_class_name(reply: str, task: EvalTaskConfig, label_words: list[str]) -> str:
    """Return the class that `reply` starts with, or else the only label word in it, or else an empty string."""
    normalized_words = list(map(labels.normalize_label, label_words))
    class_indices = labels.build_label_index(task) | {word: index for index, word in enumerate(normalized_words)}
    if prefix_match := re.match(rf"\W*{_build_word_pattern(class_indices)}", reply.casefold()):
        matched_words = {prefix_match[1]}
    else:
        matched_words = set(re.findall(rf"(?<!\w){_build_word_pattern(normalized_words)}", reply.casefold()))
    return task.class_names[class_indices[matched_words.pop()]] if len(matched_words) == 1 else ""


def _build_word_pattern(words: Iterable[str]) -> str:
    """Match any of `words`, longest first, so that "not entailment" is not parsed as "not"."""
    return rf"({'|'.join(map(re.escape, sorted(words, key=len, reverse=True)))})(?!\w)"
