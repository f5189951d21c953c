from typing import Annotated

import typer

from norglm.cli.arguments import AsJson, Overrides


def inspect_batch(
    source: Annotated[str, typer.Argument(metavar="RUN|RECIPE", help="A run directory, or a recipe before training.")],
    overrides: Overrides = None,
    step: Annotated[int, typer.Option("--step", min=1, help="The step, from 1.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Decode the batch of a step, with the source of each sequence and, in fine-tuning, the tokens that carry loss."""
    from norglm.inspection.batch import load_batch

    batch = load_batch(source, step, overrides or ())
    print(batch.model_dump_json() if as_json else batch.format_text())
