"""A model backend for lm-evaluation-harness that runs a loaded model on norglm's inference engine.

It tokenizes and truncates as the harness's `hf` backend does, so both give the same results.
"""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import xxhash
from lm_eval import utils
from lm_eval.api.model import LM
from lm_eval.models.utils import postprocess_generated_text, resolve_max_length

from norglm.harness.generation_options import GenerationOptions, parse_generation_options
from norglm.harness.task import Response
from norglm.inference.log_likelihood import ContinuationPair, ContinuationScore, score_continuations
from norglm.inference.sampler import GenerationRequest, Sampler
from norglm.models.loading import get_start_token_id
from norglm.tasks.chat_template import render_conversation
from norglm.tasks.conversations import Conversation

_DEFAULT_MAX_CACHE_TOKENS = 2**14
_MAX_TOKENIZER_BATCH_SIZE = 2048


def render_chat(tokenizer: Any, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
    """Apply the chat template. Without `add_generation_prompt`, the last message is a reply that is to be continued."""
    if add_generation_prompt:
        return render_conversation(tokenizer, Conversation(messages), add_generation_prompt=True)
    return render_chat(tokenizer, messages[:-1]) + messages[-1]["content"]


class HarnessBackend(LM):  # type: ignore[misc]
    """`model` is a causal language model in evaluation mode. No method uses torch's random state or a collective.

    `before_forward` is called before each forward pass that computes log-likelihoods.
    """

    def __init__(
        self,
        model: Any,
        tokenizer: Any,
        *,
        eos_token_ids: Sequence[int] | None = None,
        max_length: int | None = None,
        max_cache_tokens: int = _DEFAULT_MAX_CACHE_TOKENS,
        seed: int = 0,
        before_forward: Callable[[], object] = lambda: None,
    ) -> None:
        super().__init__()
        self.model = model
        self.tokenizer = tokenizer
        self.max_length: int = max_length or resolve_max_length(model.config, tokenizer)
        self._device = model.device
        self._eos_token_ids = tuple(eos_token_ids or [tokenizer.eos_token_id])
        self._start_token_id = get_start_token_id(tokenizer)
        self._max_cache_tokens = max_cache_tokens
        self._seed = seed
        self._before_forward = before_forward
        self._decode_token = functools.cache(tokenizer.decode)

    @property
    def tokenizer_name(self) -> str:
        return str(self.tokenizer.name_or_path).replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.tokenizer.get_chat_template() if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        return render_chat(self.tokenizer, chat_history, add_generation_prompt)

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        return self._report_responses("loglikelihood", requests, self._score_continuations(requests))

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return self._report_responses("loglikelihood_rolling", requests, self._score_texts(requests))

    def generate_until(self, requests: list[Any]) -> list[str]:
        return self._report_responses("generate_until", requests, self._generate_texts(requests))

    def answer_requests(self, requests: list[Any]) -> list[Response]:
        """Return the response to each of the harness's `requests`, which may be of any type."""
        methods = {
            "loglikelihood": self._score_continuations,
            "loglikelihood_rolling": self._score_texts,
            "generate_until": self._generate_texts,
        }
        responses = {
            request_type: iter(method([request for request in requests if request.request_type == request_type]))
            for request_type, method in methods.items()
            if any(request.request_type == request_type for request in requests)
        }
        return [next(responses[request.request_type]) for request in requests]

    def _report_responses(self, request_type: str, requests: list[Any], responses: list[Response]) -> list[Any]:
        for request, response in zip(requests, responses, strict=True):
            self.cache_hook.add_partial(request_type, request.args, response.value)
        if truncated_count := sum(response.is_truncated for response in responses):
            logging.getLogger("lm_eval").warning(
                "%d requests exceeded max_length=%d, and were truncated.", truncated_count, self.max_length
            )
        return [response.value for response in responses]

    def _score_continuations(self, requests: list[Any]) -> list[Response]:
        text_pairs = list(dict.fromkeys(request.args for request in requests))
        responses = {}
        # `lm_eval` passes all requests at once, whose token ids would take gigabytes.
        for start in range(0, len(text_pairs), _MAX_TOKENIZER_BATCH_SIZE):
            batch = text_pairs[start : start + _MAX_TOKENIZER_BATCH_SIZE]
            pairs = self._encode_pairs(batch)
            for text_pair, (context, continuation), score in zip(batch, pairs, self._score_pairs(pairs), strict=True):
                responses[text_pair] = Response(tuple(score), len(context) + len(continuation) > self.max_length + 1)
        return [responses[request.args] for request in requests]

    def _encode_pairs(self, text_pairs: list[tuple[str, str]]) -> list[ContinuationPair]:
        """Encode each context with its continuation, and split the ids at the length of the context's own."""
        token_ids = self._encode_texts(
            text
            for context, continuation in text_pairs
            if context
            for text in (context.rstrip(), context + continuation)
        )
        pairs = []
        for context, continuation in text_pairs:
            context_ids = token_ids[context.rstrip()] if context else []
            continuation_ids = token_ids[context + continuation][len(context_ids) :] if context else []
            if not continuation_ids:  # There is no context, or its last token has absorbed the continuation.
                continuation_ids = self.tokenizer.encode(continuation, add_special_tokens=False)
            if not context_ids and continuation_ids[:1] == [self._start_token_id]:
                continuation_ids = continuation_ids[1:]
            pairs.append((context_ids or [self._start_token_id], continuation_ids))
        return pairs

    def _score_pairs(self, pairs: list[ContinuationPair]) -> list[ContinuationScore]:
        """Score `pairs` after truncating them on the left. An empty continuation has probability 1."""
        truncated_pairs = []
        for context, continuation in pairs:
            if continuation:
                token_ids = (context + continuation)[-self.max_length - 1 :]
                context_length = max(len(token_ids) - len(continuation), 1)
                truncated_pairs.append((token_ids[:context_length], token_ids[context_length:]))
        scores = iter(score_continuations(self.model, truncated_pairs, self._before_forward))
        return [next(scores) if continuation else ContinuationScore(0.0, True) for _, continuation in pairs]

    def _score_texts(self, requests: list[Any]) -> list[Response]:
        token_ids = self._encode_texts(request.args[0] for request in requests)
        windows_by_request = [
            [
                utils.make_disjoint_window(window)
                for window in utils.get_rolling_token_windows(
                    token_ids[request.args[0]], self._start_token_id, self.max_length, context_len=1
                )
            ]
            for request in requests
        ]
        scores = iter(self._score_pairs([window for windows in windows_by_request for window in windows]))
        return [Response(sum(next(scores).log_likelihood for _ in windows)) for windows in windows_by_request]

    def _generate_texts(self, requests: list[Any]) -> list[Response]:
        # The harness repeats one request object for each sample that it wants.
        indices_by_request = defaultdict(list)
        for index, request in enumerate(requests):
            indices_by_request[id(request)].append(index)
        groups = defaultdict(list)
        for indices in indices_by_request.values():
            request = requests[indices[0]]
            groups[parse_generation_options(request.args[1], request.task_name), len(indices)].append(indices)

        responses: dict[int, Response] = {}
        for (options, sample_count), group in groups.items():
            samples = self._sample_texts([requests[indices[0]] for indices in group], options, sample_count)
            for indices, request_samples in zip(group, samples, strict=True):
                responses.update(zip(indices, request_samples, strict=True))
        return [responses[index] for index in range(len(requests))]

    def _sample_texts(self, requests: list[Any], options: GenerationOptions, sample_count: int) -> list[list[Response]]:
        """Return `sample_count` responses to each of `requests`."""
        # The `hf` backend fails if `max_new_tokens` leaves no position for the prompt.
        has_space = options.max_new_tokens < self.max_length
        max_new_tokens = options.max_new_tokens if has_space else self.max_length // 2
        max_prompt_length = self.max_length - max_new_tokens
        token_ids = self._encode_texts(request.args[0] for request in requests)
        prompts = [token_ids[request.args[0]] or [self._start_token_id] for request in requests]
        generation_requests = [
            GenerationRequest(prompt[-max_prompt_length:], max_new_tokens, self._compute_seed(request))
            for request, prompt in zip(requests, prompts, strict=True)
        ]
        sampler = Sampler(
            sample_count,
            options.temperature,
            self._eos_token_ids,
            self._max_cache_tokens,
            options.no_repeat_ngram_size,
            self._build_stop_condition(options.stop_strings),
            options.top_p,
            options.top_k,
        )
        stop_strings = [*options.stop_strings, *filter(None, [self.tokenizer.eos_token])]
        responses = []
        for prompt, completions in zip(
            prompts, sampler.generate_completions(self.model, generation_requests), strict=True
        ):
            is_truncated = len(prompt) > max_prompt_length or not has_space
            texts = self.tokenizer.batch_decode(completions, skip_special_tokens=True)
            responses.append(
                [Response(postprocess_generated_text(text, stop_strings, None), is_truncated) for text in texts]
            )
        return responses

    def _compute_seed(self, request: Any) -> list[int]:
        """Return a seed that depends on neither the batch nor the rank."""
        return [self._seed, request.doc_id or 0, request.idx, xxhash.xxh3_64_intdigest(request.args[0].encode())]

    def _build_stop_condition(self, stop_strings: tuple[str, ...]) -> Callable[[list[int]], bool]:
        # U+FFFD stands for a part of a character.
        last_characters = {stop_string[-1] for stop_string in stop_strings} | {"\ufffd"}
        # Decoding a single token may strip its leading space.
        checks_every_token = " " in last_characters

        def contains_stop_string(completion: list[int]) -> bool:
            if not checks_every_token and last_characters.isdisjoint(self._decode_token(completion[-1])):
                return False
            text = self.tokenizer.decode(completion)
            return any(stop_string in text for stop_string in stop_strings)

        return contains_stop_string

    def _encode_texts(self, texts: Iterable[str]) -> dict[str, list[int]]:
        """Return the ids of each distinct text, with special tokens unless it starts with BOS, as a chat does."""
        start_token = self._decode_token(self._start_token_id)
        texts_by_flag = defaultdict(list)
        for text in dict.fromkeys(texts):
            texts_by_flag[not text.startswith(start_token)].append(text)
        token_ids: dict[str, list[int]] = {}
        for add_special_tokens, batch in texts_by_flag.items():
            encoding = self.tokenizer(
                batch, add_special_tokens=add_special_tokens, return_attention_mask=False, verbose=False
            )
            token_ids.update(zip(batch, encoding["input_ids"], strict=True))
        return token_ids
