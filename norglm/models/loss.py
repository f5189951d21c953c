"""Fuses the output layer with the cross-entropy loss, one chunk of tokens at a time.

The logits of four 2,048-token sequences over a vocabulary of 64,000 take 2 GB in fp32, and transformers' loss holds
several copies of them. Here each chunk's logits are converted to gradients in the forward pass, and then discarded.
"""

from collections.abc import Callable
from typing import Any, Self, cast

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from norglm.models.families import LogitTransform, get_logit_transform

_CPU_CACHE_ELEMENTS = 2**20
_GPU_BLOCK_ELEMENTS = 2**27
_MAX_CPU_CHUNK_ELEMENTS = 2**26
_MAX_GPU_CHUNK_ELEMENTS = 2**28
_IDENTITY = LogitTransform()
_LossFunction = Callable[[torch.Tensor, torch.Tensor, LogitTransform], tuple[torch.Tensor, torch.Tensor]]


def get_max_chunk_size(vocab_size: int, on_gpu: bool) -> int:
    """Return the number of tokens whose fp32 logits take 1 GiB on a GPU, or 256 MiB on a CPU."""
    return max((_MAX_GPU_CHUNK_ELEMENTS if on_gpu else _MAX_CPU_CHUNK_ELEMENTS) // vocab_size, 1)


def _compute_loss_and_grad(
    logits: torch.Tensor, targets: torch.Tensor, transform: LogitTransform
) -> tuple[torch.Tensor, torch.Tensor]:
    """Return each token's loss and its gradient with respect to `logits`, which it overwrites. It computes in fp32.

    `logits` are the output layer's result, before `transform`.
    """
    # On a CPU, a block of a few rows passes through every operation without leaving the cache.
    block_elements = _CPU_CACHE_ELEMENTS if logits.is_cpu else _GPU_BLOCK_ELEMENTS
    block_size = max(torch.get_num_threads(), block_elements // logits.shape[1])
    target_column = targets.clamp(min=0)[:, None]
    losses = -transform.compute_logits(logits.gather(1, target_column).float())
    buffer = None if logits.dtype == torch.float32 else torch.empty_like(logits[:block_size], dtype=torch.float32)
    tanh_buffer = torch.empty_like(logits[: block_size if transform.softcap else 0], dtype=torch.float32)
    for block_logits, block_targets, block_losses in zip(
        logits.split(block_size), target_column.split(block_size), losses.split(block_size), strict=True
    ):
        scores = block_logits if buffer is None else buffer[: len(block_logits)].copy_(block_logits)
        if transform.softcap:
            tanh_scores = torch.mul(scores, transform.scale / transform.softcap, out=tanh_buffer[: len(scores)]).tanh_()
            torch.mul(tanh_scores, transform.softcap, out=scores)
        elif transform.scale != 1:
            scores.mul_(transform.scale)
        block_losses += scores.amax(1, keepdim=True)
        # The logsumexp is the largest logit minus the log of the largest probability, which cannot underflow.
        block_losses -= torch.softmax(scores, 1, out=scores).amax(1, keepdim=True).log()
        grad = scores.scatter_add_(1, block_targets, -torch.ones_like(block_losses))
        if transform.softcap:
            grad.addcmul_(grad, tanh_scores.square_(), value=-1)
        block_logits.copy_(grad if transform.scale == 1 else grad.mul_(transform.scale))
    return losses[:, 0] * (targets >= 0), logits


def _compute_loss_and_grad_fusable(
    logits: torch.Tensor, targets: torch.Tensor, transform: LogitTransform
) -> tuple[torch.Tensor, torch.Tensor]:
    """Compute the same without a scatter, so that `torch.compile` need not materialize the fp32 values."""
    is_target = torch.arange(logits.shape[1], device=logits.device) == targets[:, None]
    scores = transform.compute_logits(logits.float())
    log_probs = scores.log_softmax(1)
    grad = (log_probs.exp() - is_target.float()) * transform.scale
    if transform.softcap:
        grad = grad * (1 - (scores / transform.softcap).square())
    return -torch.where(is_target, log_probs, 0).sum(1), grad.to(logits.dtype)


def _accumulate_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """Add `left @ right` to the fp32 matrix `total`."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda and torch.version.hip is None:  # ROCm has this kernel for some GPUs only.
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        # In slices, since a CPU first copies the whole bf16 operand to fp32.
        row_count = max(1, _CPU_CACHE_ELEMENTS // total.shape[1]) if total.is_cpu else len(total)
        for total_rows, product_rows in zip(total.split(row_count), (left @ right).split(row_count), strict=True):
            total_rows.add_(product_rows)


class _ChunkedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden_states: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        targets: torch.Tensor,
        head: "ChunkedLossHead",
        requires_grad: bool,
        token_losses: torch.Tensor | None,
    ) -> torch.Tensor:
        total_loss = hidden_states.new_zeros((), dtype=torch.float32)
        if requires_grad:
            ctx.grad_hidden = torch.empty_like(hidden_states)
            ctx.grad_weight, ctx.grad_bias = (
                torch.zeros_like(parameter, dtype=torch.float32)
                if parameter is not None and parameter.requires_grad
                else None
                for parameter in (weight, bias)
            )
        chunk_size = head.chunk_size
        compute_loss_and_grad = head.gpu_loss_function
        if weight.is_cpu:
            # A GPU needs the rows to amortize each chunk's update of the fp32 weight gradient.
            chunk_size = min(chunk_size, get_max_chunk_size(len(weight), on_gpu=False))
            compute_loss_and_grad = _compute_loss_and_grad  # The compiled CPU kernel takes two to four times as long.
        # All chunks share one buffer: glibc would fragment a freed one, and page-fault on the next.
        buffer = weight.new_empty(min(len(hidden_states), chunk_size), len(weight))
        for start in range(0, len(hidden_states), chunk_size):
            chunk = slice(start, start + chunk_size)
            logits = torch.mm(hidden_states[chunk].to(weight.dtype), weight.T, out=buffer[: len(hidden_states) - start])
            logits = logits if bias is None else logits.add_(bias)
            loss, grad_logits = compute_loss_and_grad(logits, targets[chunk], head.transform)
            total_loss += loss.sum()
            if token_losses is not None:
                token_losses.view(-1)[chunk] = loss
            if requires_grad:
                # Masking the narrow matrices is much cheaper than masking `grad_logits`.
                loss_mask = (targets[chunk] >= 0)[:, None]
                ctx.grad_hidden[chunk] = (grad_logits @ weight) * loss_mask
                if ctx.grad_bias is not None:
                    ctx.grad_bias.add_(grad_logits.T @ loss_mask[:, 0].to(grad_logits.dtype))
                if ctx.grad_weight is not None:
                    _accumulate_product(ctx.grad_weight, grad_logits.T, hidden_states[chunk] * loss_mask)
            del grad_logits  # Otherwise two chunks would be in memory at once.
        return total_loss

    @staticmethod
    def backward(ctx: Any, grad_output: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        grads = (ctx.grad_hidden.float(), ctx.grad_weight, ctx.grad_bias)
        dtype = ctx.grad_hidden.dtype
        del ctx.grad_hidden, ctx.grad_weight  # They are scaled in place, so a second backward pass must fail.
        return *(None if grad is None else grad.mul_(grad_output).to(dtype) for grad in grads), *[None] * 4


class ChunkedLossHead(nn.Module):
    """Computes the summed cross-entropy from hidden states. Negative targets are ignored.

    It is a module that registers the output layer's weight, because ZeRO 3 gathers a parameter only around the forward
    of a module that owns it.
    """

    def __init__(
        self,
        weight: nn.Parameter,
        chunk_size: int,
        compiled: bool = False,
        bias: nn.Parameter | None = None,
        transform: LogitTransform = _IDENTITY,
    ) -> None:
        super().__init__()
        self.weight = weight
        self.bias = bias
        self.chunk_size = chunk_size
        self.transform = transform
        self.gpu_loss_function: _LossFunction = (
            torch.compile(_compute_loss_and_grad_fusable, dynamic=False) if compiled else _compute_loss_and_grad
        )

    @classmethod
    def from_model(cls, model: Any, chunk_size: int, compiled: bool = False) -> Self:
        output_layer = model.get_output_embeddings()
        return cls(output_layer.weight, chunk_size, compiled, output_layer.bias, get_logit_transform(model.config))

    def forward(
        self, hidden_states: torch.Tensor, targets: torch.Tensor, token_losses: torch.Tensor | None = None
    ) -> torch.Tensor:
        """`token_losses` is an optional output tensor with the shape of `targets`, for the loss of each token."""
        inputs = (hidden_states.flatten(0, -2), self.weight, self.bias, targets.flatten())
        loss = _ChunkedLoss.apply(*inputs, self, torch.is_grad_enabled(), token_losses)
        return cast(torch.Tensor, loss)


class _FrozenHeadLosses(torch.autograd.Function):
    """Each token's loss depends on one hidden state, so the backward pass only scales the stored rows."""

    @staticmethod
    def forward(
        ctx: Any, hidden_states: torch.Tensor, targets: torch.Tensor, head: ChunkedLossHead, requires_grad: bool
    ) -> torch.Tensor:
        losses = hidden_states.new_empty(len(targets), dtype=torch.float32)
        _ChunkedLoss.forward(ctx, hidden_states, head.weight, head.bias, targets, head, requires_grad, losses)
        return losses

    @staticmethod
    def backward(ctx: Any, grad_losses: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return (ctx.grad_hidden * grad_losses[:, None]).to(ctx.grad_hidden.dtype), None, None, None


class TokenLossHead(ChunkedLossHead):
    """Computes the cross-entropy of each token. With a frozen output layer, no logits are stored or recomputed."""

    def forward(self, hidden_states: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        def compute_logits(inputs: torch.Tensor) -> torch.Tensor:
            return self.transform.compute_logits(nn.functional.linear(inputs, self.weight, self.bias).float())

        if torch.is_grad_enabled() and self.weight.requires_grad:
            # Autograd keeps about twice the bytes for each logit.
            return compute_token_losses(compute_logits, hidden_states, targets, max(self.chunk_size // 2, 1))
        return cast(torch.Tensor, _FrozenHeadLosses.apply(hidden_states, targets, self, torch.is_grad_enabled()))


def compute_token_losses(
    compute_logits: Callable[[torch.Tensor], torch.Tensor], inputs: torch.Tensor, targets: torch.Tensor, chunk_size: int
) -> torch.Tensor:
    """Return the cross-entropy of each of `targets`. `compute_logits` is called with `chunk_size` rows of `inputs`.

    The gradient of each loss is unknown until the backward pass, which therefore recomputes all chunks but the last.
    """

    def compute_chunk(chunk_inputs: torch.Tensor, chunk_targets: torch.Tensor) -> torch.Tensor:
        return nn.functional.cross_entropy(compute_logits(chunk_inputs), chunk_targets, reduction="none")

    *chunks, last_chunk = zip(inputs.split(chunk_size), targets.split(chunk_size), strict=True)
    losses = [checkpoint(compute_chunk, *chunk, use_reentrant=False) for chunk in chunks]
    return torch.cat([*losses, compute_chunk(*last_chunk)])
