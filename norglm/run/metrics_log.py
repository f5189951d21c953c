"""`metrics.jsonl`: one record for each step, with no gap or duplicate across launches."""

import itertools
import json
import math
import os
import re
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from norglm.io import files
from norglm.run.branch_point import SNAPSHOT_DIRECTORY, read_branch_point

MetricsRecord = Mapping[str, Any]
FILE_NAME = "metrics.jsonl"
_STEP_PREFIX = re.compile(rb'\{"step": (\d+)[,}]')


def read_complete_lines(run_directory: Path) -> Iterator[bytes]:
    path = run_directory / FILE_NAME
    if path.exists():
        with path.open("rb") as file:
            # A crash can leave half a line, or zeros where the data never reached the disk. A record may follow them.
            lines = (line.rpartition(b"\0")[2] for line in file)
            yield from (line for line in lines if line.endswith(b"\n") and line.startswith(b"{"))


def read_metrics(run_directory: Path) -> Iterator[MetricsRecord]:
    return map(json.loads, read_complete_lines(run_directory))


def read_recent_metrics(run_directory: Path, last_step: int, max_count: int) -> list[MetricsRecord]:
    """Return the last `max_count` records up to `last_step`. Those of a branch start with its parent's."""
    lines = read_complete_lines(run_directory)
    if read_branch_point(run_directory):
        lines = itertools.chain(read_complete_lines(run_directory / SNAPSHOT_DIRECTORY), lines)
    recent_lines = deque(itertools.takewhile(lambda line: _parse_step(line) <= last_step, lines), max_count)
    return list(map(json.loads, recent_lines))


def read_step_metrics(run_directory: Path, step: int) -> MetricsRecord:
    """Return the record of `step`, which is empty if the step is not logged."""
    records = read_recent_metrics(run_directory, step, max_count=1)
    return records[0] if records and records[0]["step"] == step else {}


def _parse_step(line: bytes) -> int:
    """Return the step of a record. Parsing only its start is ten times faster, which matters in a long log."""
    match = _STEP_PREFIX.match(line)
    return int(match[1] if match else json.loads(line)["step"])


def rewind_metrics(run_directory: Path, step: int) -> None:
    """Drop corrupt lines, and the records after `step`, whose steps are about to be repeated."""
    path = run_directory / FILE_NAME
    valid_lines = itertools.takewhile(lambda line: _parse_step(line) <= step, read_complete_lines(run_directory))
    content = b"".join(valid_lines)
    path.touch()
    if path.read_bytes().startswith(content):
        os.truncate(path, len(content))  # In place, so that `tail -f` keeps following it.
    else:
        with files.write_atomically(path) as temporary_path:
            temporary_path.write_bytes(content)


def append_metrics(run_directory: Path, records: Iterable[MetricsRecord], fsync: bool = False) -> None:
    path = run_directory / FILE_NAME
    with files.add_path_to_write_errors(path), path.open("a") as file:
        file.writelines(json.dumps(_replace_non_finite(record)) + "\n" for record in records)
    if fsync:
        files.fsync_path(path)


def _replace_non_finite(record: MetricsRecord) -> MetricsRecord:
    """Replace NaN and infinity by None, because strict JSON parsers reject them."""
    return {key: value if value is not None and math.isfinite(value) else None for key, value in record.items()}
