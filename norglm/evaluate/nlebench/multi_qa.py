"""The four subtasks of NO-Multi-QA-Sum: summaries and answers, zero-shot and with chain of thought."""

import ast
import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from norglm.errors import UserError
from norglm.evaluate.backends.base import ModelBackend
from norglm.evaluate.config import EvalTaskConfig
from norglm.evaluate.nlebench.config import MultiQaConfig
from norglm.evaluate.nlebench.dataset import read_test_split
from norglm.evaluate.nlebench.subtasks import Subtask, SubtaskDependency, create_subtask
from norglm.io import files
from norglm.io.remote_files import DataFile
from norglm.tasks import reading
from norglm.tasks.reading import Row, convert_to_text


class _Article(NamedTuple):
    summary_example: Row
    question_examples: list[Row]


def build_multi_qa_subtasks(
    name: str, data_key: str, task: EvalTaskConfig, backend: ModelBackend, limit: int | None, config: MultiQaConfig
) -> list[Subtask]:
    """Return the subtasks for the first `limit` articles, each after the subtask that it depends on."""
    all_articles, data_description = read_test_split(data_key, task, _read_articles)
    articles, skipped_counts = _drop_incomplete_articles(all_articles)
    if articles:
        skipped_articles = {"empty": len(all_articles) - len(articles)}
        reading.check_skipped_rows(f"{data_key}: {task.data}", skipped_articles, len(all_articles))
    articles = articles[:limit]
    summary_examples = [article.summary_example for article in articles]
    question_examples = [question for article in articles for question in article.question_examples]

    def create_variant(
        suffix: str, examples: list[Row], settings: dict[str, Any], dependency: SubtaskDependency | None = None
    ) -> Subtask:
        variant = task.model_copy(update={"name": None, "answer": "reference", "columns": {}} | settings)
        return create_subtask(
            f"{name}.{suffix}", variant, backend, examples, data_description, skipped_counts, dependency
        )

    summary = create_variant(
        "summary", summary_examples, {"prompt": config.summary, "name": "summarization", "answer": "summary"}
    )
    answer_settings = {"new_tokens": config.answer_tokens, "stop": ["\n"]}
    answer = create_variant("answer", question_examples, {"prompt": config.answer, **answer_settings})

    # Both summaries get the same limits, so that they differ only in their prompts.
    summary_settings = summary.predictor.task.model_dump(include={"max_tokens", "answer_tokens", "new_tokens", "stop"})
    cot_summary = create_variant(
        "cot_summary",
        summary_examples,
        {"prompt": config.cot_summary, **summary_settings},
        SubtaskDependency(answer, functools.partial(_add_predicted_answers, articles, config.turn)),
    )
    cot_summary = dataclasses.replace(
        cot_summary, input_fingerprint=files.hash_values(cot_summary.input_fingerprint, config.turn)
    )
    cot_answer = create_variant(
        "cot_answer",
        question_examples,
        {"prompt": config.cot_answer, **answer_settings},
        SubtaskDependency(summary, functools.partial(_add_predicted_summaries, articles)),
    )
    return [summary, answer, cot_summary, cot_answer]


def _add_predicted_answers(articles: list[_Article], turn_template: str, answers: list[str]) -> list[Row]:
    """Return the summary examples with a `dialogue` of each article's questions and predicted `answers`."""
    remaining_answers = iter(answers)
    examples = []
    for article in articles:
        turns = [
            turn_template.format(question=question.fields["question"], answer=next(remaining_answers))
            for question in article.question_examples
        ]
        examples.append(_add_fields(article.summary_example, dialogue="\n".join(turns)))
    return examples


def _add_predicted_summaries(articles: list[_Article], summaries: list[str]) -> list[Row]:
    """Return the question examples with their article's predicted `summary`."""
    return [
        _add_fields(question, summary=summary)
        for article, summary in zip(articles, summaries, strict=True)
        for question in article.question_examples
    ]


def _add_fields(example: Row, **fields: str) -> Row:
    return dataclasses.replace(example, fields=example.fields | fields)


def _drop_incomplete_articles(articles: list[_Article]) -> tuple[list[_Article], Counter[str]]:
    complete_articles = []
    skipped_question_count = 0
    for summary_example, all_questions in articles:
        questions = [question for question in all_questions if question.fields["question"] and question.target]
        skipped_question_count += len(all_questions) - len(questions)
        if summary_example.fields["article"] and summary_example.target and questions:
            complete_articles.append(_Article(summary_example, questions))
    skipped_counts = Counter(
        empty_article_or_summary=len(articles) - len(complete_articles),
        empty_question_or_answer=skipped_question_count,
    )
    return complete_articles, +skipped_counts  # Unary plus drops the zero counts.


def _read_articles(task: EvalTaskConfig, file: DataFile) -> Iterator[_Article]:
    for source_location, cells in reading.read_task_columns(task, file):
        text = convert_to_text(cells["article"], f"{source_location}: article")
        summary, *other_summaries = reading.get_alternatives(cells["summary"], f"{source_location}: summary")
        summary_example = Row(source_location, {"article": text}, summary, text, tuple(other_summaries))
        question_examples = []
        description = f"{source_location}: question_answer"
        for question, answers in _parse_question_answer_pairs(cells["question_answer"], description):
            fields = {"article": text, "question": convert_to_text(question, description)}
            answer, *other_answers = reading.get_alternatives(answers, description)
            question_examples.append(Row(source_location, fields, answer, text, tuple(other_answers)))
        yield _Article(summary_example, question_examples)


def _parse_question_answer_pairs(value: Any, description: str) -> list[Any]:
    """Accept a list, or its Python repr as in the published files."""
    with suppress(ValueError, SyntaxError, TypeError, KeyError, RecursionError, MemoryError):
        pairs = ast.literal_eval(value.strip() or "[]") if isinstance(value, str) else value or []
        pairs = [[pair["question"], pair["answer"]] if isinstance(pair, dict) else pair for pair in pairs]
        if all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            return pairs
    raise UserError(f"{description} should be a list of pairs, as in [['Hvem?', 'Kari']].")
