"""The `norglm` command. Each subcommand imports its stage when it runs, so that `--help` is fast."""

import io
import os
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

import typer

import norglm
from norglm.cli import (
    annotate,
    chat,
    doctor,
    download,
    dpo,
    energy,
    evaluate,
    export,
    finetune,
    generate,
    init,
    inspect,
    plan,
    prepare,
    pretrain,
    quickstart,
    report,
    rlhf,
    score,
    submit,
    sweep,
    trace,
    translate,
)
from norglm.cli.arguments import is_main_process
from norglm.cli.command import Command
from norglm.errors import Stopped, UserError, is_transient_error
from norglm.redaction import redact_text

_SUBCOMMANDS: dict[str, Callable[..., None]] = {
    "quickstart": quickstart.run_quickstart,
    "init": init.copy_templates,
    "doctor": doctor.check_installation,
    "download": download.download_recipe_inputs,
    "prepare": prepare.prepare_corpus,
    "plan": plan.plan_pretraining,
    "pretrain": pretrain.pretrain_model,
    "finetune": finetune.finetune_model,
    "dpo": dpo.run_dpo,
    "rlhf": rlhf.run_rlhf,
    "evaluate": evaluate.evaluate_model,
    "trace": trace.trace_phrase,
    "translate": translate.translate_dataset,
    "annotate": annotate.serve_annotation_project,
    "submit": submit.submit_run,
    "sweep": sweep.run_sweep,
    "inspect": inspect.inspect_batch,
    "export": export.export_model,
    "publish": export.publish_model,
    "generate": generate.generate_from_prompt,
    "chat": chat.chat_with_model,
    "energy": energy.show_energy,
    "report": report.write_report,
}

app = typer.Typer(
    help="From raw Norwegian text to a language model, with an energy report.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for name, function in _SUBCOMMANDS.items():
    app.command(name, cls=Command)(function)
app.add_typer(score.app, name="score")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"norglm {norglm.__version__}")
        raise typer.Exit


@app.callback()
def _declare_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


def run_chain(chain: Callable[..., object]) -> None:
    """Run `norglm rlhf` with the calling script's arguments and `chain` as its steps.

    A YAML file next to the script, with the same stem, is the default recipe.
    """
    recipe_path = Path(sys.argv[0]).with_suffix(".yaml")
    main(["rlhf", *sys.argv[1:]], rlhf.ChainScript(chain, str(recipe_path) if recipe_path.is_file() else None))


def main(arguments: Sequence[str] | None = None, script: rlhf.ChainScript | None = None) -> None:
    """Run the command line `arguments`, by default `sys.argv[1:]`, and exit with its status."""
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):  # A model may generate text that a Latin-1 locale cannot encode.
        sys.stdout.reconfigure(encoding="utf-8", errors=sys.stdout.errors)
    try:
        app(arguments, prog_name="norglm", obj=script)
    except Stopped as stopped:
        if is_main_process():
            print(stopped, file=sys.stderr)
        sys.exit(stopped.status)
    except (UserError, OSError) as error:
        if not is_main_process():
            # Rank 0 usually has the same error. When it has printed it and exited, the launcher kills this rank.
            time.sleep(10)
        print(f"norglm: {redact_text(str(error))}", file=sys.stderr)
        sys.exit(1 if is_transient_error(error) else 2)  # A submitted job requeues itself on status 1.
