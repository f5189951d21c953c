"""Estimates the time that a step waits for other GPUs. docs/pretraining.md describes the method."""

import math
from dataclasses import dataclass

from norglm.hardware import Device
from norglm.models.architecture import ModelDimensions
from norglm.pretrain.config import PretrainRecipe

_ELEMENT_BYTES = {"bf16": 2, "fp32": 4}


@dataclass(frozen=True)
class CommunicationEstimate:
    """The traffic of one GPU in one step. `bandwidth` is in bytes per second."""

    nodes: int
    bandwidth: float
    gradient_bytes: float
    weight_bytes: float
    total_seconds: float
    exposed_seconds: float


def estimate_communication(
    recipe: PretrainRecipe, dimensions: ModelDimensions, device: Device, world_size: int, compute_seconds: float
) -> CommunicationEstimate | None:
    """Return None for one process or unknown bandwidths. `compute_seconds` is the step time without communication."""
    if world_size == 1 or not (device.gpus_per_node and device.intra_node_bandwidth and device.inter_node_bandwidth):
        return None
    nodes = math.ceil(world_size / device.gpus_per_node)
    bandwidth = device.intra_node_bandwidth if nodes == 1 else device.inter_node_bandwidth
    # A ring's reduce-scatter or all-gather sends every shard but the GPU's own.
    sent_parameters = dimensions.parameter_count * (world_size - 1) / world_size
    reduce_seconds = sent_parameters * _ELEMENT_BYTES[recipe.zero.reduce_dtype] / bandwidth
    gather_seconds = sent_parameters * _ELEMENT_BYTES[recipe.resolve_precision(device)] / bandwidth
    micro_batch_count = recipe.train.batch_size // world_size // recipe.get_micro_batch_size(world_size)
    forward_seconds = compute_seconds / micro_batch_count / (4 if recipe.activation_checkpointing else 3)
    backward_seconds = compute_seconds / micro_batch_count - forward_seconds
    # The input embedding's gradient comes last, and its weight is needed first, so no computation overlaps them.
    embedding_fraction = dimensions.vocab_size * dimensions.hidden_size / dimensions.parameter_count

    def get_exposed_seconds(transfer_seconds: float, overlapping_seconds: float) -> float:
        embedding_seconds = embedding_fraction * transfer_seconds
        return embedding_seconds + max(transfer_seconds - embedding_seconds - overlapping_seconds, 0)

    reduce_count = 1 if recipe.zero.stage == 1 else micro_batch_count
    if recipe.zero.stage == 3:
        gather_count = 2 * micro_batch_count
        exposed_seconds = micro_batch_count * (
            get_exposed_seconds(gather_seconds, forward_seconds)
            + get_exposed_seconds(gather_seconds + reduce_seconds, backward_seconds)
        )
    else:
        gather_count = 1
        exposed_seconds = reduce_count * get_exposed_seconds(reduce_seconds, backward_seconds) + gather_seconds
    return CommunicationEstimate(
        nodes=nodes,
        bandwidth=bandwidth,
        gradient_bytes=reduce_count * reduce_seconds * bandwidth,
        weight_bytes=gather_count * gather_seconds * bandwidth,
        total_seconds=reduce_count * reduce_seconds + gather_count * gather_seconds,
        exposed_seconds=exposed_seconds,
    )
