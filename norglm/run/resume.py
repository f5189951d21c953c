"""Keeps a resumed run on the hub commits that it started with."""

from pathlib import Path

from norglm.config.base import Recipe
from norglm.config.serialization import describe_changes
from norglm.run.directory import load_stored_recipe, read_existing_run

_COMMIT_HASH_LENGTH = 40


def get_pinned_commit(recipe: Recipe, key: str) -> str | None:
    """Return the commit that the existing run recorded for the hub model at `key`, which may have been updated since.

    Returns None for a new run, a local model, or a changed value of `key`.
    """
    existing_run = read_existing_run(recipe)
    if existing_run is None or not Path(recipe.out, "recipe.yaml").exists():
        return None
    commit = existing_run.inputs.get(key, "")
    if len(commit) != _COMMIT_HASH_LENGTH or describe_changes(load_stored_recipe(recipe), recipe, [key]):
        return None
    return commit
