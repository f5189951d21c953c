"""Splits examples into training and validation data that have no input in common."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from norglm.config import input_version
from norglm.finetune.examples import ExampleTable, GroupHashes
from norglm.tasks.overlap import TrainingExamples, hash_text, normalize_text


def hash_group(group_text: str) -> GroupHashes:
    return GroupHashes(hash_text(group_text), hash_text(normalize_text(group_text)))


@dataclass(frozen=True)
class SplitPolicy:
    version: int = input_version.LATEST_VERSION
    """The run's input version. Version 1 compares exact text and ignores ancestors."""
    inherited: TrainingExamples = field(default_factory=TrainingExamples)
    """The examples that the base model and its ancestors were trained on."""

    @property
    def removes_overlap(self) -> bool:
        return self.version > 1

    def is_excluded(self, fingerprint: int) -> bool:
        """Return whether the example with `fingerprint` is ineligible as validation or test data."""
        return self.removes_overlap and self.inherited.contains(fingerprint)

    def assign_groups(self, hashes: Iterable[GroupHashes]) -> list[int]:
        """Return each example's group id, given the result of `hash_group` for each example."""
        return list(map(int, self.compute_group_ids(np.fromiter(hashes, np.dtype((np.uint64, 2))))))

    def compute_group_ids(self, hashes: NDArray[np.uint64]) -> NDArray[np.uint64]:
        """As `assign_groups`, for an array with one row of `GroupHashes` for each example.

        The id is the group's lowest exact hash, so data without duplicates has the same split in both versions.
        """
        exact_hashes = hashes[:, 0]
        if not self.removes_overlap:
            return exact_hashes
        groups, group_indices = np.unique(hashes[:, 1], return_inverse=True)
        group_ids = np.full_like(groups, np.iinfo(np.uint64).max)
        np.minimum.at(group_ids, group_indices, exact_hashes)
        return group_ids[group_indices]

    def compute_exclusion_mask(self, examples: ExampleTable) -> NDArray[np.bool_]:
        return np.fromiter(map(self.is_excluded, map(int, examples.get_column("fingerprint"))), np.bool_)


class Split(NamedTuple):
    train: ExampleTable
    validation: ExampleTable


def sort_by_hash(examples: ExampleTable) -> ExampleTable:
    hashes = np.fromiter((xxhash.xxh3_64_intdigest(example.token_ids.tobytes()) for example in examples), np.uint64)
    return examples[hashes.argsort(stable=True)]


def split_by_group(examples: ExampleTable, validation_size: float, policy: SplitPolicy) -> Split:
    """Hold out complete groups, so that no article is in both splits. The split is independent of the seed."""
    group_ids = policy.compute_group_ids(examples.get_column("group_hashes"))
    _, group_indices, sizes = np.unique(group_ids, return_inverse=True, return_counts=True)
    # A group that is most of the data, such as one instruction with many inputs, would leave little to train on.
    is_majority = sizes > len(examples) / 2
    is_excluded = np.zeros_like(is_majority)
    is_excluded[group_indices[policy.compute_exclusion_mask(examples)]] = True
    candidates = np.flatnonzero(~is_excluded & ~is_majority)
    if not (is_excluded.any() and len(candidates)):
        candidates = is_majority.argsort(stable=True)[:-1]
    preceding_counts = sizes[candidates].cumsum() - sizes[candidates]
    is_validation = np.isin(group_indices, candidates[preceding_counts < validation_size])
    return Split(examples[~is_validation], sort_by_hash(examples[is_validation]))


def remove_overlap(split: Split, max_validation_size: int, policy: SplitPolicy) -> Split:
    """Drop validation examples that an ancestor trained on, then training examples that are validated on.

    Overlap remains if removing it would leave no validation data, or under half of the training data.
    """
    if not policy.removes_overlap:
        return split
    validation = split.validation[~policy.compute_exclusion_mask(split.validation)]
    if not validation:
        return split
    train_fingerprints = split.train.get_column("fingerprint")
    validation_fingerprints = validation.get_column("fingerprint")
    train = split.train[~np.isin(train_fingerprints, validation_fingerprints[:max_validation_size])]
    if 2 * len(train) >= len(split.train):
        return Split(train, validation)
    unseen_validation = validation[~np.isin(validation_fingerprints, train_fingerprints)]
    return Split(split.train, unseen_validation or validation)
