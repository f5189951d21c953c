from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from norglm.cli.arguments import Overrides
from norglm.errors import UserError


def serve_annotation_project(
    project_file: Annotated[
        str, typer.Argument(metavar="PROJECT", help="A YAML file with task, data, out and annotators.")
    ],
    overrides: Overrides = None,
    port: Annotated[int, typer.Option("--port", min=0, max=65535, help="The port. 0 selects a free one.")] = 8000,
    host: Annotated[str, typer.Option("--host", help="The address to listen on.")] = "127.0.0.1",
    only_export: Annotated[
        bool, typer.Option("--export", help="Write the exports and exit. The server may be running.")
    ] = False,
    reset_names: Annotated[
        list[str] | None,
        typer.Option("--reset-link", metavar="NAME", help="Replace the link of an annotator, or of `coordinator`."),
    ] = None,
) -> None:
    """Serve a web page for writing questions and summaries, rating translations, or comparing completions."""
    from norglm.annotate.config import ProjectConfig
    from norglm.config.loader import load_config

    if not (only_export or (find_spec("fastapi") and find_spec("uvicorn"))):
        raise UserError(
            "annotate needs FastAPI and uvicorn. In norglm's source directory, run: pip install '.[annotate]'"
        )
    if only_export and reset_names:
        raise UserError("--reset-link applies when the server starts. Remove --export.")
    if not Path(project_file).expanduser().is_file():
        raise UserError(f"{project_file} is not a file. Pass a YAML file with task, data, out and annotators.")
    config = load_config(ProjectConfig, project_file, overrides or ())
    if only_export:
        from norglm.annotate.workspace import export_project

        for path, record_count in export_project(config).items():
            print(f"{path}: {record_count:,} records")
        return

    from norglm.annotate.server import serve_project

    serve_project(config, host, port, reset_names or ())
