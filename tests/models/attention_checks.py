"""Compares variable-length attention on any device with a masked softmax in fp64 on the CPU."""

import torch

from norglm.models import attention, varlen_attention

LAYOUTS = {
    "sequences": [[70], [1], [200], [9]],
    "one_token": [[1]],
    "trees": [[150, 9, 1, 0, 140], [3], [0, 4, 5], [1, 2, 2], [33, 7], [6, 0, 0]],
    "one_token_suffixes": [[5, 1, 1], [1, 1, 1]],
    "one_token_sequences": [[1], [1], [1]],
}
WINDOWS_AND_SOFTCAPS = [(1, None), (20, None), (160, None), (None, 1.5), (20, 1.5)]


def build_mask(trees, window=None):
    owners = [
        (tree_index, segment_index)
        for tree_index, lengths in enumerate(trees)
        for segment_index, length in enumerate(lengths)
        for _ in range(length)
    ]
    tree_indices, segment_indices = torch.tensor(owners).T
    is_same_tree = tree_indices[:, None] == tree_indices
    is_prefix_or_same_segment = (segment_indices == 0) | (segment_indices[:, None] == segment_indices)
    mask = (is_same_tree & is_prefix_or_same_segment).tril()
    positions = mask.sum(1)
    return mask & (positions[:, None] - positions < window) if window else mask


def check_attention(
    trees, device, dtype, head_size, key_head_count, wrap=lambda attend: attend, window=None, softcap=None
):
    mask = build_mask(trees, window)
    generator = torch.manual_seed(0)
    *inputs, grad_output = (
        torch.randn(1, len(mask), head_count, head_size, generator=generator).to(dtype).transpose(1, 2)
        for head_count in (4, key_head_count, key_head_count, 4)
    )
    scale = head_size**-0.5

    reference_inputs = [tensor.double().requires_grad_() for tensor in inputs]
    query, key, value = (tensor.repeat_interleave(4 // tensor.shape[1], dim=1) for tensor in reference_inputs)
    scores = scale * query @ key.mT
    scores = softcap * (scores / softcap).tanh() if softcap else scores
    expected = scores.masked_fill(~mask, -torch.inf).softmax(-1) @ value
    expected_gradients = torch.autograd.grad(expected, reference_inputs, grad_output.double())

    device_inputs = [tensor.to(device).requires_grad_() for tensor in inputs]
    layout = attention.PackedLayout(varlen_attention.build_segments(trees, torch.device(device)))
    actual = wrap(layout.attend)(None, *device_inputs, attention.AttentionOptions(scale, window, softcap)).transpose(
        1, 2
    )
    gradients = torch.autograd.grad(actual, device_inputs, grad_output.to(device))

    tolerance = 1e-4 if dtype == torch.float32 else 4e-2
    torch.testing.assert_close(
        [tensor.cpu().double() for tensor in (actual, *gradients)],
        [expected, *expected_gradients],
        atol=tolerance,
        rtol=tolerance,
    )
