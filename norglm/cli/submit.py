from typing import Annotated

import typer

from norglm.cli.arguments import Overrides, RecipeName
from norglm.errors import UserError


def submit_run(
    recipe_name: RecipeName,
    site_name: Annotated[str, typer.Option("--site", help="olivia, lumi, or a YAML file that describes the cluster.")],
    overrides: Overrides = None,
    nodes: Annotated[
        int | None, typer.Option("--nodes", min=1, help="The number of nodes. By default the site's.")
    ] = None,
    account: Annotated[str | None, typer.Option("--account", help="The Slurm account. By default the site's.")] = None,
    container: Annotated[
        str | None, typer.Option("--container", help="The path of an image with norglm installed.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Print the job's script, and submit nothing.")] = False,
) -> None:
    """Train or evaluate as a Slurm job that saves before its time limit and requeues itself.

    An override of the form site.KEY=VALUE replaces a key of the site.
    """
    from norglm.config.stage import Stage
    from norglm.registry import STAGES, check_job, load_any_recipe, pin_inputs
    from norglm.run.config import RunRecipe
    from norglm.slurm.job import build_job_script, submit_job
    from norglm.slurm.sites import load_site, split_site_overrides

    recipe_overrides, site_overrides = split_site_overrides(overrides or ())
    recipe = load_any_recipe(recipe_name, recipe_overrides)
    if STAGES[recipe.stage].check_submission is None or not isinstance(recipe, RunRecipe):
        advice = "Use `norglm prepare` with executor=slurm." if recipe.stage == Stage.PREPARE else "Run it under srun."
        raise UserError(f"{recipe_name} is a recipe for `norglm {recipe.stage}`, which submit does not take. {advice}")

    site_options = {"nodes": nodes, "account": account, "container": container}
    site_overrides += [f"{key}={value}" for key, value in site_options.items() if value]
    site = load_site(site_name, site_overrides)

    job_script = build_job_script(recipe, site)
    if dry_run:
        print(job_script, end="")
        return

    check_job(recipe, site)
    pin_inputs(recipe)
    job_id = submit_job(recipe, job_script)
    log_path = f"{recipe.out}/slurm/{job_id}.log"
    print(f"Submitted job {job_id}. Its log is {log_path}, and `touch {recipe.out}/STOP` stops it.")
