from typing import Annotated

import typer

from norglm.cli.arguments import AsJson, LocalRank, Overrides, RecipeName, print_result
from norglm.errors import UserError


def run_sweep(
    recipe_name: RecipeName,
    grid_options: Annotated[
        list[str], typer.Option("--grid", metavar="KEY=A,B", help="The values of one key. Repeatable.")
    ],
    overrides: Overrides = None,
    site_name: Annotated[
        str | None, typer.Option("--site", help="Submit a Slurm job for each run, to olivia, lumi or a site file.")
    ] = None,
    metric: Annotated[
        str | None, typer.Option("--metric", help="The field of result.json to rank by, such as val_bpb.")
    ] = None,
    wait: Annotated[bool, typer.Option("--wait/--no-wait", help="Whether to wait for the Slurm jobs.")] = True,
    as_json: AsJson = False,
    local_rank: LocalRank = 0,
) -> None:
    """Train every combination of a grid of settings in out=, and rank the runs. The same command resumes.

    An override of the form site.KEY=VALUE replaces a key of the site.
    """
    from norglm import api
    from norglm.sweep.grid import parse_grid_options

    grid = parse_grid_options(grid_options)
    result = api.sweep(recipe_name, *overrides or (), grid=grid, site=site_name, metric=metric, wait=wait)
    print_result(result, result.table().as_format("text"), as_json)
    if failed_count := sum(run.state == "failed" for run in result.runs):
        raise UserError(f"{failed_count} of {len(result.runs)} runs failed.")
