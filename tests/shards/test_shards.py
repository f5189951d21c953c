import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from norglm.io.schemas import Shard
from norglm.shards import order, store


def create_stream(directory, shard_token_ids, vocab_size=1000):
    shards = []
    for index, ids in enumerate(shard_token_ids):
        shard = Shard(name=str(index), split="train", source="news", lang="nb")
        with store.open_shard_writer(directory, shard, vocab_size) as append:
            append(np.array(ids, np.uint32), np.array([len(ids)]))
        shards.append(shard)
    return store.TokenStream(directory, shards, store.get_token_dtype(vocab_size))


@pytest.mark.parametrize("vocab_size", [65_536, 65_537, 67_993])
def test_the_highest_token_id_round_trips(tmp_path, vocab_size):
    assert create_stream(tmp_path, [[0, vocab_size - 1]], vocab_size).read(0, 2).tolist() == [0, vocab_size - 1]


def test_reads_cross_shards_and_stop_at_the_end(tmp_path):
    stream = create_stream(tmp_path, [range(3), [], [3], range(4, 9)])
    for start in range(9):
        assert stream.read(start, 5).tolist() == list(range(start, min(start + 5, 9)))


@given(st.integers(1, 300), st.integers(0, 2**32 - 1), st.integers(0, 9))
def test_the_order_is_a_permutation(size, seed, epoch):
    assert sorted(order.permute_index(index, size, seed, epoch) for index in range(size)) == list(range(size))


def test_the_order_is_stable_across_releases():
    """Stored runs depend on this order to resume."""
    assert [order.permute_index(index, 12_000_000, 0, 0) for index in range(3)] == [8651352, 8133524, 7866135]


def test_validation_sequences_are_evenly_spaced_and_the_last_is_padded(tmp_path):
    stream = create_stream(tmp_path, [range(15)])
    assert order.read_validation_sequences(stream, 4, 2)[:, 0].tolist() == [0, 8]
    assert order.read_validation_sequences(stream, 4, 99)[-1].tolist() == [
        12,
        13,
        14,
        order.PADDING_ID,
        order.PADDING_ID,
    ]
