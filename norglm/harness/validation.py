"""Scores `validation.benchmarks` with the model that is being trained, on all ranks."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from norglm.distributed.context import DistributedContext
from norglm.harness.validation_tasks import BenchmarkExamples, LikelihoodExample
from norglm.inference.log_likelihood import score_continuations
from norglm.io.schemas import BENCHMARK_PREFIX
from norglm.models.factory import unwrap_model
from norglm.training.deepspeed_adapter import gather_parameter

# The batches are the same for any world size, so bf16 rounding is too.
_EXAMPLES_PER_BATCH = 64


class BenchmarkScorer:
    """`model` is the causal language model inside the engine. Its weights and all random states are left unchanged."""

    def __init__(
        self,
        benchmarks: BenchmarkExamples,
        model: Any,
        load_tokenizer: Callable[[], Any],
        distributed: DistributedContext,
    ) -> None:
        self._benchmarks = benchmarks
        self._model = unwrap_model(model)
        self._distributed = distributed
        if benchmarks:
            from norglm.harness.backend import HarnessBackend  # Other runs do not need the harness.

            self._backend = HarnessBackend(self._model, load_tokenizer(), before_forward=self._announce_forward)

    def compute_metrics(self) -> dict[str, float]:
        """Return the same metrics on every rank. Every rank must call this, with the model in evaluation mode."""
        if not self._benchmarks:
            return {}
        batches = [
            (name, examples[start : start + _EXAMPLES_PER_BATCH])
            for name, examples in self._benchmarks.items()
            for start in range(0, len(examples), _EXAMPLES_PER_BATCH)
        ]
        world_size = self._distributed.world_size
        # The shapes vary, and each would compile another graph.
        with torch.compiler.set_stance("force_eager"), _use_unsharded_output_layer(self._model):
            local_results = [self._score_batch(batch) for _, batch in batches[self._distributed.rank :: world_size]]
            self._join_remaining_forwards()
        results_by_rank = self._distributed.all_gather_object(local_results)

        log_likelihoods: dict[str, list[list[float]]] = {name: [] for name in self._benchmarks}
        for index, (name, _) in enumerate(batches):
            log_likelihoods[name] += results_by_rank[index % world_size][index // world_size]
        return {
            f"{BENCHMARK_PREFIX}{name}/{metric}": value
            for name, examples in self._benchmarks.items()
            for metric, value in compute_task_metrics(examples, log_likelihoods[name]).items()
        }

    def _score_batch(self, examples: list[LikelihoodExample]) -> list[list[float]]:
        """Return the log-likelihood of each request of each example."""
        responses = self._backend.answer_requests([request for example in examples for request in example.requests])
        # A `loglikelihood` response also has whether the continuation is greedy.
        values = (value[0] if isinstance(value, tuple) else value for value, _ in responses)
        return [[next(values) for _ in example.requests] for example in examples]

    def _announce_forward(self) -> None:
        self._distributed.all_reduce_max(True)

    def _join_remaining_forwards(self) -> None:
        """Run a placeholder for each forward pass that another rank announces, since ZeRO 3 gathers weights in each."""
        while self._distributed.all_reduce_max(False)[0]:
            score_continuations(self._model, [([0], [0])])


def compute_task_metrics(
    examples: Sequence[LikelihoodExample], log_likelihoods: Sequence[Sequence[float]]
) -> dict[str, float]:
    """Return the bits per byte of the correct texts, and for multiple choice two percentages."""
    total_nats = 0.0
    byte_count = 0
    correct_probabilities = []
    correct_flags = []
    for example, values in zip(examples, log_likelihoods, strict=True):
        reference_index = example.correct_indices[0]
        total_nats -= values[reference_index]
        byte_count += len(example.requests[reference_index].args[-1].encode())
        if len(values) > 1:
            weights = np.exp(np.subtract(values, np.max(values)))
            correct_probabilities.append(weights[example.correct_indices].sum() / weights.sum())
            correct_flags.append(np.argmax(values) in example.correct_indices)
    metrics = {"bits_per_byte": total_nats / math.log(2) / max(byte_count, 1)}
    if correct_flags:
        metrics["correct_probability"] = 100 * float(np.mean(correct_probabilities))
        metrics["accuracy"] = 100 * float(np.mean(correct_flags))
    return metrics


@contextmanager
def _use_unsharded_output_layer(model: Any) -> Iterator[None]:
    """Substitute a plain linear layer. Training fuses the model's own with the loss, and ZeRO 3 shards its weight."""
    output_layer = model.get_output_embeddings()
    plain_layer = nn.Linear(1, 1, bias=False, device="meta")
    with torch.no_grad():
        for name in ("weight", "bias"):
            if (parameter := getattr(output_layer, name)) is not None:
                setattr(plain_layer, name, nn.Parameter(gather_parameter(parameter), requires_grad=False))
    model.set_output_embeddings(plain_layer)
    try:
        yield
    finally:
        model.set_output_embeddings(output_layer)
