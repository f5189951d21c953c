from pathlib import Path
from typing import Annotated

import typer


def write_report(
    run_paths: Annotated[
        list[Path], typer.Argument(metavar="RUN...", help="Run directories, or a directory that contains them.")
    ],
    output_path: Annotated[Path, typer.Option("--out", help="The HTML file to write.")] = Path("report.html"),
    assets_directory: Annotated[
        Path | None, typer.Option("--assets", help="A directory for figures as PDF, and tables as CSV and LaTeX.")
    ] = None,
) -> None:
    """Write one HTML page on runs and their ancestors, finished or not. It opens offline."""
    from norglm import api

    print(api.report(*run_paths, out=output_path, assets=assets_directory))
