"""Generates suggestions in worker processes, so that a slow or crashing model cannot delay the server."""

import asyncio
import functools
import multiprocessing
import os
import signal
import tempfile
import threading
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool

from norglm.annotate.config import SuggestionConfig, SuggestionKind
from norglm.annotate.tasks.qa_summary import Suggestion
from norglm.evaluate.backends.base import ModelBackend, apply_stop_strings
from norglm.evaluate.backends.endpoint import EndpointBackend
from norglm.evaluate.config import EvalTaskConfig
from norglm.models.path_resolution import resolve_model_path
from norglm.redaction import redact_text
from norglm.run.model_card import redact_path
from norglm.run.progress import log_info
from norglm.tasks.reading import Row

_STOP_STRINGS = {"question": ["\n"], "answer": ["\nSpørsmål:", "\n\n"], "summary": ["\n\n"]}
_MAX_WORKERS = 8


class SuggestionService:
    def __init__(self, config: SuggestionConfig) -> None:
        self._config = config
        # These raise `UserError` for a missing API key or model directory.
        if config.endpoint.url:
            EndpointBackend(config.endpoint, config.model)
        else:
            resolve_model_path(config.model, "suggestions.model")
        self._model_name = config.model if config.endpoint.url else redact_path(config.model)
        self._executor: ProcessPoolExecutor | None = None

    def start_workers(self) -> ProcessPoolExecutor:
        """Start loading the model in the background, unless that was already done."""
        if not self._executor:
            worker_count = min(self._config.endpoint.parallel, _MAX_WORKERS) if self._config.endpoint.url else 1
            self._executor = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), _initialize_worker)
            self._executor.submit(_preload_backend, self._config).add_done_callback(_log_preload_failure)
        return self._executor

    def stop_workers(self) -> None:
        if executor := self._executor:
            self._executor = None
            # `ProcessPoolExecutor.kill_workers` is new in Python 3.14.
            processes = list((executor._processes or {}).values())
            executor.shutdown(wait=False, cancel_futures=True)
            for process in processes:
                process.kill()

    async def generate_suggestion(self, kind: SuggestionKind, fields: dict[str, str]) -> Suggestion | None:
        """Return None on any failure. The cause goes to the server's log, and never to the browser."""
        executor = self.start_workers()
        try:
            future = asyncio.wrap_future(executor.submit(_generate_text, self._config, kind, fields))
            text = await asyncio.wait_for(future, self._config.endpoint.timeout_seconds)
        except Exception as error:
            if isinstance(error, BrokenProcessPool) and executor is self._executor:
                self.stop_workers()  # The next request starts new ones.
            _log_failure(error)
            return None
        return Suggestion(text=text, model=self._model_name) if text else None


def _log_preload_failure(future: Future[None]) -> None:
    error = None if future.cancelled() else future.exception()
    if error and not isinstance(error, BrokenProcessPool):
        _log_failure(error)


def _log_failure(error: BaseException) -> None:
    cause = str(error).removesuffix(" Run the same command to resume.") or type(error).__name__
    log_info(f"suggestions: {redact_text(cause)}")


def _initialize_worker() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # A terminal sends Ctrl+C to the workers too.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Release the model's memory even if the server is killed."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _preload_backend(config: SuggestionConfig) -> None:
    _load_backend(config)


@functools.cache
def _load_backend(config: SuggestionConfig) -> ModelBackend:
    if config.endpoint.url:
        return EndpointBackend(config.endpoint, config.model)

    from norglm.distributed.job import Job, set_up_process
    from norglm.evaluate.backends.huggingface import HuggingFaceBackend
    from norglm.evaluate.backends.huggingface_model import HuggingFaceModel, ModelReference
    from norglm.evaluate.nlebench.config import NlebenchRecipe

    with tempfile.TemporaryDirectory() as unused_directory:
        recipe = NlebenchRecipe(model=config.model, out=unused_directory, tasks={})
        job = Job(recipe, *set_up_process(recipe))
        model = HuggingFaceModel(job, ModelReference("suggestions.model", config.model))
    model.load_model()
    return HuggingFaceBackend(model, computes_perplexity=False, uses_chat_template=None)


def _generate_text(config: SuggestionConfig, kind: SuggestionKind, fields: dict[str, str]) -> str:
    backend = _load_backend(config)
    task = EvalTaskConfig(
        prompt=getattr(config, kind), answer="suggestion", new_tokens=config.new_tokens, stop=_STOP_STRINGS[kind]
    )
    example = Row("the article", {name: fields[name] for name in task.field_names}, "", "")
    (prediction,) = backend.create_predictor(task, []).predict([example])
    text: str = prediction["prediction"]
    # A chat endpoint ignores the task's stop strings, and may reply with several questions.
    return (apply_stop_strings(text, task.stop) if kind == "question" else text).strip()
