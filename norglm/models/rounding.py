"""Stochastic rounding, for merging an adapter into 16-bit weights.

Each base weight is exactly representable, so rounding to nearest would discard every update below half a unit in the
last place: most of what DPO or RL learns. Stochastic rounding keeps the update in expectation.
"""

import math

import numpy as np
import torch
import xxhash

_CHUNK_ELEMENTS = 2**22


def round_stochastically(values: torch.Tensor, dtype: torch.dtype, name: str) -> torch.Tensor:
    """Convert the host tensor `values` to `dtype`. `name` seeds the noise, so that exports are reproducible."""
    dropped_bit_count = round(math.log2(torch.finfo(dtype).eps / torch.finfo(torch.float32).eps))
    if values.dtype != torch.float32 or dropped_bit_count <= 0:
        return values.to(dtype)
    generator = np.random.default_rng(xxhash.xxh3_64_intdigest(name.encode()))
    rounded = torch.empty(values.shape, dtype=dtype)
    chunks = values.flatten().split(_CHUNK_ELEMENTS)
    for chunk, output in zip(chunks, rounded.view(-1).split(_CHUNK_ELEMENTS), strict=True):
        noise = torch.from_numpy(generator.integers(1 << dropped_bit_count, size=len(chunk), dtype=np.int32))
        truncated = noise.add_(chunk.view(torch.int32)).bitwise_and_(-1 << dropped_bit_count).view(torch.float32)
        output.copy_(torch.where(chunk.isnan(), chunk, truncated))  # The sum may overflow a NaN's bits to zero.
    return rounded
