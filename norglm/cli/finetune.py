from typing import TYPE_CHECKING

from norglm.cli.arguments import AsJson, LocalRank, Overrides, RecipeName, print_result

if TYPE_CHECKING:
    from norglm.finetune.result import FinetuneResult


def finetune_model(
    recipe_name: RecipeName, overrides: Overrides = None, as_json: AsJson = False, local_rank: LocalRank = 0
) -> None:
    """Fine-tune a model on a task, with LoRA by default. The same command resumes the run."""
    from norglm import api
    from norglm.config.loader import load_config
    from norglm.finetune.config import FinetuneRecipe

    run_directory = load_config(FinetuneRecipe, recipe_name, overrides or ()).out
    result = api.finetune(recipe_name, *overrides or ())
    print_result(result, format_summary(result, run_directory), as_json)


def format_summary(result: "FinetuneResult", run_directory: str) -> str:
    from norglm.energy.estimate import format_kwh

    counts = result.examples
    skipped_note = f", {result.skipped_steps:,} of them skipped" if result.skipped_steps else ""
    lines = [
        f"{run_directory}/model: {result.steps:,} steps{skipped_note}",
        f"  {counts.read:,} examples: {counts.train:,} for training, {counts.held_out:,} for validation, "
        f"{sum(counts.left_out.values()):,} skipped; {counts.cut:,} truncated",
        f"  validation loss {result.val_loss_before:.3f} before, {result.val_loss:.3f} after",
    ]
    if result.val_macro_f1 is not None:
        lines.append(
            f"  accuracy {result.val_accuracy:.1f} and macro F1 {result.val_macro_f1:.1f}; "
            f"the majority class gets {result.majority_accuracy:.1f} and {result.majority_macro_f1:.1f}"
        )
    lines.append(f"  {result.examples_per_s:,.1f} examples/s, an estimated {format_kwh(result.kwh)}")
    return "\n".join(lines)
