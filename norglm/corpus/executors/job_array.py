"""The tasks of one step as files in a directory, through which the command, the driver and the workers communicate."""

import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from norglm.corpus.config import CorpusRecipe
from norglm.errors import UserError
from norglm.io import files

Task = Callable[[], None]
"""A picklable function that writes its outputs atomically, so that it can be killed and run again."""

GIB_PER_CORE = 2
RESUME_HINT = "Completed work is kept. Run the same command to resume."
_SPEC_FILE_NAME = "array.pickle"


def get_slurm_options(core_count: int) -> dict[str, object]:
    return {"ntasks": 1, "cpus-per-task": core_count, "mem-per-cpu": f"{GIB_PER_CORE}G", "time": "4:00:00"}


@dataclass(frozen=True)
class JobArray:
    """`size` jobs, where job i runs the tasks i, i + size, i + 2 * size and so on."""

    run_directory: Path
    launch_number: int
    step: str
    size: int
    max_parallel_jobs: int
    cores_per_job: int
    slurm_job_name: str
    recipe: CorpusRecipe

    @property
    def directory(self) -> Path:
        return self.run_directory / "logs" / f"attempt-{self.launch_number:03}-{self.step}"

    @staticmethod
    def read(directory: Path) -> "JobArray":
        array: JobArray = pickle.loads((directory / _SPEC_FILE_NAME).read_bytes())
        return array

    def write(self, tasks: Sequence[Task]) -> None:
        for name in ("tasks", "finished", "failed"):
            (self.directory / name).mkdir(parents=True)
        for index in range(self.size):
            (self.directory / "tasks" / str(index)).write_bytes(pickle.dumps(tasks[index :: self.size]))
        (self.directory / _SPEC_FILE_NAME).write_bytes(pickle.dumps(self))

    def read_tasks(self, index: int) -> Sequence[Task]:
        tasks: Sequence[Task] = pickle.loads((self.directory / "tasks" / str(index)).read_bytes())
        return tasks

    def mark_finished(self, index: int) -> None:
        (self.directory / "finished" / str(index)).touch()

    def mark_failed(self, index: int, message: str) -> None:
        files.write_text(self.directory / "failed" / str(index), message)

    def mark_killed(self) -> None:
        message = f"A worker was killed, possibly because it ran out of memory. {RESUME_HINT}"
        files.write_text(self.directory / "failed" / "0-killed", message)

    def count_finished(self) -> int:
        return len(list((self.directory / "finished").iterdir()))

    def has_failures(self) -> bool:
        return any((self.directory / "failed").iterdir())

    def raise_first_failure(self) -> None:
        if failure_paths := sorted((self.directory / "failed").glob("[0-9]*")):
            raise UserError(failure_paths[0].read_text())

    def check_all_finished(self) -> None:
        if unfinished_count := self.size - self.count_finished():
            raise UserError(
                f"{unfinished_count} of {self.size} tasks ended early, possibly at a time or memory limit: "
                f"see {self.directory}. {RESUME_HINT}"
            )
