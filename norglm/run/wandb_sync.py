"""Copies `metrics.jsonl` to wandb from a subprocess, so that a stalled network cannot stall a run."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from norglm.errors import UserError
from norglm.run import metrics_log
from norglm.run.config import WandbConfig
from norglm.run.progress import log_info


def check_wandb_installed(config: WandbConfig) -> None:
    if config.enabled and importlib.util.find_spec("wandb") is None:
        raise UserError("The recipe enables wandb, which is not installed. Run `pip install wandb`.")


@contextmanager
def sync_to_wandb(
    run_directory: Path, run_id: str, config: WandbConfig, recipe_values: dict[str, Any]
) -> Iterator[None]:
    """If `config` enables wandb, send it the records that it lacks and those that are appended during the block."""
    if not config.enabled:
        yield
        return
    init_options = {
        "project": config.project or "norglm",
        "entity": config.entity,
        "name": config.name or run_directory.resolve().name,
        "mode": config.mode,
        "id": run_id,
        "resume": "allow",
        "dir": str(run_directory),
        "config": recipe_values,
    }
    log_path = run_directory / "wandb.log"
    with log_path.open("a") as log_file:
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, json.dumps(init_options), str(config.finish_seconds)],
            stdin=subprocess.PIPE,
            stdout=log_file,
            stderr=log_file,
            env=os.environ | {"WANDB_ERROR_REPORTING": "false"},
            start_new_session=True,  # A separate process group, so that wandb's service can be killed with it.
        )
    try:
        yield
    finally:
        try:
            process.communicate(timeout=config.finish_seconds)  # Closes its stdin, which tells it to finish.
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
        if process.wait() != 0:
            metrics_path = run_directory / metrics_log.FILE_NAME
            log_info(f"wandb did not get every step: see {log_path}. {metrics_path} is complete.")


def _upload_metrics(init_options: dict[str, Any], finish_seconds: float) -> None:
    """Follow `metrics.jsonl` until stdin is closed. This is the main function of the subprocess."""
    run_finished = threading.Event()
    run_directory = Path(init_options["dir"])

    def exit_after_parent() -> None:
        """Enforce `finish_seconds` here too, because a parent that was killed cannot."""
        sys.stdin.buffer.raw.read()  # type: ignore[union-attr]
        run_finished.set()
        time.sleep(finish_seconds)
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=exit_after_parent, daemon=True).start()
    import wandb

    # The lock waits for the subprocess of a launch that was killed.
    with (
        filelock.FileLock(run_directory / ".wandb.lock"),
        wandb.init(**init_options) as wandb_run,
        (run_directory / metrics_log.FILE_NAME).open("rb") as file,
    ):
        # Online, the server reports the next step. An offline record starts empty, so the newest one has every step.
        first_step = wandb_run.step
        incomplete_line = b""
        is_last_poll = False
        while not is_last_poll:
            is_last_poll = run_finished.wait(1.0)
            *lines, incomplete_line = (incomplete_line + file.read()).split(b"\n")
            for record in map(json.loads, lines):
                if (step := record.pop("step")) >= first_step:
                    wandb_run.log(record, step=step)


if __name__ == "__main__":
    _upload_metrics(json.loads(sys.argv[1]), float(sys.argv[2]))
