"""The arguments that several subcommands share, and the printing of their results."""

import os
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from pydantic import BaseModel

RecipeName = Annotated[str, typer.Argument(metavar="RECIPE", help="A YAML file, or a shipped recipe's name.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Overrides of the recipe's keys.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, to standard output.")]
ShowWords = Annotated[bool, typer.Option("--show-words", help="Do not mask offensive words.")]
# The deepspeed launcher passes this, and also sets it in the environment.
LocalRank = Annotated[int, typer.Option("--local_rank", hidden=True)]
RecipeAndOverrides = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[RECIPE] [KEY=VALUE]...", help="A YAML file in place of the shipped recipe, and overrides."
    ),
]


def split_recipe_arguments(arguments: list[str] | None, default_recipe: str) -> tuple[str, list[str]]:
    """Return the recipe name and the overrides of a `RecipeAndOverrides` argument."""
    if arguments and "=" not in arguments[0]:
        return arguments[0], arguments[1:]
    return default_recipe, arguments or []


def is_main_process() -> bool:
    """Return whether this is rank 0, without importing torch."""
    return os.environ.get("RANK", "0") == "0"


def print_result(result: "BaseModel", summary: str, as_json: bool) -> None:
    """Print `result` as JSON, or else `summary`, on the main process only."""
    if is_main_process():
        print(result.model_dump_json(indent=2) if as_json else summary)
