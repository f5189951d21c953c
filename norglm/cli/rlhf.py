from collections.abc import Callable
from typing import NamedTuple

import typer

from norglm.cli.arguments import AsJson, LocalRank, RecipeAndOverrides, print_result, split_recipe_arguments


class ChainScript(NamedTuple):
    """The steps and the default recipe of a user's script. None selects the shipped one."""

    chain: Callable[..., object] | None = None
    default_recipe: str | None = None


def run_rlhf(
    context: typer.Context, arguments: RecipeAndOverrides = None, as_json: AsJson = False, local_rank: LocalRank = 0
) -> None:
    """Run RL on a summariser (rlhf_summ) or a chat model (rlhf_chat), and compare. The same command resumes it."""
    from norglm import api
    from norglm.config.loader import load_config, read_stage
    from norglm.config.stage import Stage
    from norglm.rlhf.chat.config import ChatRlhfRecipe
    from norglm.rlhf.config import RlhfRecipe
    from norglm.rlhf.report import format_chat_summary, format_summary
    from norglm.rlhf.result import RlOutcome

    script: ChainScript = context.obj or ChainScript()
    recipe_name, overrides = split_recipe_arguments(arguments, script.default_recipe or "rlhf_summ")
    is_chat = read_stage(recipe_name) == Stage.RLHF_CHAT
    run_directory = load_config(ChatRlhfRecipe if is_chat else RlhfRecipe, recipe_name, overrides).out
    result: RlOutcome
    if is_chat and not script.chain:  # `api.rlhf` rejects a recipe for chat, whose steps are fixed.
        result = api.rlhf_chat(recipe_name, *overrides)
        summary = format_chat_summary(result)
    else:
        result = api.rlhf(recipe_name, *overrides, chain=script.chain)
        summary = format_summary(result)
    outputs = "replies" if is_chat else "summaries"
    outputs_note = f"The model is {run_directory}/model, and {run_directory}/comparison.txt has {outputs} side by side."
    print_result(result, f"{summary}\n{outputs_note}", as_json)
