"""The decoding step on a CPU: its results, its operator calls and its host reads."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch
from transformers import TopPLogitsWarper

from norglm.inference import cuda_graphs, decoding, kv_cache
from norglm.inference.sampler import GenerationRequest, Sampler
from norglm.inference.token_selection import SelectionConfig, select_tokens
from norglm.models import factory
from tests.inference.decoding_support import CONFIGS, VOCAB_SIZE, build_model, build_prompt, build_requests
from tests.operator_counts import CallCounter

# On a GPU these operators copy a value or a size to the host.
SYNCHRONIZING_OPERATORS = ("_local_scalar_dense", "nonzero", "masked_select")


@pytest.fixture
def gpu_poll_interval(monkeypatch):
    monkeypatch.setattr(decoding, "get_poll_interval", lambda device: decoding.GPU_POLL_INTERVAL)
    return decoding.GPU_POLL_INTERVAL


def count_calls(model, prompt_count, sample_count, token_count):
    requests = [GenerationRequest([index, 5], token_count, [index]) for index in range(4, 4 + prompt_count)]
    sampler = Sampler(sample_count, 1.0, -1, 10_000, no_repeat_ngram_size=3, top_p=0.9)
    with CallCounter().count_calls() as counter:
        sampler.generate_completions(model, requests)
    return counter


def count_host_reads(counter):
    return counter.host_reads.total() + sum(counter.operators[name] for name in SYNCHRONIZING_OPERATORS)


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_operator_calls_do_not_grow_with_the_number_of_sequences(gpu_poll_interval, model_type):
    model = build_model(model_type)
    large_batch = count_calls(model, 12, 4, 10)
    small_batch = count_calls(model, 2, 2, 10)
    assert large_batch.operators == small_batch.operators
    assert large_batch.host_reads == small_batch.host_reads


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
def test_the_host_reads_once_per_poll(gpu_poll_interval, model_type):
    model = build_model(model_type)
    single_step = count_calls(model, 2, 2, 1)
    single_poll = count_calls(model, 2, 2, gpu_poll_interval)
    three_polls = count_calls(model, 2, 2, 3 * gpu_poll_interval)
    assert count_host_reads(single_step) == count_host_reads(single_poll) == count_host_reads(three_polls) - 2
    # It counts the tensors built from host data, which a step must not copy during a capture.
    assert single_step.operators["lift_fresh"] == single_poll.operators["lift_fresh"] > 0


@pytest.mark.parametrize("model_type", CONFIGS)
def test_steps_between_polls_match_transformers_while_the_cache_grows(gpu_poll_interval, monkeypatch, model_type):
    monkeypatch.setattr(kv_cache, "_INITIAL_DECODE_SLOTS", 1)
    requests = [*build_requests(20), GenerationRequest(build_prompt(253), 3, [0])]  # The last one fills the context.
    sampler = Sampler(
        3,
        1.0,
        [5, 6],
        10_000,
        no_repeat_ngram_size=2,
        is_complete=lambda completion: completion[-1] % 29 == 0,
        top_p=0.95,
    )
    expected = sampler.generate_completions(build_model(model_type, "sdpa"), requests)
    assert sampler.generate_completions(build_model(model_type), requests) == expected
    assert len({len(completion) for group in expected for completion in group}) > 3


def test_each_eos_token_ends_a_completion(gpu_poll_interval):
    (completions,) = Sampler(40, 2.0, [5, 6], 10_000).generate_completions(
        build_model("llama"), [GenerationRequest([9], 30, [0])]
    )
    assert {completion[-1] for completion in completions if len(completion) < 30} == {5, 6}
    assert not any({5, 6} & set(completion[:-1]) for completion in completions)


@pytest.mark.parametrize("top_p", [0, 0.3, 0.9])
def test_top_p_gives_the_distribution_of_transformers(top_p):
    logits = 2 * torch.randn(1, VOCAB_SIZE, generator=torch.manual_seed(0))
    uniforms = torch.arange(4000) / 4000
    config = SelectionConfig(0.7, top_p, 0, ())
    token_ids = select_tokens(logits.expand(len(uniforms), -1), uniforms, None, None, config)
    expected = TopPLogitsWarper(top_p)(None, logits / 0.7).softmax(1)[0]
    torch.testing.assert_close(token_ids.bincount(minlength=VOCAB_SIZE) / len(uniforms), expected, atol=5e-4, rtol=0)


def test_training_wrappers_are_bypassed_and_restored():
    model = build_model("gpt2")
    block = factory.get_blocks(model)[0]
    block.forward = wrapper = lambda *args, **kwargs: pytest.fail("Decoding called the training wrapper.")
    Sampler(1, 0, 0, 100).generate_completions(model, [GenerationRequest([4, 5], 2)])
    assert block.forward is wrapper


def test_graph_buffers_last_as_long_as_the_parameter_addresses():
    model = build_model("gpt2")

    def get_buffers():
        return cuda_graphs.get_graph_cache(model).get_buffers("key", lambda: torch.zeros(1))

    buffers = get_buffers()
    model.lm_head.weight.data.add_(1)
    assert get_buffers() is buffers
    model.lm_head.weight.data = model.lm_head.weight.data.clone()
    assert get_buffers() is not buffers
    reference = weakref.ref(get_buffers())
    model = None
    gc.collect()
    assert reference() is None


@pytest.mark.slow
def test_the_triton_kernels_and_graph_reuse_in_the_interpreter():
    pytest.importorskip("triton")
    command = [sys.executable, "-m", "tests.inference.interpreted_decoding"]
    subprocess.run(command, cwd=Path(__file__).parents[2], env=os.environ | {"TRITON_INTERPRET": "1"}, check=True)
