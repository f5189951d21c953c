from typing import TYPE_CHECKING

from norglm.cli.arguments import AsJson, LocalRank, RecipeAndOverrides, print_result, split_recipe_arguments

if TYPE_CHECKING:
    from norglm.dpo.result import DpoResult


def run_dpo(arguments: RecipeAndOverrides = None, as_json: AsJson = False, local_rank: LocalRank = 0) -> None:
    """Train a model on pairs of a chosen and a rejected completion, with DPO. The same command resumes the run."""
    from norglm import api
    from norglm.config.loader import load_config
    from norglm.dpo.config import DpoRecipe

    recipe_name, overrides = split_recipe_arguments(arguments, "dpo")
    run_directory = load_config(DpoRecipe, recipe_name, overrides).out
    result = api.dpo(recipe_name, *overrides)
    print_result(result, format_summary(result, run_directory), as_json)


def format_summary(result: "DpoResult", run_directory: str) -> str:
    from norglm.energy.estimate import format_kwh
    from norglm.metrics.preferences import describe_preference_accuracy

    counts = result.examples
    skipped_note = f", {result.skipped_steps:,} of them skipped as not finite" if result.skipped_steps else ""
    lines = [
        f"{run_directory}/model: {result.steps:,} steps{skipped_note}",
        f"  {counts.read:,} pairs: {counts.train:,} for training, {counts.held_out:,} held out, "
        f"{sum(counts.left_out.values()):,} skipped; {counts.cut:,} truncated",
        f"  {describe_preference_accuracy(result.model_dump())}",
        *(f"  {warning}" for warning in result.overlap.format_warnings("held-out prompts")),
        f"  {result.examples_per_s:,.1f} pairs/s, an estimated {format_kwh(result.kwh)}",
    ]
    return "\n".join(lines)
