from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from norglm.errors import UserError
from norglm.io.schemas import Shard
from norglm.shards import store
from norglm.shards.mixture import DataMixture, MixturePhase, MixtureWeightsConfig

# The token ids identify the stream. With a sequence length of 4, the streams have 50, 25 and 10 sequences.
TOKEN_IDS = {("web", "nb"): range(201), ("news", "nb"): range(300, 401), ("news", "nn"): range(500, 541)}


@pytest.fixture
def create_mixture(tmp_path):
    shards = [Shard(name="a", split="train", source=source, lang=lang) for source, lang in TOKEN_IDS]
    for shard, ids in zip(shards, TOKEN_IDS.values(), strict=True):
        with store.open_shard_writer(tmp_path, shard, 1000) as append:
            append(np.array(ids, np.uint32), np.array([len(ids)]))
    manifest = SimpleNamespace(shards=shards, dtype="<u2", by_source={})

    def create_from_phases(*phases, seed=0):
        mixture_phases = [
            MixturePhase("weights", first_sample, MixtureWeightsConfig(**weights))
            for first_sample, weights in phases or [(0, {})]
        ]
        return DataMixture(tmp_path, manifest, mixture_phases, 4, seed)

    return create_from_phases


def read_first_tokens(mixture, sample_indices):
    return mixture.read_sequences(sample_indices)[:, 0].tolist()


def test_each_epoch_and_seed_reads_every_sequence_once_in_a_new_order(create_mixture):
    orders = [
        read_first_tokens(create_mixture(seed=seed), range(first_sample, first_sample + 85))
        for seed, first_sample in [(0, 0), (0, 85), (1, 0)]
    ]
    assert all(sorted(order) == [start for ids in TOKEN_IDS.values() for start in ids[:-1:4]] for order in orders)
    web_orders = [range(50), *([start for start in order if start < 300] for order in orders)]
    assert np.abs(np.corrcoef(web_orders) - np.eye(4)).max() < 0.4


def test_weights_apply_to_every_batch_and_to_all_sequences_equally(create_mixture):
    mixture = create_mixture((0, {"sources": {"web": 0.5}, "languages": {"nn": 3}}))
    first_tokens = read_first_tokens(mixture, range(160))
    assert Counter(first_tokens) == {
        start: repeat_count
        for ids, repeat_count in zip(TOKEN_IDS.values(), (1, 2, 6), strict=True)
        for start in ids[:-1:4]
    }
    assert {
        sum(start >= 500 for start in first_tokens[first_sample : first_sample + 16]) for first_sample in range(144)
    } <= {5, 6, 7}
    assert mixture.compute_epochs(160) == pytest.approx({"web": 200 / 201, "news": (200 + 240) / 142})


def test_a_new_phase_changes_the_weights_and_keeps_the_stream_positions(create_mixture):
    mixture = create_mixture(
        (0, {}), (17, {"sources": {"news": 0}}), (47, {"sources": {"news": 1}, "other_sources": 0})
    )
    first_tokens = read_first_tokens(mixture, range(75))
    assert first_tokens[:17] == read_first_tokens(create_mixture(), range(17))
    assert max(first_tokens[17:47]) < 300 <= min(first_tokens[47:])
    assert len(set(first_tokens)) == 75


def test_a_late_sample_is_read_without_the_preceding_ones(create_mixture):
    first_sample = 85 * 10**15
    assert len(set(read_first_tokens(create_mixture(), range(first_sample, first_sample + 85)))) == 85


def test_the_order_is_stable_across_releases(create_mixture):
    """Stored runs depend on this order to resume."""
    assert read_first_tokens(create_mixture(), range(6)) == [120, 12, 160, 308, 60, 36]


def test_with_seed_matches_a_new_mixture_and_leaves_the_original_unchanged(create_mixture):
    original = create_mixture(seed=0)
    assert read_first_tokens(original.with_seed(1), range(85)) == read_first_tokens(create_mixture(seed=1), range(85))
    assert read_first_tokens(original, range(85)) == read_first_tokens(create_mixture(seed=0), range(85))


def test_unknown_names_and_all_zero_weights_are_rejected(create_mixture):
    with pytest.raises(UserError, match=r"weights\.sources\.nyheter: the corpus has only news, web"):
        create_mixture((0, {"sources": {"nyheter": 2}}))
    with pytest.raises(UserError, match="leave no training text"):
        create_mixture((0, {}), (5, {"other_sources": 0}))


def test_sources_and_upweighted_languages_over_the_epoch_limit_are_found(create_mixture):
    assert create_mixture().find_repeated_sources(4 * 85, 4) == {}
    assert create_mixture().find_repeated_sources(5 * 85, 4) == pytest.approx({"web": 1000 / 201, "news": 700 / 142})
    mixture = create_mixture((0, {"languages": {"nn": 5}}))
    assert mixture.find_repeated_sources(125, 4) == pytest.approx({"news/nn": 200 / 41})
