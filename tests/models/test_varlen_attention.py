"""Variable-length attention equals a masked softmax, and calls the GPU kernels with valid arguments."""

import functools

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from norglm.models import batching, blockwise_attention, varlen_attention, varlen_kernels
from tests.models.attention_checks import LAYOUTS, WINDOWS_AND_SOFTCAPS, check_attention

CPU = torch.device("cpu")


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("head_size", "key_head_count"), [(84, 4), (64, 2)])
def test_attention_matches_a_masked_softmax(layout, dtype, head_size, key_head_count):
    check_attention(LAYOUTS[layout], CPU, dtype, head_size, key_head_count)


@pytest.mark.parametrize("layout", ["sequences", "trees", "one_token_suffixes"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(("window", "softcap"), WINDOWS_AND_SOFTCAPS)
def test_windows_and_softcaps_match_a_masked_softmax(layout, dtype, window, softcap):
    check_attention(LAYOUTS[layout], CPU, dtype, 12, 2, window=window, softcap=softcap)


def test_compiled_attention_matches_a_masked_softmax():
    compile_function = functools.partial(torch.compile, fullgraph=True, backend="aot_eager")
    check_attention(LAYOUTS["trees"], CPU, torch.float32, 84, 2, compile_function)


@pytest.mark.parametrize(("window", "softcap"), [(None, None), (3, 1.5)])
def test_fake_kernels_describe_the_real_outputs(window, softcap):
    segments = varlen_attention.build_segments([[5, 2, 3]], CPU)
    query, key, value = (torch.randn(count, 10, 8).transpose(0, 1).requires_grad_() for count in (4, 2, 2))
    arguments = (query, key, value, segments.indices, segments.host_indices, 0.3, window, softcap)
    assert set(torch.library.opcheck(torch.ops.norglm.varlen_attention, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("trees", [LAYOUTS["trees"], None])
def test_the_blockwise_kernel_reads_nothing_from_the_device(monkeypatch, trees):
    """Reading a meta tensor raises. The operators' functions are called directly, to bypass their fake kernels."""
    for module in (batching, blockwise_attention):
        monkeypatch.setattr(module, "copy_to_device", lambda array, device: torch.from_numpy(array).to(device))
    query = torch.empty(sum(map(sum, trees)) if trees else 60, 2, 8, device="meta")
    if trees:
        segments = varlen_attention.build_segments(trees, query.device)
    else:
        segments = varlen_attention.build_uniform_segments(2, 30, query.device)
    options = (segments.indices, segments.host_indices, 0.3, 20, 1.5)
    outputs = varlen_attention._run_forward._init_fn(query, query, query, *options)
    gradients = varlen_attention._run_backward._init_fn(query, query, query, query, *outputs, *options)
    assert [gradient.shape for gradient in gradients] == 3 * [query.shape]


@pytest.mark.parametrize("alignment", [1, 32])
def test_a_padded_logsumexp_is_converted_both_ways(monkeypatch, alignment):
    """Wrap the CPU kernel to have the layout of ROCm's flash attention or CUDA's memory-efficient kernel."""
    kernel = varlen_kernels.select_kernel(CPU, torch.float32, 8)

    def run_forward(query, key, value, sequences, scale):
        output, logsumexp = kernel.forward(query, key, value, sequences, scale)
        padded = pad_sequence(logsumexp.T.split(sequences.query_offsets.diff().tolist()), batch_first=True).mT
        return output, torch.nn.functional.pad(padded, (0, -padded.shape[2] % alignment))

    def run_backward(*arguments):
        *tensors, padded, sequences, scale = arguments
        assert padded.shape[2] == sequences.max_query_length + -sequences.max_query_length % alignment
        lengths = sequences.query_offsets.diff()
        logsumexp = torch.cat([heads[:, :length] for heads, length in zip(padded, lengths, strict=True)], dim=1)
        return kernel.backward(*tensors, logsumexp, sequences, scale)

    adapted = varlen_kernels.adapt_logsumexp(varlen_kernels.Kernel(run_forward, run_backward), CPU, torch.float32)
    monkeypatch.setattr(varlen_attention, "select_kernel", lambda device, dtype, head_size: adapted)
    check_attention(LAYOUTS["trees"], CPU, torch.float32, 8, 2)


@pytest.mark.parametrize(("name", "options"), [("flash", {}), ("flash", {"window": 3}), ("efficient", {})])
def test_gpu_kernels_accept_their_arguments(name, options):
    """Check the operators' signatures in the installed torch with meta tensors, which need no GPU."""
    if name == "efficient" and torch.__version__ < "2.16":
        pytest.skip("In torch 2.11 the meta function of the backward operator lacks an argument of its schema.")
    query, key, value = (torch.empty(10, count, 8, device="meta") for count in (4, 2, 2))
    offsets = torch.empty(3, dtype=torch.int32, device="meta")
    sequences = varlen_kernels.SequenceRanges(offsets, offsets, 6, 6, True)
    output, logsumexp = getattr(varlen_kernels, f"_run_{name}_forward")(query, key, value, sequences, 0.3, **options)
    run_backward = getattr(varlen_kernels, f"_run_{name}_backward")
    gradients = run_backward(output, query, key, value, output, logsumexp, sequences, 0.3, **options)
    assert [tensor.shape for tensor in (output, *gradients)] == [query.shape, query.shape, key.shape, value.shape]
