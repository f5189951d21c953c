"""Reads the articles, and divides them into disjoint splits for the steps."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from norglm.errors import UserError
from norglm.finetune.splitting import SplitPolicy
from norglm.io.remote_files import DataFile
from norglm.rlhf.config import SplitConfig
from norglm.rlhf.splitting import SplitDataset, count_examples, group_examples, pop_examples, select_evaluation_splits
from norglm.tasks import reading
from norglm.tasks.config import Task
from norglm.tasks.overlap import compute_fingerprint, hash_text, normalize_text
from norglm.tasks.prompts import TOO_LONG_ADVICE, PromptEncoder
from norglm.tasks.reading import Row

TOKENIZER_BATCH_SIZE = 512
_LENGTH_CHECK_SAMPLE_SIZE = 512
_MIN_TRAIN_ARTICLES = 10
_MAX_LENGTH_FACTOR = 1.5


@dataclass(frozen=True)
class Article:
    row: Row
    key: int
    """The value of `compute_article_key`, which duplicates share."""
    prompt_ids: NDArray[np.int32]
    is_truncated: bool

    @property
    def summary(self) -> str:
        """The reference summary."""
        return self.row.target

    @property
    def group_text(self) -> str:
        return self.row.group

    @property
    def example_fingerprint(self) -> int:
        return compute_fingerprint(self.row.fields)


class ArticleSplits(NamedTuple):
    sft: list[Article]
    reward: list[Article]
    rl: list[Article]
    validation: list[Article]
    held_out: list[Article]


@dataclass(frozen=True)
class ArticleDataset(SplitDataset[ArticleSplits]):
    evaluation_file_keys: set[int]
    """The keys of all articles in test and validation files, including those that are in no split."""


def compute_article_key(fields: Mapping[str, str]) -> int:
    """Return a hash of `fields` that ignores whitespace and letter case."""
    return hash_text("\n".join(map(normalize_text, fields.values())))


def hash_articles(articles: Iterable[Article]) -> str:
    """Return a fingerprint of the prompts and reference summaries, in their order."""
    digest = xxhash.xxh3_128()
    for article in articles:
        digest.update(article.prompt_ids.tobytes() + f"\0{article.summary}\0".encode())
    return digest.hexdigest()


def compute_max_new_tokens(task: Task, prompt_length: int) -> int:
    """Return a summary's maximum length, which exceeds `task.answer_tokens` if `task.max_tokens` allows it."""
    return min(math.ceil(_MAX_LENGTH_FACTOR * (task.answer_tokens or 0)), (task.max_tokens or 0) - prompt_length)


def map_fields_to_columns(fields: Mapping[str, str], task: Task) -> dict[str, str]:
    """Rename each field to the column that `task` reads it from."""
    return {task.columns.get(name, [name])[0]: text for name, text in fields.items()}


def build_record(row: Row, task: Task) -> dict[str, str]:
    """Return a record that `task` reads back as `row`."""
    group_column = {task.group: row.group} if task.group else {}
    return group_column | map_fields_to_columns(row.fields | {task.target_field: row.target}, task)


def read_file_rows(
    recipe_key: str, task: Task, data_files: Sequence[DataFile], expand_answers: bool = False, reference_field: str = ""
) -> list[Row]:
    rows = (
        row
        for data_file in data_files
        for row in reading.read_rows(task, data_file, expand_answers, reference_field=reference_field)
    )
    return reading.collect_rows(rows, recipe_key, allow_empty=True)


def build_dataset(
    rows_by_split: dict[str, list[Row]],
    task: Task,
    prompt_encoder: PromptEncoder,
    config: SplitConfig,
    policy: SplitPolicy,
    *,
    has_sft: bool,
) -> ArticleDataset:
    """Tokenize, deduplicate and split the rows. The seed has no effect, so runs are compared on the same articles."""
    seen_keys = set[int]()
    skipped_counts = Counter[str]()
    # The test rows come first, so that they keep an article that is also in another file.
    test_groups, validation_groups, train_groups = (
        group_examples(_encode_rows(rows_by_split[split], task, prompt_encoder, seen_keys, skipped_counts), policy)
        for split in ("test", "validation", "train")
    )
    _check_article_counts(len(train_groups), skipped_counts, row_count=sum(map(len, rows_by_split.values())))

    held_out, validation, train_groups = select_evaluation_splits(
        test_groups, validation_groups, train_groups, config, policy, skipped_counts
    )

    sft_weight = config.sft if has_sft else 0
    articles_per_weight = count_examples(train_groups) / (sft_weight + config.reward + config.rl)
    sft = pop_examples(train_groups, sft_weight * articles_per_weight, reserved_groups=2)
    reward = pop_examples(train_groups, config.reward * articles_per_weight, reserved_groups=1)
    rl = pop_examples(train_groups, math.inf)
    _check_summary_lengths((sft or rl)[:_LENGTH_CHECK_SAMPLE_SIZE], task, prompt_encoder)

    evaluation_rows = rows_by_split["test"] + rows_by_split["validation"]
    return ArticleDataset(
        splits=ArticleSplits(sft, reward, rl, validation, held_out),
        split_policy=policy,
        skipped_counts=skipped_counts,
        evaluation_file_keys={compute_article_key(row.fields) for row in evaluation_rows},
    )


def _encode_rows(
    rows: list[Row], task: Task, prompt_encoder: PromptEncoder, seen_keys: set[int], skipped_counts: Counter[str]
) -> list[Article]:
    """Return the usable articles that are not in `seen_keys`. Updates `seen_keys` and `skipped_counts`."""
    articles = []
    for batch in itertools.batched(rows, TOKENIZER_BATCH_SIZE):
        for row, prompt in zip(batch, prompt_encoder.encode_prompts([row.fields for row in batch]), strict=True):
            if empty_field := reading.find_empty_field(row, task):
                skipped_counts[f"empty_{empty_field}"] += 1
            elif prompt is None:
                skipped_counts["too_long"] += 1
            elif (key := compute_article_key(row.fields)) in seen_keys:
                skipped_counts["copy"] += 1
            else:
                seen_keys.add(key)
                articles.append(Article(row, key, np.array(prompt.token_ids, np.int32), prompt.is_truncated))
    return articles


def _check_article_counts(train_group_count: int, skipped_counts: Counter[str], row_count: int) -> None:
    if train_group_count < _MIN_TRAIN_ARTICLES:
        causes = "".join(f" {count:,} were skipped as {reason}." for reason, count in skipped_counts.items())
        raise UserError(
            f"data has {train_group_count} distinct training articles, and RLHF needs {_MIN_TRAIN_ARTICLES}.{causes}"
        )
    unusable_counts = {reason: count for reason, count in skipped_counts.items() if reason != "copy"}
    advice = TOO_LONG_ADVICE if "too_long" in unusable_counts else ""
    reading.check_skipped_rows("data", unusable_counts, row_count - skipped_counts["copy"], advice)


def _check_summary_lengths(articles: list[Article], task: Task, prompt_encoder: PromptEncoder) -> None:
    """Reject, before the first step, summaries that fine-tuning would skip and the policy could never generate."""
    summaries = prompt_encoder.encode_answers([article.summary for article in articles])
    prompts = prompt_encoder.encode_prompts([article.row.fields for article in articles], summaries)
    description = f"data, in a sample of articles with their summaries at task.max_tokens={task.max_tokens}"
    reading.check_skipped_rows(description, {"too_long": prompts.count(None)}, len(articles), TOO_LONG_ADVICE)
