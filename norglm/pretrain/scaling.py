"""Derives the batch size, learning rate and weight decay of a Muon run from its model size and token budget.

docs/pretraining.md gives the sources of the rules, and docs/performance.md the measurements.
"""

import math

# The batch in tokens is the least of these laws, each a coefficient x total tokens^exponent.
_BATCH_LAWS = (
    (0.0306 * 2048, 0.383),  # Bergsma et al. (2025), from runs of billions of tokens.
    (0.5, 0.6),  # Below 4 billion tokens. On a million, the first law would leave only 80 steps.
)
_MIN_BATCH_SIZE = 8  # A sequence for each GPU of a node.

# The learning rate at the reference point, which is a small model where it is measured.
_REFERENCE_LR = 1.4e-2
_REFERENCE_WIDTH = 64
_REFERENCE_BATCH_TOKENS = 2048
_REFERENCE_TOKENS = 1e6
_HORIZON_EXPONENT = 0.3  # Longer runs need a lower learning rate (Bjorck et al., 2024).

# The rules grow without bound as a run gets shorter, and larger values than these measure worse.
_MAX_LR = 0.03
_MAX_WEIGHT_DECAY = 0.1


def derive_batch_size(sequence_length: int, total_tokens: int | None, total_steps: int | None) -> int:
    """Return a power of two, in sequences, for a run whose length is `total_steps` or else `total_tokens`."""
    if total_steps:
        # Each law, solved for total tokens = steps x batch.
        candidates = [(scale * total_steps**exponent) ** (1 / (1 - exponent)) for scale, exponent in _BATCH_LAWS]
    else:
        assert total_tokens
        candidates = [scale * total_tokens**exponent for scale, exponent in _BATCH_LAWS]
    batch_size = max(_MIN_BATCH_SIZE, min(candidates) / sequence_length)
    return 1 << round(math.log2(batch_size))


def derive_learning_rate(width: int, batch_tokens: int, total_tokens: int) -> float:
    # Muon's update has a spectral norm of 0.2 x lr x sqrt(width), which muP keeps constant.
    width_factor = math.sqrt(_REFERENCE_WIDTH / width)
    batch_factor = math.sqrt(batch_tokens / _REFERENCE_BATCH_TOKENS)
    horizon_factor = (_REFERENCE_TOKENS / total_tokens) ** _HORIZON_EXPONENT
    return _round_to_two_digits(min(_REFERENCE_LR * width_factor * batch_factor * horizon_factor, _MAX_LR))


def derive_weight_decay(learning_rate: float, total_steps: int, tokens_per_parameter: float) -> float:
    # The weights average the updates of the last 1 / (lr x weight decay) steps. The best such timescale, as a fraction
    # of the run, falls with about the square root of the tokens per parameter (Bergsma et al., 2025).
    timescale = 1 / math.sqrt(tokens_per_parameter)
    return _round_to_two_digits(min(1 / (learning_rate * total_steps * timescale), _MAX_WEIGHT_DECAY))


def _round_to_two_digits(value: float) -> float:
    return float(f"{value:.2g}")
