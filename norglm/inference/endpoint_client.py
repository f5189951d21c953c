"""Client for an OpenAI-compatible endpoint. The API key is read from the environment, and never stored or printed."""

import os
import re
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from requests.exceptions import ChunkedEncodingError, ContentDecodingError
from urllib3.exceptions import InvalidHeader
from urllib3.util import Retry

from norglm.errors import UserError
from norglm.inference.endpoint_config import EndpointConfig

_TRANSIENT_STATUS_CODES = (408, 409, 429, 500, 502, 503, 504)
_TRANSIENT_EXCEPTIONS = (requests.ConnectionError, requests.Timeout, ChunkedEncodingError, ContentDecodingError)
_MAX_BACKOFF_SECONDS = 120
_MAX_RETRY_AFTER_SECONDS = 240  # Six such delays stay within the other ranks' collective timeout.
_REASONING_BUDGETS = (0, 4096, 16_384, 32_768)  # Tokens allowed for reasoning, in addition to the answer's.


class Completion(NamedTuple):
    text: str
    is_finished: bool
    """False if generation reached the token limit."""


class _ParsedResponse(NamedTuple):
    completion: Completion
    is_truncated_by_reasoning: bool


class PromptTooLongError(UserError):
    """The prompt exceeds the context length of the served model."""


