"""Sliding windows, soft caps and shared KV layers in compiled blocks, the Triton kernels and CUDA graphs."""

import pytest
import torch

from tests.models import family_checks
from tests.models.family_checks import build_model_pair

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("model_type", ["gemma2", "gemma3_text", "gemma4_text", "olmo3"])]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_compiled_pretraining_matches_eager_attention(model_type, dtype):
    family_checks.check_pretraining_step(*build_model_pair(model_type, "cuda", dtype), compiled=True)


def test_shared_prefixes_match_eager_attention(model_type):
    family_checks.check_shared_prefixes(*build_model_pair(model_type, "cuda"))


def test_captured_decoding_matches_transformers(model_type):
    family_checks.check_decoding(*build_model_pair(model_type, "cuda"), temperature=0.5)


def test_kernels_match_masked_attention_with_published_head_sizes(model_type):
    from tests.inference.interpreted_decoding import check_kernel_logits

    overrides = {"head_dim": 256} | ({"global_head_dim": 512} if model_type == "gemma4_text" else {})
    check_kernel_logits(build_model_pair(model_type, "cuda", **overrides)[0], 18, 1e-2)
