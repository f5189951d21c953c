"""Starts a command repeatedly and kills it at random times. It forks, so that torch is imported only once."""

import os
import random
import signal
import sys
import time
from pathlib import Path

from norglm.cli import main
from norglm.pretrain import stage, train  # noqa: F401
from norglm.training.checkpoint.paths import list_checkpoint_steps

MAX_DELAY_SECONDS = {"start-up": 1.5, "training": 0.15, "save": 0.004}


def start_process(arguments):
    process_id = os.fork()
    if not process_id:
        main(arguments)
    return process_id


def wait_while_running(process_id, condition):
    while not condition():
        assert os.waitpid(process_id, os.WNOHANG) == (0, 0), "the run ended by itself"
        time.sleep(0.002)


def start_and_kill(run_directory, arguments, generator):
    previous_steps = list_checkpoint_steps(run_directory)
    process_id = start_process(arguments)
    phase = generator.choice(["start-up", "training", "training", "training", "save", "save"])
    if phase != "start-up":
        wait_while_running(process_id, lambda: list_checkpoint_steps(run_directory) != previous_steps)
    if phase == "save":  # A save is too short to be hit often by chance.
        lower_bound = run_directory / "checkpoints" / f".step-{list_checkpoint_steps(run_directory)[-1] + 1:08}"
        wait_while_running(process_id, lambda: any(path > lower_bound for path in lower_bound.parent.glob(".step-*")))
    time.sleep(generator.uniform(0, MAX_DELAY_SECONDS[phase]))
    os.kill(process_id, signal.SIGKILL)
    assert os.waitpid(process_id, 0)[1] == signal.SIGKILL, "the run ended before it was killed"


def kill_repeatedly(kill_count, run_directory, arguments):
    """Return how many of the kills interrupted a save."""
    generator = random.Random(0)
    interrupted_save_count = 0
    for _ in range(kill_count):
        start_and_kill(run_directory, arguments, generator)
        interrupted_save_count += any((run_directory / "checkpoints").glob(".step-*"))
    return interrupted_save_count


if __name__ == "__main__":
    print(kill_repeatedly(int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:]))
