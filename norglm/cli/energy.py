import math
from pathlib import Path
from typing import Annotated

import typer

from norglm.cli.arguments import AsJson
from norglm.errors import UserError
from norglm.io.tables import TableFormat

_MAX_RUN_COLUMNS = 5


def show_energy(
    run_paths: Annotated[list[Path] | None, typer.Argument(metavar="[RUN]...", help="Run directories.")] = None,
    include_ancestors: Annotated[bool, typer.Option("--lineage", help="Add their ancestors, each once.")] = False,
    table_format: Annotated[
        TableFormat, typer.Option("--format", case_sensitive=False, help="The format of the table.")
    ] = "text",
    hours: Annotated[float | None, typer.Option("--hours", min=0, help="The duration of a hypothetical run.")] = None,
    processors: Annotated[int | None, typer.Option("--processors", min=1, help="Its number of GPUs or cores.")] = None,
    tdp: Annotated[float | None, typer.Option("--tdp", min=0, help="The power of one processor, in watts.")] = None,
    pue: Annotated[
        float | None, typer.Option("--pue", min=1, help="The power usage effectiveness. By default 1.58.")
    ] = None,
    grid_intensity: Annotated[
        float | None, typer.Option("--grid-intensity", min=0, help="g CO2e/kWh, in place of the recorded intensity.")
    ] = None,
    grid_source: Annotated[str | None, typer.Option("--grid-source", help="The source of that intensity.")] = None,
    grid_year: Annotated[int | None, typer.Option("--grid-year", help="The year of that intensity.")] = None,
    as_json: AsJson = False,
) -> None:
    """Show the time, throughput and energy of runs, or calculate hours x processors x TDP x PUE / 1000."""
    from norglm.energy.estimate import DEFAULT_PUE, NORWAY_GRID, Grid
    from norglm.energy.report import build_hypothetical_report
    from norglm.run.lineage import resolve_lineage

    if not all(map(math.isfinite, filter(None, (hours, tdp, pue, grid_intensity)))):
        raise UserError("--hours, --tdp, --pue and --grid-intensity should be finite.")
    grid = None
    if grid_intensity is not None:
        grid = Grid(intensity=grid_intensity, source=grid_source or "source not given", year=grid_year)
    elif grid_source or grid_year:
        raise UserError("--grid-source and --grid-year describe --grid-intensity, which is missing.")

    if run_paths and (hours, processors, tdp, pue) == (None, None, None, None):
        report = resolve_lineage(run_paths, include_ancestors).build_energy_report(grid)
    elif not run_paths and hours is not None and processors is not None and tdp is not None:
        report = build_hypothetical_report(hours, processors, tdp, pue or DEFAULT_PUE, grid or NORWAY_GRID)
    else:
        raise UserError("Give either run directories, or all of --hours, --processors and --tdp.")

    if as_json:
        print(report.model_dump_json(indent=2))
        return
    tables = report.table().split_columns(_MAX_RUN_COLUMNS) if table_format == "text" else [report.table()]
    print("\n\n".join(table.as_format(table_format) for table in tables))
