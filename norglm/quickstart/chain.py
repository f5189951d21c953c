"""Runs every stage in turn, on a model that is small enough for two CPU cores."""

from pathlib import Path
from typing import Any, NamedTuple

from norglm import api
from norglm.config.base import Recipe
from norglm.config.loader import list_bundled_recipes
from norglm.config.stage import Stage
from norglm.errors import UserError
from norglm.evaluate.nlebench.result import NlebenchResult
from norglm.io import files
from norglm.pretrain.result import PretrainResult
from norglm.quickstart import sample
from norglm.rlhf.result import RlhfResult
from norglm.run.directory import read_existing_run
from norglm.run.progress import log_info

_STAGES_BY_DIRECTORY = {
    "corpus": Stage.PREPARE,
    "pretrain": Stage.PRETRAIN,
    "finetune": Stage.FINETUNE,
    "rlhf": Stage.RLHF,
    "evaluate": Stage.EVALUATE,
    "chat": Stage.FINETUNE,
}
# The ranges are disjoint, so held-out articles are unseen in every earlier stage.
_ARTICLE_INDICES = {
    "news": range(6000),
    "finetune": range(9000, 12_000),
    "rlhf": range(12_000, 15_000),
    "chat": range(15_000, 16_500),
    "test": range(20_000, 20_100),
}
_ITEM_GENERATORS = {"news": sample.generate_pretraining_item, "chat": sample.generate_conversation}
_PRETRAINING_OVERRIDES = [
    "train.steps=1000",
    "train.batch_size=8",
    "architecture.context=128",  # The synthetic articles are short.
    # With tied embeddings and more heads, the model learns sooner to copy facts from the article.
    "architecture.tie_embeddings=true",
    "architecture.heads=4",
    "optimizer.embedding_lr_scale=1",
]
_LORA_OVERRIDES = [
    "lora.targets=all",
    "data_licence=synthetic",
    # In bf16 a CPU builds a kernel for each new sequence length, which takes longer than this model's matmuls.
    "precision=fp32",
]
_TASK_OVERRIDES = ["task.columns.article=text", *_LORA_OVERRIDES]
_CHAT_OVERRIDES = ["train.steps=150", "optimizer.lr=5e-3", "validation.examples=24", *_LORA_OVERRIDES]
_RLHF_OVERRIDES = (
    "reward.steps=100 reward.lr=2e-3 rl.steps=10 rl.lr=5e-4 rl.samples=8 candidates.temperature=1.3 rl.temperature=1.3 "
    "split.reward=6 split.most_held_out=150 split.most_validation=100"
).split()
_EVALUATION_OVERRIDES = ["only=summarization", "tasks.summarization.columns.article=text", "mauve.featurizer=null"]


class QuickstartResult(NamedTuple):
    pretrain: PretrainResult
    rlhf: RlhfResult
    evaluation: NlebenchResult
    example_prediction: dict[str, Any]
    """The prediction record of the first test article."""
    example_messages: list[dict[str, Any]]
    """A conversation with the chat model about that article."""


def run_quickstart(output_directory: Path, corpus: str | None = None) -> QuickstartResult:
    """Run the stages in `output_directory`.

    `corpus` replaces the synthetic sample in pretraining. The later stages always use the sample.
    """
    _check_output_directory(output_directory)
    data_paths = _write_sample_data(output_directory, include_pretraining_data=not corpus)
    directories = {name: output_directory / name for name in _STAGES_BY_DIRECTORY}
    recipes = list_bundled_recipes()
    vocab_size = 4096 if corpus else 1024  # The sample has few distinct words.

    _log_stage(1, "Preparing the corpus")
    api.prepare(
        recipes["corpus"],
        input=corpus or data_paths["news"],
        out=directories["corpus"],
        tokenizer={"vocab_size": vocab_size},
    )

    _log_stage(2, "Pretraining")
    pretrain_result = api.pretrain(
        recipes["norqwen-tiny"],
        *_PRETRAINING_OVERRIDES,
        data=directories["corpus"],
        out=directories["pretrain"],
    )

    _log_stage(3, "Fine-tuning a summariser with LoRA")
    api.finetune(
        recipes["lora-summarization"],
        *_TASK_OVERRIDES,
        "train.steps=200",
        "optimizer.lr=5e-3",
        model=directories["pretrain"],
        data=data_paths["finetune"],
        out=directories["finetune"],
    )

    _log_stage(4, "RLHF, with the pretrained model as the encoder")
    rlhf_result = api.rlhf(
        recipes["rlhf_summ"],
        *_TASK_OVERRIDES,
        *_RLHF_OVERRIDES,
        reward={"encoder": directories["pretrain"]},
        model=directories["finetune"],
        data=data_paths["rlhf"],
        out=directories["rlhf"],
    )

    _log_stage(5, "Evaluating")
    evaluation_result = api.evaluate(
        recipes["nlebench"],
        *_EVALUATION_OVERRIDES,
        model=directories["rlhf"],
        data=data_paths["test"],
        out=directories["evaluate"],
    )

    _log_stage(6, "Fine-tuning a chat model")
    api.finetune(
        recipes["chat"],
        *_CHAT_OVERRIDES,
        model=directories["pretrain"],
        data=data_paths["chat"],
        out=directories["chat"],
    )

    _log_stage(7, "Writing the report")
    api.report(directories["evaluate"], directories["chat"], out=output_directory / "report.html")
    predictions = files.read_json_lines(directories["evaluate"] / "predictions" / "summarization.jsonl")
    messages = _run_example_conversation(directories["chat"])
    return QuickstartResult(pretrain_result, rlhf_result, evaluation_result, predictions[0], messages)


def _run_example_conversation(model: Path) -> list[dict[str, Any]]:
    session = api.chat(model, temperature=0, max_tokens=32)
    for message in sample.generate_conversation(_ARTICLE_INDICES["test"][0])["messages"]:
        if message["role"] == "user":
            session.send_message(message["content"])
    return session.messages


def _check_output_directory(output_directory: Path) -> None:
    if output_directory.is_file() or (output_directory / "run.json").exists():
        raise UserError(f"{output_directory} is a file or contains another run. Choose another --out.")
    for name, stage in _STAGES_BY_DIRECTORY.items():
        # This raises if the directory contains anything but a run of `stage`.
        read_existing_run(Recipe(stage=stage, out=str(output_directory / name)))


def _write_sample_data(directory: Path, include_pretraining_data: bool) -> dict[str, Path]:
    """Write the sample files that are missing, and return their paths by name."""
    paths = {name: directory / f"synthetic-{name}.jsonl" for name in _ARTICLE_INDICES}
    for name, path in paths.items():
        is_pretraining_data = name == "news"
        if not path.exists() and (include_pretraining_data or not is_pretraining_data):
            generate_item = _ITEM_GENERATORS.get(name, sample.generate_news_item)
            files.write_json_lines(path, map(generate_item, _ARTICLE_INDICES[name]))
    return paths


def _log_stage(position: int, description: str) -> None:
    log_info(f"\n[{position}/{len(_STAGES_BY_DIRECTORY) + 1}] {description}")
