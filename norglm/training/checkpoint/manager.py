"""Loads a run's newest checkpoint, saves new ones (in the background if memory allows), and deletes old ones."""

import time
import uuid
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from norglm.distributed.device import get_host_memory_bytes
from norglm.errors import UserError, is_transient_error
from norglm.io import files
from norglm.io.schemas import CorruptFileError
from norglm.run.progress import log_info
from norglm.training.checkpoint.format import (
    METADATA_FILE,
    CheckpointMetadata,
    ShardMetadata,
    TensorShard,
    list_state_shards,
    load_optimizer_state,
    write_shards,
)
from norglm.training.checkpoint.paths import KEEP_FILE, get_checkpoint_directory, list_checkpoint_steps
from norglm.training.job import TrainingJob
from norglm.training.optimizer import ShardedOptimizer

_MAX_MEMORY_FRACTION = 0.8


class _PendingSave(NamedTuple):
    step: int
    update_count: int
    future: Future[list[ShardMetadata]]


class CheckpointManager:
    """Every rank calls each method at the same step. The background thread writes files and runs no collective."""

    def __init__(self, job: TrainingJob, optimizer: ShardedOptimizer) -> None:
        self._run_directory = job.run_directory
        self._config = job.recipe.checkpoint
        self._distributed = job.distributed
        self._optimizer = optimizer
        self._writer = ThreadPoolExecutor(1)
        self._pending_save: _PendingSave | None = None
        self._staged_shards: list[TensorShard] | None = None
        self._blocked_seconds = 0.0

    @property
    def is_writing(self) -> bool:
        return self._pending_save is not None and not self._pending_save.future.done()

    def load_latest_checkpoint(self) -> int:
        """Load the newest checkpoint that is not corrupt and return its step, or 0 if none was ever saved."""
        errors: dict[Path, CorruptFileError] = {}
        for step in reversed(self._distributed.run_on_main_process(list_checkpoint_steps, self._run_directory)):
            directory = get_checkpoint_directory(self._run_directory, step)
            try:
                self._distributed.run_on_all_processes(load_optimizer_state, directory, self._optimizer)
            except CorruptFileError as error:
                errors[directory] = error
                continue
            self._distributed.run_on_main_process(_rename_corrupt_checkpoints, errors)
            if self._distributed.is_main_process:
                log_info(f"Resuming from {directory}")
            return step
        if errors:
            causes = " ".join(map(str, errors.values()))
            raise UserError(
                f"Every checkpoint in {self._run_directory} is corrupt. {causes} Restore one, or choose another out=."
            )
        return 0

    def save_checkpoint(self, step: int, wait: bool) -> None:
        """Start saving the current state. Unless `wait` is set, a later `finish_pending_save` commits it."""
        self.finish_pending_save()
        with self._measure_blocked_time():
            temporary_directory = files.get_temporary_path(get_checkpoint_directory(self._run_directory, step))
            self._distributed.run_on_main_process(self._create_temporary_directory, temporary_directory)
            shards = list_state_shards(self._optimizer)
            staged_shards = None if wait else self._stage_in_host_memory(shards)
            rank = self._distributed.rank
            future = self._writer.submit(write_shards, temporary_directory, rank, staged_shards or shards)
            self._pending_save = _PendingSave(step, int(self._optimizer.update_count), future)
            if not staged_shards:
                future.exception()  # This only waits. `finish_pending_save` raises any error on every rank.
        if wait:
            self.finish_pending_save()

    def finish_pending_save(self) -> None:
        """Wait for the save in progress, if there is one, and commit it atomically."""
        if self._pending_save is None:
            return
        step, update_count, future = self._pending_save
        self._pending_save = None
        directory = get_checkpoint_directory(self._run_directory, step)
        with self._measure_blocked_time():
            try:
                shards_by_rank = self._distributed.run_on_all_processes(future.result)
                shards = [shard for rank_shards in shards_by_rank for shard in rank_shards]
                self._distributed.run_on_main_process(self._commit_checkpoint, step, update_count, shards)
            except OSError as error:
                if is_transient_error(error):
                    raise
                self._distributed.run_on_main_process(files.remove_path, files.get_temporary_path(directory))
                message = f"Could not write {directory} ({error}). "
                if saved_steps := list_checkpoint_steps(self._run_directory):
                    message += f"The checkpoint of step {saved_steps[-1]:,} is intact. "
                raise UserError(message + "Free some space or raise the quota, and run the command again.") from None

    def pop_blocked_seconds(self) -> float:
        """Return how long saving has blocked training since the previous call."""
        seconds = self._blocked_seconds
        self._blocked_seconds = 0.0
        return seconds

    def close(self) -> None:
        self._writer.shutdown()
        self._staged_shards = None

    @contextmanager
    def _measure_blocked_time(self) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self._blocked_seconds += time.perf_counter() - start_time

    def _stage_in_host_memory(self, shards: list[TensorShard]) -> list[TensorShard] | None:
        """Copy `shards` to host buffers that the next save reuses. Return None if they do not fit."""
        if self._staged_shards is not None:
            for staged_shard, shard in zip(self._staged_shards, shards, strict=True):
                staged_shard.values.copy_(shard.values)
        elif _fits_in_host_memory(sum(shard.values.nbytes for shard in shards), self._distributed.local_world_size):
            self._staged_shards = [shard._replace(values=shard.values.to("cpu", copy=True)) for shard in shards]
        return self._staged_shards

    def _create_temporary_directory(self, directory: Path) -> None:
        # On the writer thread, which may still be deleting the previous save's old checkpoints.
        self._writer.submit(self._remove_temporary_directories).result()
        directory.mkdir(parents=True)

    def _commit_checkpoint(self, step: int, update_count: int, shards: list[ShardMetadata]) -> None:
        directory = get_checkpoint_directory(self._run_directory, step)
        temporary_directory = files.get_temporary_path(directory)
        CheckpointMetadata(step=step, updates=update_count, slices=shards).write(temporary_directory / METADATA_FILE)
        if self._config.is_milestone(step):
            (temporary_directory / KEEP_FILE).touch()
        files.commit_path(directory)
        for old_step in list_checkpoint_steps(self._run_directory)[: -self._config.keep]:
            old_directory = get_checkpoint_directory(self._run_directory, old_step)
            if _has_only_checkpoint_files(old_directory):
                # It is renamed first, so that a killed process cannot leave a partial checkpoint under a valid name.
                old_directory.rename(files.get_temporary_path(old_directory))
        self._writer.submit(self._remove_temporary_directories)

    def _remove_temporary_directories(self) -> None:
        for directory in (self._run_directory / "checkpoints").glob(".step-*"):
            files.remove_path(directory)


def _rename_corrupt_checkpoints(errors: dict[Path, CorruptFileError]) -> None:
    for directory, error in errors.items():
        new_directory = directory.rename(directory.with_name(f"damaged-{directory.name}-{uuid.uuid4().hex[:6]}"))
        log_info(f"{error} That checkpoint is now {new_directory}.")


def _has_only_checkpoint_files(directory: Path) -> bool:
    """Return False if `KEEP_FILE`, or any file of the user's, protects the checkpoint from deletion."""
    return all(path.name == METADATA_FILE or path.match("rank-*.safetensors") for path in directory.iterdir())


def _fits_in_host_memory(byte_count: int, process_count: int) -> bool:
    """Return whether each process of this node can allocate `byte_count`, within the job's limit and free memory."""
    job_bytes = process_count * (psutil.Process().memory_info().rss + byte_count)
    is_within_limit = job_bytes < _MAX_MEMORY_FRACTION * get_host_memory_bytes()
    return is_within_limit and process_count * byte_count < _MAX_MEMORY_FRACTION * psutil.virtual_memory().available
