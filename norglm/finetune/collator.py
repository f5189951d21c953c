"""Collates examples into packed or padded micro-batches, and computes the loss of a micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.nn import functional

from norglm.finetune.examples import Example
from norglm.models import batching, packing, prefix_tree
from norglm.models.prefix_tree import PrefixTree

_IGNORE_INDEX = -100
_MIN_PREFIX_LENGTH = 16  # A shorter prefix saves less than its second attention call costs.


@dataclass(frozen=True)
class MicroBatch:
    inputs: dict[str, Any]
    """The keyword arguments of the model's forward pass."""
    class_labels: torch.Tensor | None
    """The class index of each example, or None in a generation task."""
    loss_weight: float
    """The factor that the summed loss is multiplied by."""

    def compute_loss(self, model: Any) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Run the forward pass, and return the weighted loss and, in a classification task, the logits."""
        # For packed inputs the model returns a bare tensor: the summed loss, or a classifier's logits.
        output = model(**self.inputs)
        is_packed = isinstance(output, torch.Tensor)
        if self.class_labels is None:
            return self.loss_weight * (output if is_packed else -output.log_probs.sum()), None
        logits = (output if is_packed else output.logits).float()
        return self.loss_weight * functional.cross_entropy(logits, self.class_labels, reduction="sum"), logits


@dataclass(frozen=True)
class Collator:
    is_classification: bool
    uses_packing: bool
    pad_token_id: int
    device: torch.device
    shares_prefixes: bool = False
    """Whether packed examples that start alike, as with a system turn, compute that prefix once."""

    def __call__(self, examples: list[Example], loss_weight: float) -> MicroBatch:
        inputs = self._pack_examples(examples) if self.uses_packing else self._pad_examples(examples)
        class_labels = None
        if self.is_classification:
            class_labels = self._copy_to_device([example.label for example in examples])
        return MicroBatch(inputs, class_labels, loss_weight)

    def count_loss_terms(self, examples: Sequence[Example]) -> int:
        """Return the number of terms in the summed loss: one per example, or one per answer token."""
        return len(examples) if self.is_classification else sum(example.answer_length for example in examples)

    def _pack_examples(self, examples: list[Example]) -> dict[str, Any]:
        """Concatenate `examples` into one sequence. The head runs only on the positions in `output_indices`."""
        if self.is_classification:
            sequences = [example.token_ids for example in examples]
            starts = np.cumsum([0, *map(len, sequences[:-1])])
            last_indices = [packing.find_last_token_index(sequence, self.pad_token_id) for sequence in sequences]
            output_indices = self._copy_to_device(starts + last_indices)
            return packing.pack_sequences(sequences, self.device) | {"output_indices": output_indices}

        groups = group_by_prefix(examples) if self.shares_prefixes else [(0, [example]) for example in examples]
        trees = []
        outputs = []
        targets = []
        token_count = 0
        for prefix_length, group in groups:
            token_count += prefix_length
            suffixes = []
            for example in group:
                positions = example.target_positions
                outputs.append(token_count - prefix_length + positions - 1)
                targets.append(example.token_ids[positions])
                # Nothing follows the EOS token, so it is a target but not an input.
                suffixes.append(example.token_ids[prefix_length:-1].tolist())
                token_count += len(suffixes[-1])
            trees.append(PrefixTree(group[0].token_ids[:prefix_length].tolist(), suffixes))
        return prefix_tree.build_tree_inputs(trees, self.device) | {
            "output_indices": self._copy_to_device(np.concatenate(outputs)),
            "targets": self._copy_to_device(np.concatenate(targets)),
        }

    def _pad_examples(self, examples: list[Example]) -> dict[str, Any]:
        """Pad `examples` on the right, which leaves every token's position unchanged."""
        sequences = [example.token_ids.tolist() for example in examples]
        inputs: dict[str, Any] = batching.pad_batch(sequences, self.pad_token_id, self.device)
        # The masks come from the lengths, because the padding id may equal the EOS id.
        lengths = np.array([len(example.token_ids) for example in examples])[:, None]
        positions = np.arange(lengths.max())
        is_token = positions < lengths
        if not self.is_classification:
            answer_mask = np.zeros_like(is_token)
            for row, example in zip(answer_mask, examples, strict=True):
                row[example.target_positions] = True
            is_answer = batching.copy_to_device(answer_mask, self.device)
            # TRL's fused head knows how each architecture scales and caps its logits.
            return inputs | {"labels": inputs["input_ids"].where(is_answer, _IGNORE_INDEX), "fused_lm_head": True}
        second_segment_starts = np.array([example.second_segment_start for example in examples])[:, None]
        if (second_segment_starts < lengths).any():
            inputs["token_type_ids"] = self._copy_to_device(is_token & (positions >= second_segment_starts))
        return inputs

    def _copy_to_device(self, values: ArrayLike) -> torch.Tensor:
        return batching.copy_to_device(np.asarray(values, np.int64), self.device)


def group_by_prefix(examples: list[Example]) -> list[tuple[int, list[Example]]]:
    """Return groups of `examples`, each with the length of its common prefix, in which no position predicts a target.

    An example joins a group only if that increases the number of tokens that are not computed again.
    """
    groups: list[tuple[int, list[Example]]] = []
    for example in sorted(examples, key=lambda example: example.token_ids.tobytes()):
        max_length = int(example.answer_spans[0, 0]) - 1
        if groups:
            prefix_length, group = groups[-1]
            length = min(prefix_length, max_length)
            mismatches = np.flatnonzero(group[0].token_ids[:length] != example.token_ids[:length])
            length = int(mismatches.min(initial=length))
            if length >= _MIN_PREFIX_LENGTH and length * len(group) > prefix_length * (len(group) - 1):
                groups[-1] = (length, [*group, example])
                continue
        groups.append((max_length, [example]))
    return groups
