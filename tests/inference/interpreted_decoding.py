"""Runs the GPU's decoding path on a CPU. TRITON_INTERPRET=1 must be set before Triton is imported."""

import types
from unittest import mock

import numpy as np
import torch

from norglm.inference import cuda_graphs, decode_attention, decoding, kv_cache
from norglm.inference.sampler import Sampler
from norglm.models.prefix_tree import PrefixTree
from tests.inference.decoding_support import build_model, build_prompt, build_requests
from tests.models.family_checks import build_model_pair


@torch.no_grad()
def check_kernel_logits(model, lane_count, tolerance):
    """Compare two steps with the masked layout's. The second reads what the kernels stored in the first."""
    prefix_trees = [
        PrefixTree(build_prompt(150), [build_prompt(lane % 3, lane) for lane in range(lane_count)]),
        PrefixTree([], [[]]),
    ]
    tree_indices = np.array([0] * lane_count + [1])
    owners = np.array([*range(1, lane_count + 1), 1])
    token_ids = torch.tensor([build_prompt(lane_count + 2)], device=model.device)

    def compute_logits(uses_kernels):
        cache = decoding._prefill_cache(model, prefix_trees, 256)
        placement = torch.from_numpy(cache.assign_slots(tree_indices, owners, np.full(lane_count + 1, 2)))
        if uses_kernels:
            placement = torch.cat([placement, torch.tensor([[-1], [0], [0], [0]])], dim=1)
        placement = placement.to(model.device)
        descriptor = placement.new_zeros(kv_cache.DESCRIPTOR_HEADER_SIZE + model.config.num_hidden_layers)
        logits = []
        for step in range(2):
            if uses_kernels:
                layout = cache.build_kernel_layout(placement, descriptor)
            else:
                layout = cache.build_masked_layout(placement, lane_count)
            input_ids = token_ids[:, : placement.shape[1]] - step
            logits.append(model(input_ids, position_ids=placement[3:], layout=layout).logits[0, : lane_count + 1])
            placement[3] += 1
        return torch.stack(logits)

    torch.testing.assert_close(compute_logits(True), compute_logits(False), atol=tolerance, rtol=tolerance)


def check_graph_reuse():
    """A replay reruns the first call's closure, so only the static buffers can differ, as in a CUDA graph."""
    model = build_model("qwen3", num_hidden_layers=1, head_dim=8)
    sampler = Sampler(2, 1.0, [5, 6], 10_000, no_repeat_ngram_size=2)
    calls = [build_requests(10), build_requests(4)[::-1][:3]]
    expected = [sampler.generate_completions(model, requests) for requests in calls]

    def run_and_record(run_step, pool_owner):
        run_step()
        return types.SimpleNamespace(replay=run_step)

    with (
        mock.patch.object(kv_cache, "supports_triton", return_value=True),
        mock.patch.object(kv_cache, "_INITIAL_DECODE_SLOTS", 9),
        mock.patch.object(decoding, "get_poll_interval", return_value=4),
        mock.patch.object(cuda_graphs, "run_and_capture", side_effect=run_and_record) as capture,
    ):
        assert sampler.generate_completions(model, calls[0]) == expected[0]
        capture_count = capture.call_count
        assert sampler.generate_completions(model, calls[1]) == expected[1]
        assert capture.call_count == capture_count > 0


if __name__ == "__main__":
    decode_attention._MAX_SPLITS = 2  # The interpreter runs the programs one by one.
    check_kernel_logits(build_model("gpt2"), 2, 1e-4)
    check_kernel_logits(build_model("llama", num_hidden_layers=1), 6, 1e-4)  # Two tiles of 5 sequences x 3 heads.
    check_kernel_logits(build_model_pair("gemma2")[0], 3, 1e-4)  # A window and a soft cap.
    check_kernel_logits(build_model_pair("gemma4_text", sliding_window=70)[0], 2, 1e-4)  # Shared caches of two sizes.
    check_graph_reuse()
