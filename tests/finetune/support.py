"""Tiny models and data, and the reference peft loop that fine-tuning is compared with. Needs no corpus library."""

import json
from pathlib import Path

import pytest
import torch
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForMaskedLM,
    AutoModelForSequenceClassification,
    PreTrainedTokenizerFast,
)

from norglm.config.loader import load_config
from norglm.distributed.context import DistributedContext
from norglm.finetune import preflight
from norglm.finetune.config import FinetuneRecipe
from norglm.finetune.dataset import find_dataset_files
from norglm.finetune.sampler import EpochSampler
from norglm.finetune.stage import run_finetuning
from norglm.hardware import get_local_cpu
from norglm.models.path_resolution import resolve_model_path
from norglm.quickstart.sample import generate_news_item
from norglm.training.lr_scheduler import compute_learning_rate
from tests.models.family_checks import FAMILIES
from tests.pretrain.support import read_metric_column

NEWS_ITEMS = [generate_news_item(index) for index in range(40)]
MODEL_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 160}
_GROUPED_QUERY_SIZES = {"intermediate_size": 48, "num_key_value_heads": 2}
ARCHITECTURE_OVERRIDES = {
    "gpt2": {},
    "llama": _GROUPED_QUERY_SIZES,
    "qwen3": _GROUPED_QUERY_SIZES | {"head_dim": 8},
    "gptj": {"rotary_dim": 6},
    "mistral": _GROUPED_QUERY_SIZES | {"sliding_window": 5},
    "gemma2": _GROUPED_QUERY_SIZES | {"head_dim": 8, "final_logit_softcapping": 2.0},
    "gemma4_text": _GROUPED_QUERY_SIZES | FAMILIES["gemma4_text"] | {"vocab_size_per_layer_input": 512},
    "bert": {"intermediate_size": 48},
    "modernbert": {"intermediate_size": 48, "cls_token_id": 1, "sep_token_id": 2},
    "xlm-roberta": {"intermediate_size": 48},
}
SMALL_OVERRIDES = [
    "train.steps=4",
    "train.batch_size=8",
    "optimizer.lr=0.01",
    "optimizer.clip=0.05",
    "lora.rank=4",
    "lora.dropout=0",
    "precision=fp32",
    "validation.share=0.12",
]


def build_tokenizer(style="gpt2"):
    """Train a BPE tokenizer. `gpt2` adds no token, `llama` a BOS token and a space, and `bert` BOS and [SEP]."""
    backend = Tokenizer(models.BPE())
    if style == "llama":
        backend.pre_tokenizer = pre_tokenizers.Metaspace()
        backend.decoder = decoders.Metaspace()
    else:
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
    alphabet = [*pre_tokenizers.ByteLevel.alphabet(), "\n"]
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=["</s>", "<s>", "[SEP]", "<pad>"], initial_alphabet=alphabet, show_progress=False
    )
    backend.train_from_iterator([item["text"] + " " + item["summary"] for item in NEWS_ITEMS], trainer)
    special_ids = [("<s>", 1), ("[SEP]", 2)]
    options = {"eos_token": "</s>"}
    if style == "llama":
        backend.post_processor = processors.TemplateProcessing("<s> $A", "<s> $A <s> $B", special_ids)
    if style == "bert":
        backend.post_processor = processors.TemplateProcessing("<s> $A [SEP]", "<s> $A [SEP] $B:1 [SEP]:1", special_ids)
        names = ["input_ids", "token_type_ids", "attention_mask"]
        options = {"sep_token": "[SEP]", "pad_token": "<pad>", "model_input_names": names, "model_max_length": 150}
    return PreTrainedTokenizerFast(tokenizer_object=backend, **options)


def save_model(directory, model_type, dtype=torch.float32, **sizes):
    is_encoder = "bert" in model_type
    tokenizer = build_tokenizer("bert" if is_encoder else "llama" if model_type == "llama" else "gpt2")
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type,
        bos_token_id=1,
        eos_token_id=0,
        pad_token_id=tokenizer.pad_token_id,
        **{"vocab_size": len(tokenizer)} | MODEL_SIZES | ARCHITECTURE_OVERRIDES[model_type] | sizes,
    )
    model = (AutoModelForMaskedLM if is_encoder else AutoModelForCausalLM).from_config(config)
    for parameter in model.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    model.to(dtype).save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    return path


def write_summarization_data(directory):
    """Write rows whose articles and summaries both vary in length."""
    rows = [
        {"article": item["text"][: 30 + 9 * index], "summary": item["summary"][: 5 + 7 * (index % 9)]}
        for index, item in enumerate(NEWS_ITEMS)
    ]
    return write_rows(directory / "summaries.jsonl", rows)


def write_entailment_data(directory):
    """Write text pairs in which a claim is supported if it is the summary of the evidence."""
    labels = ("SUPPORTS", "REFUTES", "NOT ENOUGH INFO")
    rows = [
        {
            "evidence": item["text"][: 30 + 9 * index],
            "claim": NEWS_ITEMS[index - index % 3]["summary"],
            "label": labels[index % 3],
        }
        for index, item in enumerate(NEWS_ITEMS)
    ]
    return write_rows(directory / "pairs.jsonl", rows)


