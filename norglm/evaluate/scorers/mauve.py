"""MAUVE: the similarity between the distributions of the predictions and the references."""

import functools
import os
import statistics
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from norglm.evaluate.config import MauveConfig
from norglm.evaluate.result import MauveScore
from norglm.inference.text_encoder import TextEncoder
from norglm.models.loading import ModelSource
from norglm.models.path_resolution import resolve_model_path

_MIN_SAMPLE_COUNT = 20  # MAUVE needs at least two clusters, and uses one cluster per ten samples.
_MAX_LENGTH = 512
_PAPER_MAX_LENGTH = 256
_STDERR_DESCRIPTOR = 2


class MauveScorer:
    """With `as_paper`, a text's embedding is the last token's hidden state, as in the NorGLM paper."""

    def __init__(
        self, key: str, featurizer: str, config: MauveConfig, device: torch.device, as_paper: bool = False
    ) -> None:
        self._featurizer = featurizer
        self._config = config
        self._device = device
        self._as_paper = as_paper
        self._source = ModelSource(resolve_model_path(featurizer, key), key).pin_revision()
        self._source.load_tokenizer()  # A broken featurizer must fail before the first prediction.
        self._source.download_weights()
        self.fingerprint = [self._source.compute_fingerprint(), config.seeds, config.samples, as_paper]

    def score_corpus(self, predictions: Sequence[str], references: Sequence[str]) -> MauveScore | None:
        """Return None if there are too few texts. Empty predictions are included, and form their own cluster."""
        if len(predictions) < _MIN_SAMPLE_COUNT:
            return None
        from mauve import compute_mauve  # It imports faiss and scikit-learn, which takes seconds.

        sample_count = max(self._config.samples, _MIN_SAMPLE_COUNT)
        indices = np.random.default_rng(0).permutation(len(predictions))[:sample_count]
        prediction_features = self._encoder.embed_texts([predictions[index] for index in indices]).numpy()
        reference_features = self._encoder.embed_texts([references[index] for index in indices]).numpy()
        with _suppress_faiss_warnings():
            scores = [
                100 * float(compute_mauve(reference_features, prediction_features, seed=seed).mauve)
                for seed in range(self._config.seeds)
            ]
        return MauveScore(
            featurizer=self._featurizer,
            mean=statistics.fmean(scores),
            spread=statistics.stdev(scores) if len(scores) > 1 else 0.0,
            seeds=len(scores),
            samples=len(indices),
        )

    @functools.cached_property
    def _encoder(self) -> TextEncoder:
        max_length = _PAPER_MAX_LENGTH if self._as_paper else _MAX_LENGTH
        return TextEncoder(self._source, self._device, max_length, use_last_token=self._as_paper)


@contextmanager
def _suppress_faiss_warnings() -> Iterator[None]:
    """Redirect stderr. faiss warns from C++ about fewer than 39 points per cluster, and MAUVE uses 20."""
    original_descriptor = os.dup(_STDERR_DESCRIPTOR)
    with Path(os.devnull).open("w") as devnull:
        os.dup2(devnull.fileno(), _STDERR_DESCRIPTOR)
    try:
        yield
    finally:
        os.dup2(original_descriptor, _STDERR_DESCRIPTOR)
        os.close(original_descriptor)
