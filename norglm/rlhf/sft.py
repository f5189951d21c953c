"""The `sft` step: supervised fine-tuning on the reference summaries."""

from norglm.finetune.stage import run_finetuning
from norglm.rlhf.context import RlhfContext
from norglm.rlhf.step_directory import enter_step
from norglm.run.progress import log_info


def finetune(context: RlhfContext) -> str:
    """Return the fine-tuned model's location, which is the recipe's model if that is already fine-tuned on the task."""
    if context.is_finetuned:
        if context.distributed.is_main_process:
            log_info(f"{context.recipe.model} is treated as fine-tuned. Set sft.skip=false to fine-tune it again.")
        return context.base_model.source.location

    step_directory = context.run_directory / "sft"
    with enter_step(step_directory, context.distributed):
        recipe = context.recipe.build_sft_recipe(
            context.task, context.splits_directory / "sft.jsonl", context.splits_directory / "validation.jsonl"
        )
        run_finetuning(recipe, context.stop_controller)
    return str(step_directory / "model")
