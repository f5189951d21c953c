"""The `result.json` of a translation."""

from norglm.io.schemas import RunResult

FAILED_SENTENCES_COLUMN = "failed_sentences"
"""The column that is added to each record: the number of sentences whose translation is empty or unfinished."""


class TranslateResult(RunResult):
    rows: dict[str, int]
    """The number of records in each output file."""
    failed_sentences: int
