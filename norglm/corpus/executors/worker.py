"""Runs one job of a `JobArray`. Slurm jobs run this module as a script, with the directory and the array index."""

import dataclasses
import os
import sys
import traceback
from contextlib import ExitStack
from pathlib import Path

from norglm import hardware
from norglm.corpus.executors.job_array import RESUME_HINT, JobArray
from norglm.energy.monitor import track_energy
from norglm.errors import UserError


def run_array_job(directory: Path, index: int) -> None:
    """Run the tasks of job `index`. After any job has failed, running tasks finish but no new task starts."""
    array = JobArray.read(directory)
    os.environ["RAYON_NUM_THREADS"] = str(array.cores_per_job)
    try:
        with ExitStack() as exit_stack:
            if array.recipe.executor != "local":  # The command itself tracks the energy of local workers.
                cpu = dataclasses.replace(hardware.get_local_cpu(), cores=array.cores_per_job)
                name = f"{array.step}-{index:04}"
                exit_stack.enter_context(
                    track_energy(array.run_directory, array.launch_number, name, array.recipe.energy, cpu)
                )
            for task in array.read_tasks(index):
                if array.has_failures():
                    return
                task()
            array.mark_finished(index)
    except (UserError, OSError) as error:
        array.mark_failed(index, str(error))
    except Exception:
        array.mark_failed(index, f"A worker failed. {RESUME_HINT}\n{traceback.format_exc()}")


if __name__ == "__main__":
    run_array_job(Path(sys.argv[1]), int(sys.argv[2]))
