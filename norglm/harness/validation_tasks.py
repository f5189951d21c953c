"""Reads the tasks of `validation.benchmarks`, before any model is loaded."""

from collections.abc import Callable
from typing import Any, NamedTuple

from norglm.harness.validation_config import BenchmarkValidationConfig


class LikelihoodRequest(NamedTuple):
    """The attributes of the harness's `Instance` that `HarnessBackend` reads to compute a log-likelihood."""

    request_type: str
    args: tuple[str, ...]
    """The context and the continuation, or only the text of a `loglikelihood_rolling` request."""


class LikelihoodExample(NamedTuple):
    requests: list[LikelihoodRequest]
    """One request for each choice, or a single one for the reference text."""
    correct_indices: list[int]


BenchmarkExamples = dict[str, list[LikelihoodExample]]
"""The examples of all selected prompts of each task, by task name."""


def load_benchmarks(
    config: BenchmarkValidationConfig, apply_chat_template: Callable[..., str] | None = None
) -> BenchmarkExamples:
    """Download and read the tasks. The few-shot examples ignore the recipe's seed, so that runs are comparable."""
    if not config.benchmarks:
        return {}
    # A run without benchmarks does not need the harness, which is slow to import.
    from norglm.harness.catalog import TaskCatalog
    from norglm.harness.task import LoadedTask, PromptOptions

    options = PromptOptions(config.num_fewshot, config.benchmark_examples, apply_chat_template=apply_chat_template)
    benchmarks: BenchmarkExamples = {}
    for variant in TaskCatalog(config.task_selection, "validation.").select_variants("benchmarks"):
        task = LoadedTask(variant)
        examples = [
            _convert_example(requests, task, uses_chat_template=bool(apply_chat_template))
            for requests in task.build_examples(options)
        ]
        benchmarks.setdefault(variant.task.name, []).extend(examples)
    return benchmarks


def _convert_example(requests: list[Any], task: Any, uses_chat_template: bool) -> LikelihoodExample:
    """Replace a generation request by the likelihood of its reference, which takes a single forward pass."""
    request = requests[0]
    if request.request_type == "generate_until":
        reference = task.format_reference(request, uses_chat_template)
        return LikelihoodExample([LikelihoodRequest("loglikelihood", (request.args[0], reference))], [0])
    choice_count, correct_indices = task.find_correct_choices(request)
    # Any further requests are the choices without a context, for mutual information.
    choice_requests = [LikelihoodRequest(choice.request_type, choice.args) for choice in requests[:choice_count]]
    return LikelihoodExample(choice_requests, correct_indices)
