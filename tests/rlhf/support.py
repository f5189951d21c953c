"""A tiny run of the complete chain."""

import runpy

from norglm.config.loader import load_config
from norglm.finetune.stage import run_finetuning
from norglm.rlhf.config import RlhfRecipe
from norglm.rlhf.stage import run_rlhf
from norglm.tasks.overlap import TrainingExamples
from tests.finetune.support import NEWS_ITEMS, build_small_arguments, load_finetune_recipe, write_rows
from tests.support import ROOT

SMALL_OVERRIDES = [
    "sft.steps=2",
    "sft.batch_size=3",
    "reward.steps=3",
    "reward.batch_size=3",
    "reward.lr=0.01",
    "reward.min_gap=0.0001",
    "rl.steps=3",
    "rl.batch_size=3",
    "rl.lr=0.003",
    "rl.collapse=0",
    "lora.rank=4",
    "lora.dropout=0",
    "precision=fp32",
]
ROWS = [
    {"article": item["text"][: 30 + 3 * index], "summary": " ".join(item["summary"].split()[: 2 + index % 3])}
    for index, item in enumerate(NEWS_ITEMS)
]


def finetune_model(base_model, directory):
    data = write_rows(directory / "tuning.jsonl", ROWS)
    overrides = ["method=full", "train.steps=25", "optimizer.clip=1"]
    arguments = build_small_arguments("lora-summarization", base_model, data, directory / "run", *overrides)
    run_finetuning(load_finetune_recipe(arguments))
    # The RLHF tests reuse ROWS, and need splits of the full size. test_overlap.py tests the exclusion.
    TrainingExamples().write_to_exports(directory / "run")
    return directory / "run" / "model"


def build_small_overrides(model, encoder, data_directory, output_directory, *overrides):
    data = write_rows(data_directory / "articles.jsonl", ROWS)
    locations = [f"model={model}", f"reward.encoder={encoder}", f"data={data}", f"out={output_directory}"]
    return [*SMALL_OVERRIDES, *locations, *overrides]


def load_rlhf_recipe(overrides):
    return load_config(RlhfRecipe, "rlhf_summ", overrides)


def run_default_chain(overrides):
    chain = runpy.run_path(str(ROOT / "recipes/rlhf_summ.py"))["chain"]
    return run_rlhf(load_rlhf_recipe(overrides), chain)