def build_small_arguments(recipe_name, model, data, output_directory, *overrides):
    """Return the arguments of `norglm finetune` for a run of four steps."""
    return [recipe_name, *SMALL_OVERRIDES, f"model={model}", f"data={data}", f"out={output_directory}", *overrides]


def load_finetune_recipe(arguments):
    return load_config(FinetuneRecipe, arguments[0], arguments[1:])


def run_arguments(arguments):
    """Fine-tune in this process with the command-line `arguments`, and return the recipe."""
    recipe = load_finetune_recipe(arguments)
    run_finetuning(recipe)
    return recipe


def build_cpu_job(recipe):
    model_location = resolve_model_path(recipe.model)
    distributed = DistributedContext(0, 1, 0, 1)
    return preflight.build_job(recipe, model_location, find_dataset_files(recipe), get_local_cpu(), distributed)


def read_result(run_directory):
    return json.loads(Path(run_directory, "result.json").read_text())


def read_micro_batch_size(run_directory):
    return json.loads(Path(run_directory, "run.json").read_text())["hardware"]["micro_batch"]


def load_trained_weights(run_directory):
    has_adapter = Path(run_directory, "adapter").exists()
    file_name = "adapter/adapter_model.safetensors" if has_adapter else "model/model.safetensors"
    return load_file(Path(run_directory, file_name))


def compute_reference_logits(model, example):
    input_ids = torch.from_numpy(example.token_ids).long()[None]
    token_type_ids = (torch.arange(input_ids.shape[1])[None] >= example.second_segment_start).long()
    is_pair = not example.answer_length and token_type_ids.any()
    return model(input_ids=input_ids, **({"token_type_ids": token_type_ids} if is_pair else {})).logits[0].float()


def compute_reference_loss(model, examples):
    """Return the mean loss, computed one example at a time with no padding and no packing."""
    losses = []
    for example in examples:
        logits = compute_reference_logits(model, example)
        if example.answer_length:
            logits = logits[-example.answer_length - 1 : -1]
            targets = example.token_ids[-example.answer_length :]
        else:
            logits = logits[None]
            targets = [example.label]
        losses.append(torch.nn.functional.cross_entropy(logits, torch.tensor(targets).long(), reduction="none"))
    return torch.cat(losses).mean()


def load_exported_models(recipe):
    """Yield the run's merged model and any adapter, loaded with unmodified transformers and peft."""
    run_directory = Path(recipe.out)
    auto_class = AutoModelForSequenceClassification if recipe.task.label else AutoModelForCausalLM
    yield auto_class.from_pretrained(run_directory / "model")
    if recipe.method == "lora" and recipe.task.label:
        config = AutoConfig.from_pretrained(run_directory / "model")
        base_model = auto_class.from_pretrained(recipe.model, config=config)
        yield PeftModel.from_pretrained(base_model, run_directory / "adapter").eval()
    elif recipe.method == "lora":
        yield AutoPeftModelForCausalLM.from_pretrained(run_directory / "adapter").eval()


def check_exported_models(recipe, tolerance=1e-5):
    """Check that each exported model has the validation loss that training logged last."""
    examples = build_cpu_job(recipe).dataset.validation
    expected_loss = read_metric_column(recipe.out, "val_loss")[-1]
    for model in load_exported_models(recipe):
        assert compute_reference_loss(model, examples).item() == pytest.approx(expected_loss, rel=tolerance)


def check_against_reference_loop(recipe):
    """Compare a finished run of a generation task with a plain PyTorch loop on the same recipe."""
    dataset = build_cpu_job(recipe).dataset
    model = AutoModelForCausalLM.from_pretrained(recipe.model).eval()
    if recipe.method == "lora":
        torch.manual_seed(recipe.seed)
        is_gpt2 = model.config.model_type == "gpt2"
        model = get_peft_model(model, LoraConfig(r=recipe.lora.rank, lora_alpha=32, fan_in_fan_out=is_gpt2)).eval()
    initial_loss = compute_reference_loss(model, dataset.validation).item()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(parameters, betas=(recipe.optimizer.beta1, recipe.optimizer.beta2), weight_decay=0)
    sampler = EpochSampler(dataset.train, recipe.train.batch_size, recipe.seed)
    losses = []
    grad_norms = []
    for step in range(1, recipe.train.steps + 1):
        loss = compute_reference_loss(model, sampler.get_batch(step))
        loss.backward()
        losses.append(loss.item())
        grad_norms.append(torch.nn.utils.clip_grad_norm_(parameters, recipe.optimizer.clip).item())
        learning_rate = compute_learning_rate(step, recipe.train.steps, recipe.optimizer.lr, recipe.schedule)
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.step()
        optimizer.zero_grad()
    final_loss = compute_reference_loss(model, dataset.validation).item()

    loss_tolerance = 2e-5 if recipe.precision == "fp32" else 5e-3
    norm_tolerance = 1e-3 if recipe.precision == "fp32" else 0.1
    assert read_metric_column(recipe.out, "loss") == pytest.approx(losses, rel=loss_tolerance)
    assert read_metric_column(recipe.out, "grad_norm") == pytest.approx(grad_norms, rel=norm_tolerance)
    result = read_result(recipe.out)
    assert result["val_loss_before"] == pytest.approx(initial_loss, rel=loss_tolerance)
    assert result["val_loss"] == pytest.approx(final_loss, rel=loss_tolerance)
    check_exported_models(recipe, loss_tolerance)
