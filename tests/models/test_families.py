"""Every family with the fast path matches transformers' eager attention, on sequences longer than its window."""

import functools

import pytest
import torch

from norglm.inference import decoding, kv_cache
from norglm.inference.log_likelihood import compute_log_likelihoods
from norglm.models import factory, families, loss, packing
from norglm.models.optimizations import NextTokenLoss, wrap_blocks
from norglm.models.prefix_tree import PrefixTree
from norglm.models.shared_prefix import CompletionGroup, build_completion_batch, compute_log_probs
from tests.models import family_checks
from tests.models.family_checks import FAMILIES, build_config, build_model_pair, build_token_ids
from tests.models.test_optimizations import ShapeRecorder
from tests.operator_counts import record_compilations


@pytest.mark.parametrize("model_type", FAMILIES)
def test_pretraining_matches_eager_attention(model_type):
    family_checks.check_pretraining_step(*build_model_pair(model_type))


@pytest.mark.parametrize("model_type", ["gemma2", "gemma4_text"])
def test_pretraining_in_bf16_with_activation_checkpointing_matches_eager_attention(model_type):
    models = build_model_pair(model_type, dtype=torch.bfloat16)
    family_checks.check_pretraining_step(*models, activation_checkpointing=True)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_shared_prefixes_match_eager_attention(monkeypatch, model_type):
    monkeypatch.setattr(loss, "_MAX_CPU_CHUNK_ELEMENTS", 7 * family_checks.VOCAB_SIZE)
    family_checks.check_shared_prefixes(*build_model_pair(model_type))


def test_log_probs_of_an_unknown_family_keep_its_logit_transform(monkeypatch):
    monkeypatch.setattr(families, "supports_chunked_loss", lambda config: False)
    family_checks.check_shared_prefixes(*build_model_pair("granite"))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_greedy_decoding_matches_transformers(model_type):
    family_checks.check_decoding(*build_model_pair(model_type))


@pytest.mark.parametrize("model_type", ["gemma2", "gemma4_text"])
def test_sampling_between_polls_matches_transformers_while_the_cache_grows(monkeypatch, model_type):
    monkeypatch.setattr(decoding, "get_poll_interval", lambda device: 4)
    monkeypatch.setattr(kv_cache, "_INITIAL_DECODE_SLOTS", 1)
    family_checks.check_decoding(*build_model_pair(model_type), temperature=0.5)


def test_layers_that_share_keys_and_values_share_one_cache():
    model, _ = build_model_pair("gemma4_text")
    layers = kv_cache.KVCache(model, [PrefixTree([4], [[]])], 8)._layers
    assert [(layer.shape[1], layer.shape[-1]) for layer in layers] == 2 * [(2, 8), (1, 16)]
    assert layers[2] is layers[0]
    assert layers[3] is layers[1]


@pytest.mark.parametrize(
    ("model_type", "overrides"),
    [
        ("gemma2", {"use_bidirectional_attention": True}),
        ("gemma3_text", {"use_bidirectional_attention": True}),
        ("gemma4_text", {"use_bidirectional_attention": "all"}),
        ("gemma4_text", {"enable_moe_block": True}),
    ],
)
def test_bidirectional_models_and_experts_keep_their_own_attention(model_type, overrides):
    assert factory.select_attention_implementation(build_config(model_type, **overrides)) is None


def test_dynamic_rope_in_one_layer_type_prevents_cuda_graphs(monkeypatch):
    monkeypatch.setattr(kv_cache, "supports_triton", lambda device: True)
    model, _ = build_model_pair("gemma3_text")
    assert decoding.can_capture(model)
    model.config.rope_parameters["full_attention"]["rope_type"] = "dynamic"
    assert not decoding.can_capture(model)


@pytest.mark.parametrize("transform", [families.LogitTransform(0.5), families.LogitTransform(0.5, 2.0)])
@pytest.mark.parametrize(
    "compute_loss",
    [loss._compute_loss_and_grad, torch.compile(loss._compute_loss_and_grad_fusable, fullgraph=True, backend="eager")],
    ids=["cpu", "gpu"],
)
def test_the_gradient_of_transformed_logits_matches_autograd(transform, compute_loss):
    outputs = (3 * torch.randn(5, 11, generator=torch.manual_seed(0))).requires_grad_()
    targets = torch.arange(5)
    expected = torch.nn.functional.cross_entropy(transform.compute_logits(outputs), targets, reduction="sum")
    losses, grad = compute_loss(outputs.detach().clone(), targets, transform)
    torch.testing.assert_close((losses.sum(), grad), (expected, *torch.autograd.grad(expected, outputs)))


@pytest.mark.slow
@pytest.mark.parametrize("stage", ["pretrain", "finetune", "rlhf", "evaluate"])
def test_no_stage_allocates_the_full_logits_of_262144_tokens(stage):
    vocab_size = 262_144
    sizes = {"hidden_size": 4, "vocab_size": vocab_size}
    model, _ = build_model_pair("gemma3_text", **sizes)
    prompt = build_token_ids(5)
    completion = build_token_ids(270)
    token_ids = torch.tensor([prompt + completion])
    with ShapeRecorder() as recorder:
        if stage == "pretrain":
            NextTokenLoss(model, 1024, False, False)(token_ids).backward()
        elif stage == "finetune":
            packing.enable_packed_forward(model, 1024)
            inputs = packing.pack_sequences([token_ids[0, :-1].numpy()], model.device)
            model(**inputs, output_indices=torch.arange(274), targets=token_ids[0, 1:]).backward()
        elif stage == "rlhf":
            batch = build_completion_batch(model, [CompletionGroup(prompt, [completion])])
            compute_log_probs(model, batch, 1).sum().backward()
        else:
            compute_log_likelihoods(model, [(prompt, completion)])
    assert max(shape.numel() for _, shape in recorder.outputs) == 256 * vocab_size


def _mark_compile_cases(slow_types):
    return [pytest.param(name, marks=pytest.mark.slow if name in slow_types else pytest.mark.full) for name in FAMILIES]


@pytest.mark.parametrize("model_type", _mark_compile_cases(["gemma2"]))
def test_blocks_compile_without_graph_breaks(monkeypatch, model_type):
    compile_options, counters = record_compilations(monkeypatch)
    family_checks.check_pretraining_step(*build_model_pair(model_type), compiled=True, activation_checkpointing=True)
    assert compile_options[-1]["fullgraph"]
    assert not counters["graph_break"]


@pytest.mark.full
@pytest.mark.parametrize("model_type", ["gemma3_text", "gemma4_text", "ministral3"])
def test_packed_micro_batches_of_any_length_reuse_their_graphs(monkeypatch, model_type):
    _, counters = record_compilations(monkeypatch)
    model, _ = build_model_pair(model_type)
    wrap_blocks(model, compiled=True, activation_checkpointing=False, dynamic_shapes=True)
    run_model = functools.partial(model.base_model, use_cache=False)
    graph_counts = []
    for lengths in ([9, 20], [3, 5, 30]):
        run_model(**packing.pack_sequences(list(map(build_token_ids, lengths)), model.device))
        graph_counts.append(counters["stats"]["unique_graphs"])
    assert graph_counts[0] == graph_counts[1]
