"""The decoding loop: fixed-shape steps whose state stays on the device, and a host that polls between runs of steps."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from norglm.inference import cuda_graphs, kv_cache
from norglm.inference.token_selection import SelectionConfig, select_tokens
from norglm.models import attention, batching, factory
from norglm.models.prefix_tree import PrefixTree, build_prefix_trees

GPU_POLL_INTERVAL = 8
_SMALL_BUCKETS = (1, 8, 32)  # Reading the weights dominates at these batch sizes, so more graphs would gain little.
_MIN_HISTORY_BUCKET = 2048
_STANDARD_RMS_NORMS = tuple(
    f"{family}RMSNorm"
    for family in ("Llama", "Mistral", "Ministral", "Ministral3", "Qwen2", "Qwen3", "Olmo2", "Olmo3", "Granite")
)


class SequenceState:
    """The host's record of one completion. `uniforms` has one random number for each token that it may have."""

    def __init__(
        self,
        prompt: NDArray[np.int64],
        uniforms: NDArray[np.float32],
        eos_token_ids: tuple[int, ...],
        is_complete: Callable[[list[int]], bool] | None,
    ) -> None:
        self.prompt = prompt
        self.uniforms = uniforms
        self.completion: list[int] = []
        self.length = len(prompt)
        self.last_token_id = int(prompt[-1])
        self.remaining_tokens = len(uniforms)
        self._eos_token_ids = eos_token_ids
        self._is_complete = is_complete

    def append_tokens(self, token_ids: list[int]) -> None:
        """Discard the tokens after the first stop condition, so the poll interval does not affect the result."""
        for token_id in token_ids[: self.remaining_tokens]:
            self.completion.append(token_id)
            self.length += 1
            self.last_token_id = token_id
            self.remaining_tokens -= 1
            if token_id in self._eos_token_ids or (self._is_complete and self._is_complete(self.completion)):
                self.remaining_tokens = 0
                return


def stack_histories(sequences: Sequence[SequenceState], length: int) -> torch.Tensor:
    """Return each sequence's token ids, padded on the right to `length`."""
    history = np.zeros((len(sequences), length), np.int64)
    for token_ids, sequence in zip(history, sequences, strict=True):
        token_ids[: len(sequence.prompt)] = sequence.prompt
        token_ids[len(sequence.prompt) : sequence.length] = sequence.completion
    return torch.from_numpy(history)


class DecodeState:
    """All the tensors that a step reads and writes, apart from the weights and the KV cache."""

    def __init__(self, model: Any, batch_size: int, history_length: int, poll_interval: int) -> None:
        allocate = functools.partial(torch.zeros, dtype=torch.int64, device=model.device)
        self._columns = allocate(kv_cache.PLACEMENT_FIELD_COUNT + 3, batch_size)
        self.placement = self._columns[: kv_cache.PLACEMENT_FIELD_COUNT]
        self.slots, self.token_ids, self.positions, self.remaining_tokens = self._columns[-4:]
        self.cache_descriptor = allocate(kv_cache.DESCRIPTOR_HEADER_SIZE + model.config.num_hidden_layers)
        self.history = allocate(batch_size, history_length)
        self.step_index = allocate(1)
        self.uniforms = allocate(poll_interval, batch_size, dtype=torch.float32)
        self.sampled_ids = allocate(poll_interval, batch_size)

    def load_sequences(self, sequences: Sequence[SequenceState], placement: NDArray[np.int64]) -> None:
        """Copy the state of `sequences` to the device. The rest of the batch is padding, with no cache row."""
        progress = [(sequence.last_token_id, sequence.length - 1, sequence.remaining_tokens) for sequence in sequences]
        columns = np.zeros(self._columns.shape, np.int64)
        columns[0] = -1
        columns[:, : len(sequences)] = np.concatenate([placement, np.transpose(progress)])
        uniforms = np.zeros(self.uniforms.shape, np.float32)
        for index, sequence in enumerate(sequences):
            start = len(sequence.completion)
            next_uniforms = sequence.uniforms[start : start + len(uniforms)]
            uniforms[: len(next_uniforms), index] = next_uniforms
        self._columns.copy_(torch.from_numpy(columns))
        self.uniforms.copy_(torch.from_numpy(uniforms))
        self.step_index.zero_()
        if history_length := self.history.shape[1]:
            self.history[: len(sequences)].copy_(stack_histories(sequences, history_length))


def run_step(model: Any, state: DecodeState, layout: attention.Layout, config: SelectionConfig) -> None:
    """Sample one token for each sequence. Nothing here may synchronize with the host or copy from it."""
    inputs = {"input_ids": state.token_ids[None]}  # Gemma 4's per-layer embeddings need the ids.
    if model.config.model_type == "gpt2":  # Given token ids, it would read them on the host to look for padding.
        inputs = {"inputs_embeds": model.get_input_embeddings()(state.token_ids[None])}
    output = type(model).forward(model, **inputs, position_ids=state.positions[None], layout=layout, use_cache=False)
    uniforms = state.uniforms.index_select(0, state.step_index)[0]
    token_ids = select_tokens(output.logits[0], uniforms, state.history, state.positions, config)
    state.token_ids.copy_(token_ids)
    state.sampled_ids.index_copy_(0, state.step_index, token_ids[None])
    state.step_index.add_(1)
    state.remaining_tokens.sub_(1)
    for eos_token_id in config.eos_token_ids:
        state.remaining_tokens.masked_fill_(token_ids == eos_token_id, 0)
    # A finished sequence overwrites its last slot until the next poll, and so stays within the cache and the context.
    is_unfinished = state.remaining_tokens > 0
    state.positions.add_(is_unfinished)
    state.slots.add_(is_unfinished)
    if config.no_repeat_ngram_size:
        state.history.scatter_(1, state.positions[:, None], token_ids[:, None])


