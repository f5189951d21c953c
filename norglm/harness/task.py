"""Builds a task's requests, and scores a model's responses, with the task's own prompts, filters and metrics."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
from lm_eval.api.metrics import mean
from lm_eval.defaults import DEFAULT_OTHER_SEED

from norglm.errors import UserError
from norglm.harness.catalog import TaskCatalog, TaskVariant, select_dataset_variants
from norglm.harness.generation_options import parse_generation_options
from norglm.harness.library_context import call_harness
from norglm.run.progress import log_info

Example = list[Any]
"""The harness's requests (`Instance`) for one document, such as one for each choice."""
Record = dict[str, Any]
"""An example's `responses`, its `metrics` and whether it was `truncated`. It is JSON-serializable."""

_TUPLE_KEY = "__tuple__"
_BERTSCORE_FUNCTION = "bertscore_f1"
_ERRANT_ADVICE = "Run `pip install errant` and `python -m spacy download en_core_web_sm`."
_PLACEHOLDER_RESPONSES = {"loglikelihood": (-1.0, False), "loglikelihood_rolling": -1.0, "generate_until": "Et svar."}


class MetricUnavailableError(UserError):
    """A task's primary metric cannot be computed with the installed packages."""


class Response(NamedTuple):
    value: Any
    """What the harness expects for the request's type."""
    is_truncated: bool = False
    """Whether the request exceeded the model's maximum sequence length."""


class PromptOptions(NamedTuple):
    num_fewshot: int | None = None
    """None keeps the task's default. A task that sets 0 always has no few-shot examples."""
    limit: int | None = None
    seed: int = 0
    """Selects the few-shot examples. 0 gives those of the harness's default seed."""
    apply_chat_template: Callable[..., str] | None = None


