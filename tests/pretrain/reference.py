"""A plain torch loop on the unmodified transformers model, which every way of running a recipe must match."""

from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM

from norglm.io.schemas import Manifest
from norglm.models import factory
from norglm.pretrain.preflight import open_corpus
from norglm.pretrain.run_options import read_run_options
from norglm.shards.order import PADDING_ID, read_validation_sequences
from norglm.shards.store import TokenStream
from norglm.training.lr_scheduler import compute_learning_rate
from tests.pretrain.support import read_metric_column


def build_initial_model(recipe):
    if recipe.model:
        return AutoModelForCausalLM.from_pretrained(recipe.model, attn_implementation="eager")  # In eval mode.
    tokenizer = Manifest.read(Path(recipe.data) / "manifest.json").tokenizer
    config = factory.build_hf_config(recipe.architecture, tokenizer.vocab_size, tokenizer.eos_id)
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for name, parameter in model.named_parameters():
        is_matrix = parameter.ndim == 2
        factory.initialize_shard(parameter.data.view(-1), name, 0, is_matrix, recipe.architecture.layers, recipe.seed)
    if recipe.architecture.init == "identity":
        for name, parameter in model.named_parameters():
            if name.endswith(("c_proj.weight", "o_proj.weight", "down_proj.weight")):
                parameter.data.zero_()
    return model


def open_token_stream(recipe, split):
    manifest = Manifest.read(Path(recipe.data) / "manifest.json")
    return TokenStream(Path(recipe.data), [shard for shard in manifest.shards if shard.split == split], manifest.dtype)


def read_batch(recipe, step):
    _, mixture = open_corpus(recipe)
    data_seed = read_run_options(Path(recipe.out)).data_seed
    seed = recipe.seed if data_seed is None else data_seed
    sample_indices = range((step - 1) * recipe.train.batch_size, step * recipe.train.batch_size)
    return torch.from_numpy(mixture.with_seed(seed).read_sequences(sample_indices))


def compute_reference_loss(model, sequences):
    logits = model(sequences[:, :-1].clamp(min=0)).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), sequences[:, 1:].flatten(), ignore_index=PADDING_ID)


def compute_masked_reference_loss(model, sequences):
    """Run each document of `sequences` alone. Its EOS token predicts the first token of the next document."""
    losses = []
    for sequence in sequences:
        input_ids = sequence[:-1].clamp(min=0)
        stops = [index + 1 for index in range(len(input_ids) - 1) if sequence[index] == model.config.eos_token_id]
        logits = torch.cat([model(document[None]).logits[0] for document in input_ids.tensor_split(stops)])
        losses.append(torch.nn.functional.cross_entropy(logits, sequence[1:], ignore_index=PADDING_ID, reduction="sum"))
    return sum(losses) / (sequences[:, 1:] != PADDING_ID).sum()


def compute_router_loss(model, micro_batches):
    """Return what transformers adds to the loss of a mixture of experts, averaged over the micro-batches."""
    if not hasattr(model.config, "router_aux_loss_coef"):
        return 0
    losses = [model(sequences[:, :-1], output_router_logits=True).aux_loss for sequences in micro_batches]
    return model.config.router_aux_loss_coef * sum(losses) / len(losses)


def create_optimizers(model, config):
    muon_matrices = set()
    if config.name == "muon":
        muon_matrices = {parameter for parameter in factory.get_blocks(model).parameters() if parameter.ndim == 2}
    embeddings = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    other_parameters = [parameter for parameter in model.parameters() if parameter not in muon_matrices | embeddings]
    scale = config.embedding_lr_scale
    groups = [
        {"params": [parameter for parameter in other_parameters if parameter.ndim >= 2]},
        {"params": list(embeddings), "scale": scale, "weight_decay": config.weight_decay / scale},
        {"params": [parameter for parameter in other_parameters if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    betas = (config.beta1, config.beta2)
    optimizers = [torch.optim.AdamW(groups, betas=betas, eps=config.epsilon, weight_decay=config.weight_decay)]
    if muon_matrices:
        optimizers.append(
            torch.optim.Muon(
                list(muon_matrices),
                weight_decay=config.weight_decay,
                momentum=config.momentum,
                ns_steps=config.ns_steps,
                adjust_lr_fn="match_rms_adamw",
            )
        )
    return optimizers


def run_reference_loop(recipe):
    """Return the trained model, each step's metrics and the validation losses by name."""
    model = build_initial_model(recipe)
    optimizers = create_optimizers(model, recipe.optimizer)
    compute_loss = compute_masked_reference_loss if recipe.document_masking else compute_reference_loss
    records = []
    for step in range(1, recipe.total_steps + 1):
        batch = read_batch(recipe, step)
        loss = compute_loss(model, batch)
        (loss + compute_router_loss(model, batch.split(recipe.get_micro_batch_size(1)))).backward()
        grad_norm = torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.optimizer.clip or torch.inf)
        records.append({"loss": loss.item(), "grad_norm": grad_norm.item()})
        learning_rate = compute_learning_rate(step, recipe.total_steps, recipe.optimizer.lr, recipe.schedule)
        for optimizer in optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group.get("scale", 1) * learning_rate
            optimizer.step()
            optimizer.zero_grad()
    sequence_count = recipe.validation_sequence_count
    stream = open_token_stream(recipe, "validation")
    sequences = read_validation_sequences(stream, recipe.architecture.context, sequence_count)
    validation_losses = {"val_loss": compute_reference_loss(model, torch.from_numpy(sequences)).item()}
    if recipe.document_masking:
        validation_losses["val_loss_masked"] = compute_loss(model, torch.from_numpy(sequences)).item()
    return model, records, validation_losses


def check_against_reference_loop(recipe):
    """Compare the finished run of `recipe` with the same recipe in the reference loop."""
    model, records, validation_losses = run_reference_loop(recipe)
    # torch's Muon orthogonalises in bf16 at any precision, so its results include that rounding.
    if recipe.precision == "fp32" and recipe.optimizer.name == "adamw":
        tolerances = {"loss": 1e-5, "grad_norm": 1e-3, "update": 0.01}
    else:
        tolerances = {"loss": 2e-3, "grad_norm": 0.05, "update": 0.08 if recipe.precision == "fp32" else 0.3}
    for key in ("loss", "grad_norm"):
        expected_values = [record[key] for record in records]
        assert read_metric_column(recipe.out, key) == pytest.approx(expected_values, rel=tolerances[key])
    for key, expected_loss in validation_losses.items():
        assert read_metric_column(recipe.out, key)[-1] == pytest.approx(expected_loss, rel=tolerances["loss"])
    actual_weights = AutoModelForCausalLM.from_pretrained(Path(recipe.out) / "model").state_dict()
    initial_weights = build_initial_model(recipe).state_dict()
    for name, expected in model.named_parameters():
        # The key bias has a gradient of exactly 0, so Adam turns rounding errors into its updates.
        if not name.endswith(("c_attn.bias", "query_key_value.bias")):
            update_norm = (expected - initial_weights[name]).norm()
            assert (actual_weights[name] - expected).norm() < tolerances["update"] * update_norm, name
