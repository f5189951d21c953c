"""Comparisons with unmodified transformers that the CPU and GPU tests share."""

import copy

import torch
from transformers import AutoModelForCausalLM

from norglm.models import attention, factory, projections
from norglm.models.architecture import ArchitectureConfig
from norglm.models.optimizations import NextTokenLoss


def compute_relative_error(actual, expected):
    return ((actual.float() - expected).norm() / expected.norm()).item()


def check_optimized_model(family, *, device="cpu", dtype=torch.float32, compiled=False, activation_checkpointing=False):
    """Compare the loss and gradients with transformers in fp32, with NorGPT-3B's head size of 84 and with padding."""
    torch.manual_seed(0)
    head_options = {"gpt2": {}, "llama": {"kv_heads": 1}, "qwen3": {"kv_heads": 1, "head_size": 128}}[family]
    architecture = ArchitectureConfig(
        family=family, layers=2, heads=2, width=168, context=64, tie_embeddings=family == "gpt2", **head_options
    )
    hf_model = AutoModelForCausalLM.from_config(
        factory.build_hf_config(architecture, 1000, 0), attn_implementation="eager"
    )
    for parameter in hf_model.parameters():
        parameter.data.mul_(3)  # The initial weights give uniform attention, which would hide a wrong scale.
    config = factory.build_hf_config(architecture, 1000, 0)
    model = factory.build_empty_model(config, dtype, attention.IMPLEMENTATION_NAME)
    model.load_state_dict(hf_model.state_dict())
    token_ids = torch.randint(1000, (3, 65), device=device)
    token_ids[-1, 40:] = -1
    targets = token_ids[:, 1:].flatten()

    logits = hf_model.to(device)(token_ids[:, :-1].clamp(min=0)).logits
    expected_loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets, ignore_index=-1)
    expected_loss.backward()
    projections.optimize_projections(model, use_fp8=False)
    loss_module = NextTokenLoss(model.to(device), 80, compiled, activation_checkpointing).train()
    loss = loss_module(token_ids) / (targets >= 0).sum()
    loss.backward()

    assert compute_relative_error(loss, expected_loss) < (1e-5 if dtype == torch.float32 else 5e-3)
    for (name, actual), expected in zip(model.named_parameters(), hf_model.parameters(), strict=True):
        assert compute_relative_error(actual.grad, expected.grad) < (1e-3 if dtype == torch.float32 else 0.2), name


def check_fp8(family, *, device="cpu", compiled=False):
    """Check that FP8 changes the gradients slightly, and the validation loss not at all."""
    torch.manual_seed(0)
    architecture = ArchitectureConfig(family=family, layers=2, heads=2, width=128, context=64)
    bf16_model = AutoModelForCausalLM.from_config(
        factory.build_hf_config(architecture, 1000, 0),
        dtype=torch.bfloat16,
        attn_implementation=attention.IMPLEMENTATION_NAME,
    )
    fp8_model = copy.deepcopy(bf16_model.to(device))
    token_ids = torch.randint(1000, (3, 65), device=device)
    projections.optimize_projections(fp8_model, use_fp8=True)
    loss_modules = [NextTokenLoss(model, 80, compiled, False) for model in (fp8_model, bf16_model)]
    for loss_module in loss_modules:
        (1e-9 * loss_module.train()(token_ids)).backward()  # Without scaling, these gradients underflow in FP8.
    for (name, actual), expected in zip(fp8_model.named_parameters(), bf16_model.parameters(), strict=True):
        min_error = 0.02 if actual.ndim == 2 and "attn" in name else 0
        assert min_error < compute_relative_error(actual.grad, expected.grad.float()) < 0.25, name
    # Two compiled graphs are autotuned separately on a GPU, and may then sum in different orders.
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        assert torch.equal(*(loss_module.eval()(token_ids) for loss_module in loss_modules))
