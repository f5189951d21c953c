"""The tuned settings of each implementation in the time-to-loss benchmark. docs/performance.md describes the tuning."""

from typing import NamedTuple


class Implementation(NamedTuple):
    recipe: str
    overrides: list[str]
    tokens: float
    """GPT-2's token budget. For the others it is where the search for a budget starts."""


class Case(NamedTuple):
    implementations: dict[str, Implementation]
    seed_count: int


def _split_overrides(section, settings):
    return [f"{section}.{setting}" for setting in settings.split()]


def _build_baseline(architecture, batch_size, optimizer, schedule, tokens):
    """Start from the paper's recipe, which never changes, so that the overrides identify a cached run."""
    overrides = _split_overrides("architecture", architecture)
    overrides += _split_overrides("train", f"batch_size={batch_size} micro_batch={batch_size}")
    overrides += _split_overrides("optimizer", f"weight_decay=0.1 beta2=0.99 {optimizer}")
    overrides += _split_overrides("schedule", f"name=wsd final_lr=0 {schedule}")
    return Implementation("norgpt-369m", overrides, tokens)


def _build_cpu_case(width, feed_forward, learning_rates, tokens, seed_count):
    """`feed_forward` gives Qwen3 at most GPT-2's number of non-embedding parameters."""
    gpt2 = f"layers=4 width={width} heads=2 context=128"
    qwen3 = f"{gpt2} feed_forward={feed_forward}"
    hf_qwen3 = f"{qwen3} family=qwen3 tie_embeddings=false"
    gpt2_lr, adamw_lr, muon_lr = learning_rates
    gpt2_tokens, adamw_tokens, muon_tokens, norglm_tokens = tokens
    muon = f"name=muon lr={muon_lr} beta1=0.7 momentum=0.85 ns_steps=3 embedding_lr_scale=10"
    implementations = {
        "gpt2": _build_baseline(gpt2, 16, f"lr={gpt2_lr}", "warmup_share=0.35 decay_share=1", gpt2_tokens),
        "same_architecture": _build_baseline(
            hf_qwen3, 8, f"lr={adamw_lr} beta1=0.8", "warmup_share=0.3 decay_share=0.6", adamw_tokens
        ),
        "same_optimizer": _build_baseline(hf_qwen3, 16, muon, "warmup_share=0.02 decay_share=0.6", muon_tokens),
        "norglm": Implementation("norqwen-tiny", _split_overrides("architecture", qwen3), norglm_tokens),
    }
    return Case(implementations, seed_count)


CASES = {
    "width-64": _build_cpu_case(64, 168, ("1.2e-2", "6e-3", "1.6e-2"), (3.4e6, 1e6, 620e3, 580e3), 2),
    "width-128": _build_cpu_case(128, 344, ("6e-3", "3e-3", "1.1e-2"), (10.8e6, 5e6, 2.8e6, 3e6), 1),
}
