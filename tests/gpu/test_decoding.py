"""The Triton kernels and CUDA graphs give what the uncaptured step gives, with no synchronization between polls."""

import gc
import weakref
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from norglm.inference import cuda_graphs, decoding
from norglm.inference.sampler import GenerationRequest, Sampler
from tests.inference.decoding_support import build_model, build_prompt, build_requests

pytestmark = pytest.mark.gpu


def sample_uncaptured(sampler, model, requests):
    with mock.patch.object(decoding, "can_capture", return_value=False):
        return sampler.generate_completions(model, requests)


@pytest.fixture
def capture_spy():
    with mock.patch.object(cuda_graphs, "run_and_capture", wraps=cuda_graphs.run_and_capture) as spy:
        yield spy


@pytest.mark.parametrize(
    ("model_type", "dtype", "tolerance"),
    [("gpt2", torch.float32, 1e-3), ("gpt2", torch.bfloat16, 0.1), ("llama", torch.bfloat16, 0.1)],
)
def test_kernels_match_masked_attention(model_type, dtype, tolerance):
    from tests.inference.interpreted_decoding import check_kernel_logits

    check_kernel_logits(build_model(model_type).to("cuda", dtype), 18, tolerance)


@pytest.mark.parametrize(
    ("model_type", "sampler"),
    [
        ("gpt2", Sampler(1, 0, 0, 10_000, no_repeat_ngram_size=2)),
        ("gpt2", Sampler(3, 1.0, [5, 6], 10_000)),
        ("llama", Sampler(3, 0.8, 5, 1, top_p=0.9)),
    ],
)
def test_captured_decoding_matches_uncaptured(capture_spy, model_type, sampler):
    model = build_model(model_type).cuda()
    requests = build_requests(30)
    assert sampler.generate_completions(model, requests) == sample_uncaptured(sampler, model, requests)
    assert capture_spy.called


def test_graphs_follow_a_changing_adapter(capture_spy):
    model = build_model("gpt2").cuda()
    adapted_model = get_peft_model(model, LoraConfig(r=4, fan_in_fan_out=True))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    sampler = Sampler(4, 1.0, (), 10_000)

    def check_completions(seed):
        requests = [GenerationRequest(build_prompt(30 + 9 * seed + index, seed), 12, [index]) for index in range(2)]
        assert sampler.generate_completions(model, requests) == sample_uncaptured(sampler, model, requests)

    for seed in range(3):
        check_completions(seed)
        for parameter in parameters:
            parameter.data.normal_(std=0.2)
    assert capture_spy.call_count == 1
    with adapted_model.disable_adapter():
        check_completions(3)
    for parameter in parameters:
        parameter.data = 0.2 * torch.randn_like(parameter)
    check_completions(4)


def test_a_graph_stays_valid_after_another_is_destroyed():
    model = build_model("gpt2").cuda()
    other_model = build_model("gpt2").cuda()
    sampler = Sampler(4, 1.0, (), 10_000)
    requests = build_requests(12)
    expected = sampler.generate_completions(model, requests)
    sampler.generate_completions(other_model, requests)
    del other_model
    gc.collect()
    torch.cuda.empty_cache()
    assert sampler.generate_completions(model, requests) == expected


def test_steps_do_not_synchronize():
    model = build_model("gpt2").cuda()
    run_step = decoding.run_step

    def run_step_without_synchronization(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            run_step(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with mock.patch.object(decoding, "run_step", side_effect=run_step_without_synchronization) as spy:
        Sampler(2, 1.0, (), 10_000, no_repeat_ngram_size=2, top_p=0.9).generate_completions(
            model, [GenerationRequest(build_prompt(9), 24)]
        )
    assert spy.call_count == 2  # One step to warm up, and the capture.


def test_the_cache_is_freed_after_a_call_and_the_graphs_with_the_model():
    model = build_model("gpt2").cuda()
    sampler = Sampler(1, 0, (), 10_000)
    for _ in range(2):  # The capture frees cuBLAS's workspace, and the next prefill allocates it again.
        sampler.generate_completions(model, [GenerationRequest(build_prompt(20), 2)])
    gc.collect()
    allocated_bytes = torch.cuda.memory_allocated()
    sampler.generate_completions(model, [GenerationRequest(build_prompt(200), 9)])
    assert torch.cuda.memory_allocated() <= allocated_bytes
    graph_cache = weakref.ref(cuda_graphs.get_graph_cache(model))
    del model
    gc.collect()
    assert graph_cache() is None
