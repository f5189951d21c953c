"""Formats batch scripts, and runs `sbatch`, `squeue` and `scancel`."""

import getpass
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

from norglm import redaction
from norglm.errors import UserError
from norglm.slurm.config import SlurmConfig

_CANCEL_TIMEOUT_SECONDS = 120  # By default Slurm kills a cancelled job after 30 seconds.
_QUERY_TIMEOUT_SECONDS = 5
_CONTAINER_PLACEHOLDER = "{container}"
_RESERVED_OPTIONS = {"job-name", "array", "nodes", "ntasks", "ntasks-per-node", "chdir"}


def format_setup(config: SlurmConfig) -> str:
    """Return the script lines that load `modules` and export `environment`."""
    lines = [f"module load {shlex.quote(module)} || exit" for module in config.modules]
    for name, value in config.environment.items():
        source = redaction.get_source_variable(name, value)
        reference = f'"${{{source}:?the value of {name} is only passed to jobs that norglm submits}}"'
        lines.append(f"export {name}={reference if source else shlex.quote(value)}")
    return "\n".join(lines)


def format_python_command(config: SlurmConfig, arguments: Sequence[str]) -> str:
    """Return the shell command that runs the nodes' interpreter with `arguments`, after `command_prefix`."""
    has_placeholder = any(_CONTAINER_PLACEHOLDER in word for word in config.command_prefix)
    if has_placeholder and not config.container:
        raise UserError(
            "command_prefix runs a container, but container is not set. Give the path of an image with norglm "
            "installed: --container for `norglm submit`, or slurm.container= for `norglm prepare`."
        )
    if config.container and not has_placeholder:
        raise UserError(
            f"container is {config.container}, but command_prefix has no {_CONTAINER_PLACEHOLDER} to run it. "
            f"Set it, for example to `apptainer exec --nv {_CONTAINER_PLACEHOLDER}`."
        )
    prefix = [_quote_prefix_word(word, config.container or "") for word in config.command_prefix]
    python = config.python or ("python3" if prefix else sys.executable)
    return " ".join([*prefix, shlex.join([python, *arguments])])


def _quote_prefix_word(word: str, container: str) -> str:
    """Quote `word` for bash, except each `${NAME}`: the job expands those after loading modules, and fails if unset."""
    parts = re.split(r"\$\{([A-Za-z_]\w*)\}", word)  # Literal text at even indices, variable names at odd ones.
    quoted_parts = (
        f'"${{{part}:?}}"' if index % 2 else shlex.quote(part.replace(_CONTAINER_PLACEHOLDER, container))
        for index, part in enumerate(parts)
        if part
    )
    return "".join(quoted_parts) or "''"


def check_container(config: SlurmConfig) -> None:
    if config.container and not Path(config.container).exists():
        raise UserError(f"container is {config.container}, which does not exist. Give the path of an image.")


def format_script(options: Mapping[str, object], config: SlurmConfig, body: str) -> str:
    """Return a batch script that runs `body`. The user's `config` overrides the default sbatch `options`."""
    if reserved_options := _RESERVED_OPTIONS & config.options.keys():
        raise UserError(f"options.{min(reserved_options)} is a Slurm option that norglm sets itself. Remove it.")
    named_options = config.model_dump(include={"partition", "account", "qos", "time"}, exclude_none=True)
    merged_options = {**options, **named_options, **config.options}
    if export := config.options.get("export"):
        merged_options["export"] = _add_secret_variables(export)
    if "mem" in config.options:
        merged_options.pop("mem-per-cpu", None)  # sbatch rejects the two together.
    directives = [
        f"#SBATCH --{name}" if value is None else f"#SBATCH --{name}={_quote_directive_value(value)}"
        for name, value in merged_options.items()
    ]
    return "\n".join(["#!/bin/bash", *directives, "", body, ""])


