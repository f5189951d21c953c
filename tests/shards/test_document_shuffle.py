import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from norglm.errors import UserError
from norglm.io.schemas import Shard
from norglm.shards import document_shuffle, store
from norglm.shards.mixture import DataMixture, MixturePhase, MixtureWeightsConfig


def create_mixture(directory, lengths_by_shard, sequence_length, seed=0):
    """Return a mixture of one stream whose token ids equal their stored positions."""
    shards = []
    for index, lengths in enumerate(lengths_by_shard):
        start = sum(shard.tokens for shard in shards)
        shards.append(Shard(name=f"part.{index}", split="train", source="web", lang="nb"))
        with store.open_shard_writer(directory, shards[-1], 2**20) as append_documents:
            append_documents(np.arange(start, start + sum(lengths), dtype=np.uint32), np.array(lengths))
    manifest = SimpleNamespace(shards=shards, dtype="<u4", by_source={})
    phases = [MixturePhase("weights", 0, MixtureWeightsConfig())]
    return DataMixture(directory, manifest, phases, sequence_length, seed, "documents")


@settings(max_examples=40)
@given(st.lists(st.lists(st.integers(1, 12), min_size=1, max_size=9), min_size=1, max_size=4), st.integers(1, 7))
def test_every_token_is_read_once_per_epoch_in_intact_documents(tmp_path_factory, lengths_by_shard, sequence_length):
    lengths_by_shard = [[8], *lengths_by_shard]  # At least one sequence.
    document_stops = np.cumsum(list(itertools.chain(*lengths_by_shard)))
    token_count = int(document_stops[-1])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(document_shuffle, "_DOCUMENTS_PER_BLOCK", 4)
        mixture = create_mixture(tmp_path_factory.mktemp("corpus"), lengths_by_shard, sequence_length)
        sequences = mixture.read_sequences(range(token_count))  # Exactly `sequence_length` epochs.

    assert (np.bincount(sequences[:, :-1].ravel()) == sequence_length).all()
    first_epoch = sequences[: -(-token_count // sequence_length), :-1]
    assert set(first_epoch.ravel()) == set(range(token_count))
    is_document_end = np.isin(sequences[:, :-1] + 1, document_stops)
    assert (np.diff(sequences)[~is_document_end] == 1).all()
    assert np.isin(sequences[:, 1:][is_document_end], [0, *document_stops]).all()


@pytest.mark.parametrize("document_counts", [[2500], [1] * 200], ids=["one shard", "one document per shard"])
def test_each_epoch_and_seed_has_new_neighbours_and_sequence_boundaries(tmp_path, document_counts):
    mixture = create_mixture(tmp_path, [[10] * count for count in document_counts], 25)
    sequence_count = 10 * sum(document_counts) // 25
    epochs = [
        mixture.with_seed(seed).read_sequences(range(epoch * sequence_count, (epoch + 1) * sequence_count))
        for seed, epoch in [(0, 0), (0, 1), (1, 0), (0, 10**15)]
    ]
    successors = [epoch[:, 1:].ravel()[np.argsort(epoch[:, :-1].ravel())][9::10] for epoch in epochs]
    for first, second in itertools.combinations(successors, 2):
        assert (first == second).mean() < 0.03
    for first, second in itertools.combinations(epochs, 2):
        assert len(np.intersect1d(first[:, 0], second[:, 0])) < 0.4 * sequence_count


def test_the_order_is_stable_across_releases_and_independent_of_earlier_reads(tmp_path):
    """Stored runs depend on this order to resume."""
    lengths_by_shard = [[3, 5, 2] * 700, [4] * 10]
    sequences = create_mixture(tmp_path, lengths_by_shard, 6).read_sequences(range(3000))
    assert sequences[[0, 2999]].tolist() == [
        [5695, 5696, 5697, 4110, 4111, 4112, 4478],
        [5918, 5919, 4413, 4414, 4415, 4416, 4417],
    ]
    odd_indices = range(2999, 0, -2)
    assert (create_mixture(tmp_path, lengths_by_shard, 6).read_sequences(odd_indices) == sequences[::-2]).all()


@pytest.mark.parametrize("offsets", [[0, 0, 0, 0], [0, 9, 4, 12], [1, 4, 8, 12]])
def test_corrupt_offsets_are_rejected(tmp_path, offsets):
    mixture = create_mixture(tmp_path, [[4, 4, 4]], 4)
    np.array(offsets, "<u8").tofile(next(tmp_path.rglob("*.offsets")))
    with pytest.raises(UserError, match=r"part\.0\.offsets is corrupt: its offsets should increase from 0 to 12"):
        mixture.read_sequences([0])