def get_poll_interval(device: torch.device) -> int:
    """Return the number of steps between host reads. On a CPU reads are free, but steps after EOS are not."""
    return 1 if device.type == "cpu" else GPU_POLL_INTERVAL


def can_capture(model: Any) -> bool:
    """Return whether a step can be a CUDA graph. Dynamic RoPE and LongRoPE read the positions on the host."""
    parameters = getattr(model.config, "rope_parameters", None) or {}
    # Some models have a dict for each layer type.
    rope_types = [rope.get("rope_type", "") for rope in (parameters, *parameters.values()) if isinstance(rope, dict)]
    reads_positions = any("dynamic" in rope_type or rope_type == "longrope" for rope_type in rope_types)
    return kv_cache.supports_triton(model.device) and not reads_positions


def decode_sequences(
    model: Any, sequences: Sequence[SequenceState], config: SelectionConfig, max_cache_tokens: int
) -> None:
    """Complete the sequences, in batches whose KV cache has at most `max_cache_tokens` slots, or a single tree."""
    # A prompt's last token is the first step's input.
    indexed_trees = list(build_prefix_trees([sequence.prompt[:-1].tolist() for sequence in sequences]))
    groups = [[sequences[index] for index in indices] for _, indices in indexed_trees]
    capacities = [
        tree.token_count + sum(sequence.remaining_tokens for sequence in group)
        for (tree, _), group in zip(indexed_trees, groups, strict=True)
    ]
    graphs = cuda_graphs.get_graph_cache(model) if can_capture(model) else None
    # Triton and the capture use the current device. -1 leaves it unchanged.
    cuda_device = model.device if model.device.type == "cuda" else -1
    with _patch_for_decoding(model, fuses_norms=graphs is not None), torch.cuda.device(cuda_device):
        for batch in batching.batch_by_token_budget(capacities, max_cache_tokens):
            cache = _prefill_cache(model, [indexed_trees[index][0] for index in batch], capacities[batch[0]])
            while _advance_sequences(model, cache, [groups[index] for index in batch], config, graphs):
                pass
            del cache  # Before the next one is allocated.


def _prefill_cache(model: Any, prefix_trees: list[PrefixTree], max_capacity: int) -> kv_cache.KVCache:
    cache = kv_cache.KVCache(model, prefix_trees, max_capacity)
    for indices in batching.batch_by_token_budget(
        [tree.token_count for tree in prefix_trees], batching.get_batch_token_budget(model.device)
    ):
        if indices := [index for index in indices if prefix_trees[index].token_count]:
            model.base_model(**cache.build_prefill_inputs(indices))
    return cache


def _advance_sequences(
    model: Any,
    cache: kv_cache.KVCache,
    groups: list[list[SequenceState]],
    config: SelectionConfig,
    graphs: cuda_graphs.GraphCache | None,
) -> bool:
    """Run the steps up to the next poll, for the unfinished sequences of each tree. Return whether there were any."""
    poll_interval = get_poll_interval(model.device)
    unfinished = {
        (tree_index, owner, min(sequence.remaining_tokens, poll_interval)): sequence
        for tree_index, group in enumerate(groups)
        for owner, sequence in enumerate(group, 1)
        if sequence.remaining_tokens
    }
    if not unfinished:
        return False
    sequences = list(unfinished.values())
    tree_indices, owners, token_counts = np.array(list(unfinished)).T
    placement = cache.assign_slots(tree_indices, owners, token_counts)
    step_count = int(token_counts.max())
    history_length = max(sequence.length for sequence in sequences) + step_count if config.no_repeat_ngram_size else 0
    if graphs:
        shape = _get_bucket_shape(len(sequences), history_length)
        state = graphs.get_buffers((shape, config), lambda: DecodeState(model, *shape, poll_interval))
        state.load_sequences(sequences, placement)
        layout = cache.build_kernel_layout(state.placement, state.cache_descriptor)
        graphs.run_steps((shape, config), lambda: run_step(model, state, layout, config), step_count)
    else:
        state = DecodeState(model, len(sequences), history_length, poll_interval)
        state.load_sequences(sequences, placement)
        lane_count = int(placement[1].max()) + 1
        for _ in range(step_count):
            run_step(model, state, cache.build_masked_layout(state.placement, lane_count), config)
    for sequence, token_ids in zip(sequences, state.sampled_ids.T.tolist(), strict=False):
        sequence.append_tokens(token_ids)
    return True


def _get_bucket_shape(batch_size: int, history_length: int) -> tuple[int, int]:
    """Round both sizes up, so that few graphs are captured."""
    batch_bucket = next((size for size in _SMALL_BUCKETS if size >= batch_size), 1 << (batch_size - 1).bit_length())
    return batch_bucket, history_length and max(1 << (history_length - 1).bit_length(), _MIN_HISTORY_BUCKET)


@contextmanager
def _patch_for_decoding(model: Any, fuses_norms: bool) -> Iterator[None]:
    """Suspend `optimizations.wrap_blocks`, since blocks compiled for training would recompile for each layer's cache.

    With `fuses_norms`, each RMSNorm also takes one kernel in place of eight.
    """
    wrappers = {block: vars(block).pop("forward") for block in factory.get_blocks(model) if "forward" in vars(block)}
    norms = (
        [module for module in model.modules() if type(module).__name__ in _STANDARD_RMS_NORMS] if fuses_norms else []
    )
    for norm in norms:
        norm.forward = functools.partial(
            torch.rms_norm, normalized_shape=norm.weight.shape, weight=norm.weight, eps=norm.variance_epsilon
        )
    try:
        yield
    finally:
        for norm in norms:
            del norm.forward
        for block, wrapper in wrappers.items():
            block.forward = wrapper