def get_sbatch_environment() -> dict[str, str]:
    """Return an environment in which jobs inherit the concealed credentials, even under SBATCH_EXPORT=NONE."""
    export = os.environ.get("SBATCH_EXPORT")
    return dict(os.environ) | ({"SBATCH_EXPORT": _add_secret_variables(export)} if export else {})


def _add_secret_variables(export: str) -> str:
    """Extend a value of sbatch's `--export`. A list without ALL gives the same login environment as NONE."""
    secret_names = list(redaction.get_secret_variables())
    names = export.split(",")
    if not secret_names or "ALL" in map(str.upper, names):
        return export
    return ",".join([*(name for name in names if name.upper() not in ("NONE", "NIL")), *secret_names])


def _quote_directive_value(value: object) -> str:
    """Quote `value` for an `#SBATCH` line, whose quoting rules differ from a shell's."""
    text = str(value)
    if re.search(r"[\x00-\x1f]", text):
        raise UserError(f"{text!r} cannot be passed to Slurm, since it contains a line break or a control character.")
    return text if re.fullmatch(r"[\w%/:.,=@+-]+", text) else '"' + re.sub(r'(["\\])', r"\\\1", text) + '"'


def format_log_pattern(directory: Path, file_pattern: str) -> str:
    """Return a value for sbatch's `--output`, in which only the `%` codes of `file_pattern` are expanded."""
    return f"{str(directory).replace('%', '%%')}/{file_pattern}"


def sanitize_job_name(name: str) -> str:
    """Return a short name without separators, since `squeue` and `scancel` take lists of names."""
    return re.sub(r"[^A-Za-z0-9_.-]+", "-", name)[:40]


def validate_script(job_script: str) -> None:
    """Raise `UserError` unless Slurm would accept `job_script`. Nothing is submitted."""
    if not shutil.which("sbatch"):
        raise UserError("sbatch is not on the PATH. Run this command on a login node of the cluster.")
    process = _run_command("sbatch", "--test-only", input_text=job_script)
    if process.returncode:
        raise UserError(f"Slurm rejected the job. Check its partition, account and limits.\n{process.stderr.strip()}")


def submit_script(job_script: str) -> str:
    """Submit `job_script`, and return the job id."""
    process = _run_command("sbatch", "--parsable", input_text=job_script)
    if process.returncode:
        raise UserError(f"Slurm rejected the job: {process.stderr.strip()}")
    return process.stdout.strip().partition(";")[0]


def is_queued(job_name: str, timeout_seconds: float = _QUERY_TIMEOUT_SECONDS) -> bool:
    """Return whether a job of this name is pending or running. A failing `squeue` is retried for `timeout_seconds`."""
    deadline = time.monotonic() + timeout_seconds
    retry_seconds = 0.5
    command = ["squeue", "--noheader", "--all", "--format=%i", *_build_job_filter(job_name)]
    while (process := _run_command(*command)).returncode:
        if time.monotonic() + retry_seconds > deadline:
            raise UserError(f"squeue failed, so the state of job {job_name} is unknown: {process.stderr.strip()}")
        time.sleep(retry_seconds)
        retry_seconds = min(2 * retry_seconds, 30)
    return bool(process.stdout.strip())


def cancel_jobs(job_name: str) -> None:
    """Cancel this user's jobs named `job_name`, and wait until they have left the queue."""
    process = _run_command("scancel", *_build_job_filter(job_name))
    if process.returncode:
        raise UserError(f"scancel failed for job {job_name}: {process.stderr.strip()}")
    deadline = time.monotonic() + _CANCEL_TIMEOUT_SECONDS
    while is_queued(job_name):
        if time.monotonic() > deadline:
            raise UserError(f"Jobs named {job_name} are still terminating. Try again when `squeue` shows none.")
        time.sleep(1)


def _build_job_filter(job_name: str) -> list[str]:
    return [f"--name={job_name}", f"--user={getpass.getuser()}"]


def _run_command(*command: str, input_text: str = "") -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        command, input=input_text, capture_output=True, text=True, check=False, env=get_sbatch_environment()
    )