class LoadedTask:
    """A variant whose dataset has been read."""

    def __init__(self, variant: TaskVariant) -> None:
        self.variant = variant
        with call_harness(f"{variant.name}: cannot load the task"):
            self._task = variant.build_task()
        if getattr(self._task, "UNSAFE_CODE", False) or getattr(self._task, "MULTIMODAL", False):
            raise UserError(f"{variant.name} executes generated code or is multimodal, which norglm does not support.")
        self._default_num_fewshot = self._task.get_config("num_fewshot")
        self._metric_globals = getattr(self._task.config.process_results, "__globals__", {})
        has_other_metric = not (variant.task.primary_metric or _BERTSCORE_FUNCTION).startswith(_BERTSCORE_FUNCTION)
        self._omits_bertscore = has_other_metric and _BERTSCORE_FUNCTION in self._metric_globals

    def read_documents(self) -> list[dict[str, Any]]:
        """Return the rows of the split that is evaluated."""
        with call_harness(f"{self.variant.name}: cannot read the test set"):
            return list(self._task.eval_docs)

    def build_examples(self, options: PromptOptions) -> list[Example]:
        """Build the requests as `lm_eval` does. They do not depend on the weights, so they can be scored repeatedly."""
        uses_default = options.num_fewshot is None or self._default_num_fewshot == 0
        num_fewshot = (self._default_num_fewshot or 0) if uses_default else options.num_fewshot
        with call_harness(f"{self.variant.name}: cannot build the prompts with num_fewshot={num_fewshot}"):
            self._task.set_config(key="num_fewshot", value=num_fewshot)
            self._task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED + options.seed)
            self._task.build_all_requests(
                limit=options.limit,
                apply_chat_template=bool(options.apply_chat_template),
                fewshot_as_multiturn=bool(options.apply_chat_template),
                chat_template=options.apply_chat_template,
            )
        examples = defaultdict(list)
        for request in self._task.instances:
            examples[request.doc_id].append(request)
        return [sorted(example, key=lambda request: request.idx) for example in examples.values()]

    def find_correct_choices(self, request: Any) -> tuple[int, list[int]]:
        """Return the number of choices of the document of `request`, and the indices of its target.

        The text of a likelihood task is its only choice.
        """
        task = self._task
        if task.OUTPUT_TYPE != "multiple_choice":
            return 1, [0]
        with call_harness(f"{self.variant.name}: cannot find the correct choice of example {request.doc_id}"):
            choices = list(task.doc_to_choice(request.doc))
            target = task.doc_to_text(request.doc) if task.multiple_input else task.doc_to_target(request.doc)
            targets = target if isinstance(target, list) else [target]
            indices = {choices.index(item) if isinstance(item, str) else int(item) for item in targets}
            if not (indices and indices <= set(range(len(choices)))):
                raise ValueError(f"the target is {target}, and there are {len(choices)} choices")
        return len(choices), sorted(indices)

    def format_reference(self, request: Any, uses_chat_template: bool) -> str:
        """Return the first reference of a generation request, as the text that continues its prompt."""
        task = self._task
        with call_harness(f"{self.variant.name}: cannot find the reference of example {request.doc_id}"):
            target = task.doc_to_target(request.doc)
            reference = target[0] if isinstance(target, list) else target
            if isinstance(reference, int) and task.config.doc_to_choice:
                reference = task.doc_to_choice(request.doc)[reference]
        starts_turn = uses_chat_template and not task.config.gen_prefix
        needs_delimiter = request.args[0][-1:].strip() and not (starts_turn or str(reference)[:1].isspace())
        return f"{task.config.target_delimiter if needs_delimiter else ''}{reference}"

    def score_examples(
        self, examples: Sequence[Example], answer_requests: Callable[[list[Any]], list[Response]]
    ) -> list[Record]:
        """Return a record for each of `examples`. `answer_requests` is usually that method of a `HarnessBackend`."""
        requests = [request for example in examples for request in example]
        responses = iter(answer_requests([request for request in requests for _ in range(request.repeats)]))
        records = []
        for example in examples:
            is_truncated = False
            for request in example:
                request_responses = [next(responses) for _ in range(request.repeats)]
                request.resps = [response.value for response in request_responses]
                is_truncated |= any(response.is_truncated for response in request_responses)
            records.append({"responses": [request.resps for request in example], "truncated": is_truncated})

        with call_harness(f"{self.variant.name}: cannot compute the metrics"), self._disable_bertscore():
            self._task._instances = requests  # The filters apply to these.
            self._task.apply_filters()
            for example, record in zip(examples, records, strict=True):
                record["metrics"] = _encode_value(self._compute_metrics(example))
        return records

    def aggregate_records(self, records: Sequence[Record]) -> dict[str, float]:
        """Return the value of each metric over `records`, in the order of the definition."""
        definition_order = {name: index for index, name in enumerate(self._task.aggregation())}
        names = dict.fromkeys(name for record in records for name in record["metrics"])
        ordered_names = sorted(names, key=lambda name: definition_order.get(name.partition(",")[0], math.inf))
        return {name: self.aggregate_metric(name, records) for name in ordered_names}

    def aggregate_metric(self, name: str, records: Sequence[Record]) -> float:
        values = [_decode_value(record["metrics"][name]) for record in records if name in record["metrics"]]
        with call_harness(f"{self.variant.name}: cannot aggregate {name}"):
            return float(self._get_aggregation(name)(values))

    def is_mean_metric(self, name: str) -> bool:
        """Return whether the metric is a mean over examples, and not a corpus-level statistic such as BLEU."""
        return self._get_aggregation(name) is mean

    def select_primary_metric(self, scores: dict[str, float]) -> str:
        expected_name = self.variant.task.primary_metric
        for name in scores:
            if expected_name in (None, name.partition(",")[0]):
                return name
        raise UserError(f"{self.variant.name}: primary_metric is {expected_name}, and it has {', '.join(scores)}.")

    def check_scoring(self, options: PromptOptions) -> None:
        """Score a placeholder response to one example, so that a metric's missing dependency fails without a model."""
        examples = self.build_examples(options._replace(limit=1))
        for request in examples[0]:
            if request.request_type == "generate_until":
                parse_generation_options(request.args[1], self.variant.name)
        records = self.score_examples(
            examples, lambda requests: [Response(_PLACEHOLDER_RESPONSES[request.request_type]) for request in requests]
        )
        scores = self.aggregate_records(records)
        name = self.select_primary_metric(scores)
        # NorEval returns NaN if ERRANT is not installed. Other tasks' metrics may be undefined for one example.
        if self.variant.task.category and math.isnan(scores[name]):
            advice = _ERRANT_ADVICE if name.startswith("errant") else "Install the packages that it needs."
            raise MetricUnavailableError(f"{self.variant.task.name}: the metric {name} is NaN. {advice}")

    def _disable_bertscore(self) -> AbstractContextManager[object]:
        """Replace the function behind NorSumm's secondary metric, which no score depends on.

        It runs BERT on the CPU for each sample and reference. With transformers 5, bert-score 0.3.13 also raises an
        exception for an empty sample.
        """
        if not self._omits_bertscore:
            return nullcontext()
        return mock.patch.dict(self._metric_globals, {_BERTSCORE_FUNCTION: lambda *arguments, **options: 0.0})

    def _get_aggregation(self, name: str) -> Any:
        return self._task.aggregation().get(name.partition(",")[0], mean)

    def _compute_metrics(self, example: Example) -> dict[str, Any]:
        """Return the metrics by name, which is followed by the filter's name if the task has several."""
        metrics = {}
        filter_names = list(example[0].filtered_resps)
        for filter_name in filter_names:
            responses = [request.filtered_resps[filter_name] for request in example]
            for name, value in self._task.process_results(example[0].doc, responses).items():
                # NorEval declares a slow bootstrap of each corpus-level metric as another metric.
                if not (name.endswith("_stderr") or (self._omits_bertscore and name.startswith(_BERTSCORE_FUNCTION))):
                    metrics[f"{name},{filter_name}" if len(filter_names) > 1 else name] = value
        return metrics


def check_tasks(catalog: TaskCatalog, options: PromptOptions) -> tuple[list[TaskVariant], list[str]]:
    """Download the selected tasks' datasets and metric resources. Return the variants, and the skipped tasks' names.

    Without `only`, a task whose primary metric is unavailable is skipped. Any other failure raises `UserError`.
    """
    variants = catalog.select_variants()
    skipped_names = []
    for variant in select_dataset_variants(variants):
        task = LoadedTask(variant)
        try:
            task.check_scoring(options)
        except UserError as error:
            if catalog.selection.only or not isinstance(error, MetricUnavailableError):
                raise UserError(f"{error} To skip the task, add {variant.task.name} to exclude=.") from error
            if variant.task.name not in skipped_names:
                log_info(f"Skipping {error} The same command then adds the task, and completes the averages.")
                skipped_names.append(variant.task.name)
    return [variant for variant in variants if variant.task.name not in skipped_names], skipped_names


def _encode_value(value: Any) -> Any:
    """Convert `value` to JSON types. Tuples are marked, since an aggregation may hash them."""
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    if isinstance(value, tuple):
        return {_TUPLE_KEY: list(map(_encode_value, value))}
    if isinstance(value, dict):
        return {key: _encode_value(item) for key, item in value.items()}
    return list(map(_encode_value, value)) if isinstance(value, list) else value


def _decode_value(value: Any) -> Any:
    if isinstance(value, dict):
        if _TUPLE_KEY in value:
            return tuple(map(_decode_value, value[_TUPLE_KEY]))
        return {key: _decode_value(item) for key, item in value.items()}
    return list(map(_decode_value, value)) if isinstance(value, list) else value
