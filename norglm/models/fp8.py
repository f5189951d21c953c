"""A matrix product in FP8, with one scale for each tensor (Micikevicius et al., 2022)."""

from typing import Any, NamedTuple

import torch

MIN_COMPUTE_CAPABILITY = (8, 9)
SIZE_MULTIPLE = 16  # The kernels accept no other sizes.


class _ScaledMatrix(NamedTuple):
    values: torch.Tensor
    scale: torch.Tensor

    def transpose(self) -> "_ScaledMatrix":
        return _ScaledMatrix(self.values.T, self.scale)


def _quantize_matrix(matrix: torch.Tensor, dtype: torch.dtype) -> _ScaledMatrix:
    max_value = torch.finfo(dtype).max
    scale = matrix.abs().amax().float().clamp(min=1e-20) / max_value
    return _ScaledMatrix((matrix.float() * scale.reciprocal()).clamp(-max_value, max_value).to(dtype), scale)


def _multiply_scaled(left: _ScaledMatrix, right: _ScaledMatrix, **options: Any) -> torch.Tensor:
    row_major = left.values.contiguous()
    column_major = right.values.T.contiguous().T
    return torch._scaled_mm(row_major, column_major, left.scale, right.scale, **options)


class Float8Linear(torch.autograd.Function):
    """Computes `inputs @ weight + bias`, or with `weight.T` if `is_transposed`, as in `nn.Linear`."""

    @staticmethod
    def forward(
        ctx: Any, inputs: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, is_transposed: bool
    ) -> torch.Tensor:
        left = _quantize_matrix(inputs, torch.float8_e4m3fn)
        right = _quantize_matrix(weight, torch.float8_e4m3fn)
        ctx.save_for_backward(*left, *right)
        ctx.is_transposed = is_transposed
        ctx.has_bias = bias is not None
        right = right.transpose() if is_transposed else right
        return _multiply_scaled(left, right, bias=bias, out_dtype=inputs.dtype, use_fast_accum=True)

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        inputs = _ScaledMatrix(*ctx.saved_tensors[:2])
        weight = _ScaledMatrix(*ctx.saved_tensors[2:])
        grad = _quantize_matrix(grad_output, torch.float8_e5m2)  # Gradients need range more than precision.
        if ctx.is_transposed:
            grad_input = _multiply_scaled(grad, weight, out_dtype=grad_output.dtype)
            grad_weight = _multiply_scaled(grad.transpose(), inputs, out_dtype=grad_output.dtype)
        else:
            grad_input = _multiply_scaled(grad, weight.transpose(), out_dtype=grad_output.dtype)
            grad_weight = _multiply_scaled(inputs.transpose(), grad, out_dtype=grad_output.dtype)
        return grad_input, grad_weight, grad_output.sum(0) if ctx.has_bias else None, None
