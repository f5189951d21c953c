import os
import shlex
import shutil
import sys
from pathlib import Path
from typing import Annotated

import typer

from norglm.cli import pretrain

_DEFAULT_OUTPUT_DIRECTORY = Path("runs/quickstart")


def run_quickstart(
    output_directory: Annotated[Path, typer.Option("--out", help="The output directory.")] = _DEFAULT_OUTPUT_DIRECTORY,
    corpus: Annotated[
        str | None, typer.Option("--corpus", help="Your own text: a file, a directory or a quoted glob.")
    ] = None,
) -> None:
    """Run every stage on a small sample: prepare, pretrain, LoRA, RLHF, evaluate, chat, report. Needs no network."""
    from norglm import api
    from norglm.energy.estimate import format_kwh
    from norglm.io.tables import replace_unprintable
    from norglm.quickstart import chain

    output_directory = output_directory.expanduser()
    result = chain.run_quickstart(output_directory, corpus)
    task_result = result.evaluation.tasks["summarization"]
    total_kwh = api.energy(output_directory / "evaluate", output_directory / "chat", lineage=True).kwh
    article = replace_unprintable(result.example_prediction["input.article"])
    summary = replace_unprintable(result.example_prediction["prediction"])
    messages = result.example_messages
    next_command = [_find_executable(), "chat", str(output_directory / "chat"), "--prompt", messages[0]["content"]]
    lines = [
        pretrain.format_summary(result.pretrain, str(output_directory / "pretrain")),
        result.rlhf.verdict,
        f"ROUGE-L is {task_result.scores['rougeL']:.1f} on {task_result.n} new articles.",
        f"All stages together took an estimated {format_kwh(total_kwh)}.",
        f"\nA synthetic article:\n  {article}\nThe model's summary:\n  {summary}",
        f"\nThe report is {output_directory / 'report.html'}",
        f"Next: {shlex.join(next_command)}",
        "\nA conversation with the chat model:",
        *(f"  {message['role']}: {replace_unprintable(message['content'])}" for message in messages),
    ]
    print("\n".join(lines))


def _find_executable() -> str:
    """Return how to invoke norglm from the shell. `make quickstart` does not activate the virtual environment."""
    return "norglm" if shutil.which("norglm") else os.path.relpath(Path(sys.executable).with_name("norglm"))
