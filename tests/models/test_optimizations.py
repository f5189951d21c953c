"""The optimized training step matches unmodified transformers."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from norglm.models.attention import compute_causal_attention
from norglm.models.loss import ChunkedLossHead
from tests.models.checks import check_fp8, check_optimized_model, compute_relative_error

FAMILIES = ["gpt2", "llama"]


class ShapeRecorder(TorchDispatchMode):
    """Records the operator and the shape of every output tensor."""

    def __init__(self):
        super().__init__()
        self.outputs = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        for output in result if isinstance(result, tuple) else [result]:
            if isinstance(output, torch.Tensor):
                self.outputs.append((str(operator), output.shape))
        return result


@pytest.mark.parametrize(
    ("family", "dtype", "activation_checkpointing"),
    [
        ("gpt2", torch.float32, False),
        ("gpt2", torch.float32, True),
        ("gpt2", torch.bfloat16, True),
        ("llama", torch.float32, False),
        ("llama", torch.float32, True),
        ("llama", torch.bfloat16, False),
        ("qwen3", torch.float32, False),
    ],
)
def test_loss_and_gradients_match_transformers(family, dtype, activation_checkpointing):
    check_optimized_model(family, dtype=dtype, activation_checkpointing=activation_checkpointing)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_compiled_blocks_match_transformers_and_share_one_graph(family):
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    check_optimized_model(family, compiled=True)
    assert not counters["graph_break"]
    assert counters["stats"]["unique_graphs"] == 1  # A CPU does not compile the loss.


@pytest.mark.parametrize("family", FAMILIES)
def test_fp8_changes_gradients_slightly_and_not_validation(family):
    check_fp8(family)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2)])
def test_chunked_loss_over_64000_tokens_matches_fp32_cross_entropy(dtype, tolerance):
    torch.manual_seed(0)
    hidden_states = torch.randn(100, 16).to(dtype).requires_grad_()
    weight = torch.nn.Parameter((0.1 * torch.randn(64_000, 16)).to(dtype))
    targets = torch.randint(64_000, (100,))
    fp32_hidden_states = hidden_states.detach().float().clone().requires_grad_()
    fp32_weight = weight.detach().float().clone().requires_grad_()
    expected = torch.nn.functional.cross_entropy(fp32_hidden_states @ fp32_weight.T, targets)
    expected.backward()
    with ShapeRecorder() as recorder:
        loss = ChunkedLossHead(weight, chunk_size=32)(hidden_states, targets) / 100
        loss.backward()
    assert loss.item() == pytest.approx(expected.item(), abs=1e-3)
    assert compute_relative_error(hidden_states.grad, fp32_hidden_states.grad) < tolerance
    assert compute_relative_error(weight.grad, fp32_weight.grad) < tolerance
    assert max(shape.numel() for _, shape in recorder.outputs) == 32 * 64_000


def test_head_size_84_is_padded_to_88_for_the_fused_kernel():
    states = torch.randn(1, 2, 5, 84)
    with ShapeRecorder() as recorder:
        output, _ = compute_causal_attention(None, states, states, states, None, scaling=0.1)
    assert output.shape == (1, 5, 2, 84)
    assert next(shape for operator, shape in recorder.outputs if "flash" in operator) == (1, 2, 5, 88)
