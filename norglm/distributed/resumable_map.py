"""Maps a function over a list on all ranks, and saves the results as it goes, so that it can stop and resume."""

import os
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from norglm.distributed.context import DistributedContext
from norglm.io import files
from norglm.run.progress import ProgressBar
from norglm.run.stop_controller import StopController, StopReason

PARTIAL_SUFFIX = ".partial"
DEFAULT_BATCH_SIZE = 32


def map_resumable[T](
    output_path: Path,
    items: Sequence[T],
    process_batch: Callable[[Sequence[T]], list[Any]],
    distributed: DistributedContext,
    stop_controller: StopController,
    unit: str,
    batch_size: int | None = None,
    is_collective: bool = False,
) -> None:
    """Write one JSON line for each of `items` to `output_path`, in order. Every rank must call this.

    `process_batch` returns one record for each item of its batch. The batches are the same for any world size and
    after any restart, so bf16 rounding is too. `unit` names an item in progress messages. Raises `Stopped` if a stop
    was requested, after saving the completed batches. With `is_collective`, a rank that has no items left also calls
    `process_batch`, with an empty batch.
    """
    batch_size = batch_size or DEFAULT_BATCH_SIZE
    if distributed.run_on_main_process(output_path.exists):
        return
    partial_path = output_path.with_name(output_path.name + PARTIAL_SUFFIX)
    completed_count = distributed.run_on_main_process(_truncate_to_complete_batches, partial_path, batch_size)
    with ProgressBar(unit, len(items), completed_count) if distributed.is_main_process else nullcontext() as progress:
        while global_batch := items[completed_count : completed_count + batch_size * distributed.world_size]:
            local_batch = global_batch[batch_size * distributed.rank : batch_size * (distributed.rank + 1)]
            process_local_batch = process_batch if local_batch or is_collective else list
            records_by_rank = distributed.run_on_all_processes(process_local_batch, local_batch)
            records = [record for rank_records in records_by_rank for record in rank_records]
            distributed.run_on_main_process(_append_records, partial_path, records)
            completed_count += len(global_batch)
            if progress:
                progress.update(completed_count)
            if completed_count == len(items):
                distributed.run_on_main_process(_commit_partial_file, partial_path, output_path)
            local_stop_reason = stop_controller.get_stop_reason(check_stop_file=distributed.is_main_process)
            (stop_reason,) = distributed.all_reduce_max(local_stop_reason)
            if stop_reason:
                raise stop_controller.acknowledge_stop(StopReason(stop_reason), f"{unit} {completed_count:,}")
    # The loop does not run if `items` is empty or the partial file was already complete.
    distributed.run_on_main_process(_commit_partial_file, partial_path, output_path)


def _truncate_to_complete_batches(path: Path, batch_size: int) -> int:
    """Drop the incomplete batch that a crash may have left, and return the number of remaining lines."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    lines = path.read_bytes().partition(b"\0")[0].split(b"\n")[:-1]
    valid_lines = lines[: len(lines) - len(lines) % batch_size]
    os.truncate(path, sum(map(len, valid_lines)) + len(valid_lines))
    return len(valid_lines)


def _append_records(path: Path, records: list[Any]) -> None:
    with files.add_path_to_write_errors(path), path.open("ab") as file:
        file.writelines(map(files.encode_json_line, records))
    files.fsync_path(path)


def _commit_partial_file(partial_path: Path, output_path: Path) -> None:
    if partial_path.exists():
        partial_path.rename(output_path)
