"""Synthetic preference pairs, and TRL's own trainer, which DPO is compared with."""

import shutil
from pathlib import Path

import pytest
import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer

from norglm.config.loader import load_config
from norglm.distributed.context import DistributedContext
from norglm.dpo import preflight
from norglm.dpo.config import DpoRecipe
from norglm.dpo.losses import build_trl_options
from norglm.finetune.sampler import EpochSampler
from norglm.finetune.splitting import hash_group
from norglm.hardware import get_local_cpu
from tests.finetune.support import NEWS_ITEMS, load_trained_weights
from tests.pretrain.support import read_metric_column

# It has nothing after a turn's EOS token, which TRL would count as part of the completion.
CHAT_TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}\n{{ message.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant\n{% endif %}"
)
SMALL_OVERRIDES = ["train.steps=4", "train.batch_size=7", "lora.rank=4", "precision=fp32", "validation.share=0.2"]
SMALL_OVERRIDES += ["optimizer.lr=0.003", "schedule.final_lr=0.003", "schedule.warmup_share=0"]
# All lengths vary, and every third pair's completions start with the same words.
TEXT_ROWS = [
    {
        "prompt": f"{index} {item['text'][: 20 + 3 * index]}".strip(),
        "chosen": item["summary"][: 15 + 7 * (index % 5)].strip(),
        "rejected": (item["text"][: 9 + 5 * (index % 7)] if index % 3 else f"{item['summary'][:12]} nei").strip(),
    }
    for index, item in enumerate(NEWS_ITEMS[:24])
]


def convert_to_messages(row):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    return {name: [{"role": role, "content": row[name]}] for name, role in roles.items()}


def copy_with_chat_template(model_directory, output_directory):
    shutil.copytree(model_directory, output_directory)
    Path(output_directory, "chat_template.jinja").write_text(CHAT_TEMPLATE)
    return output_directory


def load_dpo_recipe(overrides):
    return load_config(DpoRecipe, "dpo", overrides)


def build_cpu_job(recipe):
    dataset_files = preflight.find_dataset_files(recipe)
    return preflight.build_job(recipe, recipe.model, dataset_files, get_local_cpu(), DistributedContext(0, 1, 0, 1))


def find_text_rows(pairs):
    rows_by_hash = {hash_group(row["prompt"]).normalized: row for row in TEXT_ROWS}
    return [rows_by_hash[pair.group_hashes.normalized] for pair in pairs]


def create_trl_trainer(recipe, model, reference_model, text_rows):
    """TRL gets the rows as text, so that it also checks the tokenization and the completion mask."""
    tokenizer = AutoTokenizer.from_pretrained(recipe.model)
    if tokenizer.chat_template:
        rows = list(map(convert_to_messages, text_rows))
    else:
        rows = [row | {"chosen": f" {row['chosen']}", "rejected": f" {row['rejected']}"} for row in text_rows]
    arguments = DPOConfig(
        f"{recipe.out}-trl",
        **build_trl_options(recipe.loss),
        loss_weights=recipe.loss.weights or None,
        max_steps=recipe.train.steps,
        per_device_train_batch_size=recipe.train.batch_size,
        train_sampling_strategy="sequential",
        learning_rate=recipe.optimizer.lr,
        lr_scheduler_type="constant",
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    return DPOTrainer(
        model, reference_model, arguments, train_dataset=Dataset.from_list(rows), processing_class=tokenizer
    )


def check_against_trl(recipe):
    """Compare a finished run's losses, gradient norms, weights and held-out metrics with those of `DPOTrainer`."""
    dataset = build_cpu_job(recipe).dataset
    sampler = EpochSampler(dataset.train, recipe.train.batch_size, recipe.seed)
    pairs = [pair for step in range(1, recipe.train.steps + 1) for pair in sampler.get_batch(step)]
    model = AutoModelForCausalLM.from_pretrained(recipe.model)
    if recipe.method == "lora":
        torch.manual_seed(recipe.seed)
        model = get_peft_model(model, LoraConfig(r=recipe.lora.rank, lora_alpha=32, target_modules="all-linear"))
    trainer = create_trl_trainer(recipe, model, None, find_text_rows(pairs))
    trainer.train()

    logs = trainer.state.log_history[:-1]
    for name, tolerance in (("loss", 1e-4), ("grad_norm", 1e-3)):
        assert read_metric_column(recipe.out, name) == pytest.approx([log[name] for log in logs], rel=tolerance)
    if recipe.method == "lora":
        expected_weights = get_peft_model_state_dict(model)
        torch.testing.assert_close(load_trained_weights(recipe.out), expected_weights, atol=2e-4, rtol=0)

    exported_model = AutoModelForCausalLM.from_pretrained(Path(recipe.out, "model"))
    base_model = AutoModelForCausalLM.from_pretrained(recipe.model)
    evaluator = create_trl_trainer(recipe, exported_model, base_model, find_text_rows(dataset.validation))
    loss = evaluator.compute_loss(exported_model.eval(), evaluator.data_collator(list(evaluator.train_dataset)))
    metrics = evaluator._metrics["eval"]
    expected_metrics = {
        "val_loss": loss.item(),
        "val_accuracy": 100 * metrics["rewards/accuracies"][0],
        "val_chosen_reward": metrics["rewards/chosen"][0],
        "val_rejected_reward": metrics["rewards/rejected"][0],
    }
    actual_metrics = {name: read_metric_column(recipe.out, name)[-1] for name in expected_metrics}
    assert actual_metrics == pytest.approx(expected_metrics, abs=1e-4)
