"""Stores the outputs of model-based scorers in the run directory, so that scoring is distributed and resumable."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from norglm.distributed.job import ActiveRun
from norglm.io import files


@dataclass(frozen=True)
class ScoreCache:
    run: ActiveRun
    subtask_name: str

    def map_items[T](
        self,
        metric_name: str,
        scorer_fingerprint: object,
        items: Sequence[T],
        score_batch: Callable[[Sequence[T]], list[Any]],
    ) -> list[Any]:
        """Return the output of `score_batch` for each item, computing only what is not stored. Every rank calls it."""
        job = self.run.job
        cache_key = files.hash_values(scorer_fingerprint, items)[:12]
        path = job.run_directory / "scores" / f"{self.subtask_name}.{metric_name}-{cache_key}.jsonl"
        self.run.map_resumable(path, items, score_batch, f"{self.subtask_name} {metric_name}")
        return job.distributed.run_on_main_process(files.read_json_lines, path)
