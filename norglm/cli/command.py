"""The base class of all subcommands. It checks for repeated arguments, and adds examples to `--help`."""

import sys
from collections import Counter
from typing import Any

from typer.core import TyperCommand

from norglm.cli.arguments import is_main_process

# By subcommand: the `stage` of its recipes, and the arguments of an example.
_STAGE_EXAMPLES = {
    "prepare": ("prepare", "corpus input='news/*.jsonl' out=data/corpus"),
    "plan": ("pretrain", "norgpt-3b-fast --gpu H100 --gpus 8"),
    "pretrain": ("pretrain", "norgpt-tiny data=data/corpus out=runs/tiny train.steps=200"),
    "finetune": ("finetune", "lora-summarization model=runs/tiny data=pairs.csv out=runs/lora"),
    "dpo": ("dpo", "model=runs/chat data=preferences.jsonl out=runs/dpo"),
    "rlhf": ("rlhf", "rlhf_summ model=runs/lora data=articles.csv out=runs/rlhf"),
    "evaluate": ("evaluate", "nlebench model=runs/lora only=summarization data=test.csv"),
    "translate": ("translate", "translate data=pairs.csv columns=article out=runs/translated"),
}


class Command(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, parameters = self.make_parser(ctx).parse_args(list(args))  # One entry for each occurrence.
        for parameter, count in Counter(parameters).items():
            if count > 1 and not (parameter.multiple or getattr(parameter, "is_flag", False)):
                ctx.fail(f"{parameter.opts[0]} takes one value, but is given {count} times.")
        remaining_arguments = super().parse_args(ctx, args)
        _report_repeated_overrides(ctx.params.get("overrides") or ctx.params.get("arguments") or ())
        return remaining_arguments

    def format_help(self, ctx: Any, formatter: Any) -> None:
        if self.name in _STAGE_EXAMPLES:  # Built lazily, so that other commands do not read every recipe.
            from norglm.config.loader import list_bundled_recipes, read_stage

            stage, arguments = _STAGE_EXAMPLES[self.name]
            recipe_paths = list_bundled_recipes()
            names = [name for name, path in recipe_paths.items() if str(read_stage(path)).split()[0] == stage]
            self.epilog = f"Example: norglm {self.name} {arguments}\n\nShipped recipes: {', '.join(names)}"
        super().format_help(ctx, formatter)


def _report_repeated_overrides(overrides: list[str] | tuple[str, ...]) -> None:
    """Warn and do not fail, so that a script can append its caller's overrides to its own defaults."""
    for key, count in Counter(override.partition("=")[0] for override in dict.fromkeys(overrides)).items():
        if count > 1 and is_main_process():
            print(f"norglm: {key}= is given {count} different values. The last one is used.", file=sys.stderr)
