from pathlib import Path
from typing import Annotated

import typer

from norglm.export.options import ExportFormat, ExportPrecision


def export_model(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="RUN...", help="A run, a model or adapter directory, or several branches to average."),
    ],
    steps: Annotated[
        list[int] | None, typer.Option("--step", help="A checkpoint. Repeat it for the mean of several.")
    ] = None,
    output_path: Annotated[
        Path | None,
        typer.Option("--out", help="A new directory or FILE.gguf. For checkpoints, by default in RUN/exports."),
    ] = None,
    export_format: Annotated[
        ExportFormat | None,
        typer.Option("--format", help="By default gguf if --out ends with .gguf, and otherwise hf."),
    ] = None,
    precision: Annotated[
        ExportPrecision | None, typer.Option("--precision", help="The weights' dtype. f16 and q8_0 are for GGUF.")
    ] = None,
    base_model: Annotated[
        str | None,
        typer.Option("--base-model", help="An adapter's base model: a hub id, or for GGUF also a directory."),
    ] = None,
) -> None:
    """Write a model, an adapter or checkpoints as a Hugging Face directory or a GGUF file, and print its path."""
    from norglm import api

    print(
        api.export(
            paths, output_path, format=export_format, steps=steps or (), precision=precision, base_model=base_model
        )
    )


def publish_model(
    path: Annotated[Path, typer.Argument(metavar="MODEL", help="A run, a model or adapter directory, or a GGUF file.")],
    repo_id: Annotated[str, typer.Argument(metavar="NAMESPACE/NAME", help="The repository, which need not exist.")],
    is_public: Annotated[
        bool, typer.Option("--public", help="Create a public repository, or upload to an existing public one.")
    ] = False,
    base_model: Annotated[
        str | None, typer.Option("--base-model", help="The hub id of an adapter's published base model.")
    ] = None,
) -> None:
    """Upload a model and its card to the Hugging Face Hub, privately by default, and print the repository's URL."""
    from norglm import api

    print(api.publish(path, repo_id, public=is_public, base_model=base_model))
