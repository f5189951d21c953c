"""Flash attention in bf16 and the memory-efficient kernel in fp32, forward and backward."""

import functools

import pytest
import torch

from tests.models.attention_checks import LAYOUTS, WINDOWS_AND_SOFTCAPS, check_attention

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["flash", "efficient"])
@pytest.mark.parametrize(("head_size", "key_head_count"), [(84, 4), (64, 2)])
def test_kernels_match_a_masked_softmax(layout, dtype, head_size, key_head_count):
    check_attention(LAYOUTS[layout], "cuda", dtype, head_size, key_head_count)


@pytest.mark.parametrize("head_size", [192, 256, 320])
def test_large_heads_match_a_masked_softmax(head_size):
    """Flash attention rejects head sizes above 256."""
    check_attention(LAYOUTS["trees"], "cuda", torch.bfloat16, head_size, 2)


@pytest.mark.parametrize("layout", ["sequences", "trees"])
@pytest.mark.parametrize(("dtype", "head_size"), [(torch.bfloat16, 256), (torch.bfloat16, 512), (torch.float32, 64)])
@pytest.mark.parametrize(("window", "softcap"), WINDOWS_AND_SOFTCAPS)
def test_windows_and_softcaps_match_a_masked_softmax(layout, dtype, head_size, window, softcap):
    check_attention(LAYOUTS[layout], "cuda", dtype, head_size, 2, window=window, softcap=softcap)


def test_compiled_attention_matches_a_masked_softmax():
    compile_function = functools.partial(torch.compile, fullgraph=True)
    check_attention(LAYOUTS["trees"], "cuda", torch.bfloat16, 84, 2, compile_function)
