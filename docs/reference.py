"""Generates reference.md from the docstrings of the recipes' fields. Usage: python docs/reference.py"""

import ast
import functools
import inspect
import itertools
import json
import textwrap
from pathlib import Path

from norglm.config.base import Recipe
from norglm.config.fields import iterate_keys
from norglm.config.loader import read_config_tree
from norglm.config.serialization import flatten_tree
from norglm.config.stage import Stage
from norglm.inference.translator_config import TranslatorConfig
from norglm.registry import STAGES
from norglm.rlhf.config import StepConfig
from norglm.run.config import RunRecipe
from norglm.training.config import TrainingRecipe

PAGE_PATH = Path(__file__).with_suffix(".md")
INTRODUCTION = """# Recipe reference

Generated from the config classes by `python docs/reference.py`. [Recipes](recipes.md) explains how to write a recipe.
Each key is listed once. The section of a stage names the keys that it shares with the sections above.
"""
BASE_CLASSES = {
    "Every recipe": Recipe,
    "Every run of a model": RunRecipe,
    "Pretraining and fine-tuning": TrainingRecipe,
}
# The defaults of these stages come from a bundled recipe.
DEFAULT_RECIPES = {
    Stage.DPO: "dpo",
    Stage.RLHF: "rlhf_summ",
    Stage.RLHF_CHAT: "rlhf_chat",
    Stage.EVALUATE: "nlebench",
    Stage.EVALUATE_HARMS: "harms",
    Stage.EVALUATE_NOREVAL: "noreval",
    Stage.TRANSLATE: "translate",
}
# These classes are listed wherever they are used, since each use has different defaults.
REPEATED_CLASSES = (StepConfig, TranslatorConfig)


@functools.cache
def read_field_docstrings(config_class):
    """Return the docstrings of the fields that `config_class` itself declares, by field name."""
    statements = ast.parse(textwrap.dedent(inspect.getsource(config_class))).body[0].body
    return {
        statement.target.id: " ".join(next_statement.value.value.split())
        for statement, next_statement in itertools.pairwise(statements)
        if isinstance(statement, ast.AnnAssign) and isinstance(next_statement, ast.Expr)
    }


def find_documenting_class(section_class, name):
    for base_class in section_class.__mro__:
        if base_class.__module__.startswith("norglm") and name in read_field_docstrings(base_class):
            return base_class
    raise ValueError(f"{section_class.__name__}.{name} has no docstring.")


def list_leaf_keys(recipe_class):
    """Return the results of `iterate_keys` for the keys that take a value, with the top-level keys first."""
    entries = list(iterate_keys(recipe_class))
    leaves = [entry for entry in entries if not any(key.startswith(f"{entry[0]}.") for key, _, _ in entries)]
    return sorted(leaves, key=lambda entry: ("NAME" in entry[0], "." in entry[0]))


def format_default(field, recipe_value):
    value = recipe_value or (None if field.is_required() else field.default)
    if value in (None, [], {}):
        return "required" if field.is_required() else ""
    is_printable = isinstance(value, str) and value.isprintable()
    return f"`{value if is_printable else json.dumps(value, ensure_ascii=False)}`"


def render_section(heading, recipe_class, recipe_defaults, listed_fields):
    """Return the Markdown for the fields that are not in `listed_fields`, and add them to it."""
    table_lines = ["| Key | Default | Description |", "|---|---|---|"]
    shared_keys = []
    for key, section_class, name in list_leaf_keys(recipe_class):
        documenting_class = find_documenting_class(section_class, name)
        if (documenting_class, name) in listed_fields and documenting_class not in REPEATED_CLASSES:
            shared_keys.append(f"`{key.rpartition('.')[0] or key}`")
            continue
        listed_fields.add((documenting_class, name))
        default = format_default(section_class.model_fields[name], recipe_defaults.get(key))
        table_lines.append(f"| `{key}` | {default} | {read_field_docstrings(documenting_class)[name]} |")
    paragraphs = [f"## {heading}"]
    if shared_keys:
        paragraphs.append(
            f"It also has {', '.join(dict.fromkeys(shared_keys))}, with the keys that are listed elsewhere."
        )
    return "\n\n".join([*paragraphs, "\n".join(table_lines)]) + "\n"


def render_page():
    listed_fields = set()
    sections = [render_section(heading, base_class, {}, listed_fields) for heading, base_class in BASE_CLASSES.items()]
    for stage, spec in STAGES.items():
        tree = read_config_tree(DEFAULT_RECIPES[stage], spec.recipe_class) if stage in DEFAULT_RECIPES else {}
        sections.append(render_section(f"`{stage}`", spec.recipe_class, dict(flatten_tree(tree)), listed_fields))
    return "\n".join([INTRODUCTION, *sections])


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
