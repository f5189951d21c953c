from typing import TYPE_CHECKING

from norglm.cli.arguments import AsJson, LocalRank, Overrides, RecipeName, print_result

if TYPE_CHECKING:
    from norglm.pretrain.result import PretrainResult


def pretrain_model(
    recipe_name: RecipeName, overrides: Overrides = None, as_json: AsJson = False, local_rank: LocalRank = 0
) -> None:
    """Train a model on a prepared corpus, from scratch or from model=. The same command resumes the run."""
    from norglm import api
    from norglm.config.loader import load_config
    from norglm.pretrain.config import PretrainRecipe

    run_directory = load_config(PretrainRecipe, recipe_name, overrides or ()).out
    result = api.pretrain(recipe_name, *overrides or ())
    print_result(result, format_summary(result, run_directory), as_json)


def format_summary(result: "PretrainResult", run_directory: str) -> str:
    from norglm.energy.estimate import format_kwh

    skipped_note = f", {result.skipped_steps:,} of them skipped" if result.skipped_steps else ""
    position_losses = [f"{positions}: {loss:.3f}" for positions, loss in result.val_loss_by_position.items()]
    position_line = f"  loss by position {', '.join(position_losses)}\n" if len(position_losses) > 1 else ""
    return (
        f"{run_directory}/model: {result.tokens:,} tokens in {result.steps:,} steps{skipped_note}\n"
        f"  validation loss {result.val_loss:.3f}, {result.val_bpb:.3f} bits per byte\n"
        f"{position_line}"
        f"  {result.tokens_per_s:,.0f} tokens/s, an estimated {format_kwh(result.kwh)}"
    )