class EndpointClient:
    def __init__(self, config: EndpointConfig, model_name: str) -> None:
        self._config = config
        self._model_name = model_name
        base_url = (config.url or "").rstrip("/")
        self._url = f"{base_url}/chat/completions" if config.chat else f"{base_url}/completions"

        # OPENAI_API_KEY must not be sent to any other host by default.
        is_openai = urlsplit(base_url).hostname == "api.openai.com"
        self._key_variable = config.key_variable or ("OPENAI_API_KEY" if is_openai else "NORGLM_API_KEY")
        self._api_key = os.environ.get(self._key_variable, "").strip()
        is_key_missing = not self._api_key and (config.key_variable or is_openai)
        if is_key_missing or not re.fullmatch(r"[!-~]*", self._api_key):
            # The value of key_variable is not printed, since it may be the key itself.
            variable = "that endpoint.key_variable names" if config.key_variable else self._key_variable
            raise UserError(f"Set the environment variable {variable} to the endpoint's API key, and nothing else.")

        # These three are updated as the server's responses reveal what the model supports.
        self._max_tokens_parameter = "max_completion_tokens" if is_openai and config.chat else "max_tokens"
        self._accepts_temperature = True
        self._first_budget_index = 0

        self._session = requests.Session()
        self._session.mount(f"{urlsplit(self._url).scheme}://", HTTPAdapter(pool_maxsize=config.parallel))

    def map_concurrently[T, U](self, function: Callable[[T], U], items: Sequence[T]) -> list[U]:
        """Apply `function` to `items` in `endpoint.parallel` threads. An exception cancels the pending calls."""
        with ThreadPoolExecutor(self._config.parallel) as executor:
            return list(executor.map(function, items))

    def complete_prompt(self, prompt: str | dict[str, Any], max_new_tokens: int) -> Completion:
        """Decode greedily, if the model allows it. Reasoning tokens do not count towards `max_new_tokens`.

        `prompt` is a text, or the `messages` and `tools` of a chat request.
        """
        for reasoning_budget in _REASONING_BUDGETS[self._first_budget_index :]:
            completion, is_truncated_by_reasoning = self._request_completion(prompt, max_new_tokens, reasoning_budget)
            if not is_truncated_by_reasoning:
                return completion
            self._first_budget_index = 1
        if completion.text:
            return completion
        problem = f"returned no answer within {reasoning_budget:,} reasoning tokens"
        raise self._build_error(problem, f"model {self._model_name}")

    def _request_completion(
        self, prompt: str | dict[str, Any], max_new_tokens: int, reasoning_budget: int
    ) -> _ParsedResponse:
        """Send one request. A prompt that the server's content filter blocks gets an empty completion."""
        is_chat = self._config.chat
        body: dict[str, Any] = {"messages": [{"role": "user", "content": prompt}]} if is_chat else {"prompt": prompt}
        body = dict(prompt) if isinstance(prompt, dict) else body
        body |= {"model": self._model_name, self._max_tokens_parameter: max_new_tokens + reasoning_budget}
        if self._accepts_temperature:
            body["temperature"] = 0
        response = self._post_with_retries(body)

        status = response.status_code
        if status == 400 and self._drop_unsupported_parameter(body, response.text):
            return self._request_completion(prompt, max_new_tokens, reasoning_budget)
        if status == 400 and "content_filter" in response.text:
            return _ParsedResponse(Completion("", is_finished=True), is_truncated_by_reasoning=False)
        if status in (400, 413) and re.search(r"context.(length|size|window)|too (long|large)", response.text):
            raise self._build_error("rejected a prompt as too long", response.text, PromptTooLongError)
        if status != 200:
            advice = f" for the API key in {self._key_variable}" if status in (401, 403) else ""
            raise self._build_error(f"returned status {status}{advice}", response.text)
        try:
            return _parse_response(response.json(), is_chat, max_new_tokens)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self._build_error("returned a response that is not in OpenAI's format", response.text) from None

    def _drop_unsupported_parameter(self, body: dict[str, Any], error_text: str) -> bool:
        """Return whether to resend the request. OpenAI's reasoning models reject `temperature` and `max_tokens`."""
        if not re.search("unsupported|not support", error_text, re.IGNORECASE):
            return False
        if "temperature" in body and "temperature" in error_text:
            self._accepts_temperature = False
            return True
        if "max_tokens" in body and "max_completion_tokens" in error_text:
            self._max_tokens_parameter = "max_completion_tokens"
            return True
        return False

    def _post_with_retries(self, body: dict[str, Any]) -> requests.Response:
        """Retry transient errors with exponential backoff, or after the delay in the `Retry-After` header.

        `HTTPAdapter(max_retries=...)` is not sufficient: it does not retry a response whose body is interrupted.
        """
        retry_count = 0
        while True:
            can_retry = retry_count < self._config.retries
            try:
                response = self._session.post(
                    self._url,
                    json=body,
                    auth=self._add_authorization,
                    timeout=self._config.timeout_seconds,
                    allow_redirects=False,
                )
            except requests.RequestException as error:
                if not (can_retry and isinstance(error, _TRANSIENT_EXCEPTIONS)):
                    raise self._build_error(f"did not respond in {retry_count + 1} attempts", str(error)) from None
                requested_delay = 0.0
            else:
                if not (can_retry and _is_transient_response(response)):
                    return response
                requested_delay = _parse_retry_after(response.headers.get("Retry-After", "0"))
            backoff = min(2**retry_count, _MAX_BACKOFF_SECONDS) if retry_count else 0
            time.sleep(requested_delay or backoff)
            retry_count += 1

    def _add_authorization(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        """Add the API key. Passing this as `auth` stops requests from using the credentials in ~/.netrc."""
        if self._api_key:
            request.headers["Authorization"] = f"Bearer {self._api_key}"
        return request

    def _build_error(self, problem: str, detail: str, error_class: type[UserError] = UserError) -> UserError:
        if self._api_key:
            detail = detail.replace(self._api_key, "***")
        detail = " ".join(detail.split())[:300]
        return error_class(f"endpoint.url: {self._url} {problem} ({detail}). Run the same command to resume.")


def _is_transient_response(response: requests.Response) -> bool:
    is_temporarily_too_large = response.status_code == 413 and "Retry-After" in response.headers
    return response.status_code in _TRANSIENT_STATUS_CODES or is_temporarily_too_large


def _parse_retry_after(header: str) -> float:
    """Return the delay in seconds, or 0 if `header` is invalid. Some servers send non-standard fractional seconds."""
    is_number = re.fullmatch(r"\s*\d+(\.\d+)?\s*", header)
    try:
        return min(float(header) if is_number else Retry().parse_retry_after(header), _MAX_RETRY_AFTER_SECONDS)
    except InvalidHeader:
        return 0


def _parse_response(response: dict[str, Any], is_chat: bool, max_new_tokens: int) -> _ParsedResponse:
    choice = response["choices"][0]
    message = choice["message"] if is_chat else {"content": choice["text"]}
    usage = response.get("usage") or {}
    # A server with no reasoning parser leaves the reasoning in the content.
    text, think_block_count = re.subn(r"\A\s*<think>.*?(</think>|\Z)", "", message["content"] or "", flags=re.DOTALL)
    if reasoning_tokens := (usage.get("completion_tokens_details") or {}).get("reasoning_tokens"):
        is_answer_short = usage.get("completion_tokens", 0) - reasoning_tokens < max_new_tokens
    else:
        is_answer_short = bool(think_block_count or message.get("reasoning") or message.get("reasoning_content"))
    is_finished = choice.get("finish_reason") != "length"
    completion = Completion(text.encode(errors="replace").decode(), is_finished)
    return _ParsedResponse(completion, is_truncated_by_reasoning=is_answer_short and not is_finished)
