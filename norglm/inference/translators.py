"""Translates texts sentence by sentence, with a Hugging Face translation model or an endpoint."""

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from transformers import AutoModelForSeq2SeqLM, GenerationConfig

from norglm.errors import UserError
from norglm.inference.endpoint_client import Completion, EndpointClient
from norglm.inference.translator_config import TranslatorConfig
from norglm.io import files
from norglm.metrics.text import split_sentences
from norglm.models import attention, batching
from norglm.models.loading import ModelSource
from norglm.models.path_resolution import resolve_model_path

_MAX_SOURCE_TOKENS = 200  # Translation models are trained on sentences, and omit parts of longer inputs.
_ENDPOINT_MAX_NEW_TOKENS = 2048
_INHERITED_GENERATION_KEYS = ("decoder_start_token_id", "bos_token_id", "eos_token_id", "pad_token_id", "bad_words_ids")
_LETTER_PATTERN = re.compile(r"[^\W\d_]")


class Translation(NamedTuple):
    text: str
    failed_sentence_count: int
    """The number of sentences whose translation is empty or reached the token limit."""


class Translator:
    """Translates from `source_language` to `config.target`.

    Error messages use `key_prefix`, the recipe path of `config` with a trailing dot, and `source_key`, the recipe key
    of `source_language`.
    """

    def __init__(
        self,
        config: TranslatorConfig,
        source_language: str,
        device: torch.device,
        dtype: torch.dtype,
        *,
        key_prefix: str,
        source_key: str,
    ) -> None:
        self._backend: _EndpointTranslator | _Seq2SeqTranslator
        if config.endpoint.url:
            self._backend = _EndpointTranslator(config, source_language)
        else:
            self._backend = _Seq2SeqTranslator(config, source_language, device, dtype, key_prefix, source_key)
        generation_settings = config.model_dump(include={"target", "prefix", "beams"})
        self.fingerprint = files.hash_values(self._backend.model_fingerprint, source_language, generation_settings)

    def translate_texts(self, texts: Sequence[str]) -> list[Translation]:
        """Translate `texts`, preserving line breaks and sentences that contain no letter."""
        split_texts = [[split_sentences(line) for line in text.split("\n")] for text in texts]
        unique_sentences = dict.fromkeys(sentence for lines in split_texts for line in lines for sentence in line)
        sentences = list(filter(_LETTER_PATTERN.search, unique_sentences))
        completions = dict(
            zip(sentences, self._backend.translate_sentences(sentences) if sentences else [], strict=True)
        )
        return [_join_translations(lines, completions) for lines in split_texts]


def _join_translations(lines: list[list[str]], completions: dict[str, Completion]) -> Translation:
    translated_lines = []
    failed_sentence_count = 0
    for sentences in lines:
        translated_sentences = []
        for sentence in sentences:
            text, is_finished = completions.get(sentence, Completion(sentence, is_finished=True))
            translated_sentences.append(text.strip())
            failed_sentence_count += not (is_finished and text.strip())
        translated_lines.append(" ".join(filter(None, translated_sentences)))
    return Translation("\n".join(translated_lines), failed_sentence_count)


class _EndpointTranslator:
    def __init__(self, config: TranslatorConfig, source_language: str) -> None:
        self.model_fingerprint = config.model
        self._client = EndpointClient(config.endpoint, config.model)
        self._instruction = (
            config.prefix
            or f"Translate from {source_language} to {config.target}. Reply with the translation alone.\n\n"
        )

    def translate_sentences(self, sentences: list[str]) -> list[Completion]:
        return self._client.map_concurrently(self._translate_sentence, sentences)

    def _translate_sentence(self, sentence: str) -> Completion:
        return self._client.complete_prompt(self._instruction + sentence, _ENDPOINT_MAX_NEW_TOKENS)


class _Seq2SeqTranslator:
    def __init__(
        self,
        config: TranslatorConfig,
        source_language: str,
        device: torch.device,
        dtype: torch.dtype,
        key_prefix: str,
        source_key: str,
    ) -> None:
        model_key = f"{key_prefix}model"
        target_key = f"{key_prefix}target"
        self._source = ModelSource(resolve_model_path(config.model, model_key), model_key).pin_revision()
        self._device = device
        self._dtype = dtype
        self._beam_count = config.beams
        model_config = self._source.load_config()
        if not model_config.is_encoder_decoder:
            raise UserError(
                f"{model_key}: {config.model} is not an encoder-decoder model. "
                f"To translate with a chat model, set {key_prefix}endpoint.url=."
            )
        self._tokenizer = self._source.load_tokenizer()
        context_length = getattr(model_config, "max_position_embeddings", 3 * _MAX_SOURCE_TOKENS)
        self._max_source_tokens = min(_MAX_SOURCE_TOKENS, context_length // 3)

        self._prefix = config.prefix or ""
        self._forced_bos_token_id = None
        vocabulary = self._tokenizer.get_vocab()
        if hasattr(self._tokenizer, "src_lang"):  # NLLB, M2M-100 and mBART.
            _get_language_token_id(vocabulary, source_key, source_language, "{}", "__{}__")
            self._forced_bos_token_id = _get_language_token_id(vocabulary, target_key, config.target, "{}", "__{}__")
            self._tokenizer.src_lang = source_language
        elif not self._prefix and any(re.fullmatch(r">>\w+<<", token) for token in vocabulary):  # Multi-target OPUS-MT.
            _get_language_token_id(vocabulary, target_key, config.target, ">>{}<<")
            self._prefix = f">>{config.target}<< "
        elif not self._prefix and model_config.model_type in ("t5", "mt5"):
            raise UserError(
                f"{key_prefix}prefix is missing. {config.model} needs a task prefix, "
                "such as 'translate English to German: '."
            )
        self._source.download_weights()
        self.model_fingerprint = f"{self._source.compute_fingerprint()} {dtype}"

    def translate_sentences(self, sentences: list[str]) -> list[Completion]:
        segments_by_sentence = [self._encode_segments(sentence) for sentence in sentences]
        outputs = iter(self._translate_segments([segment for segments in segments_by_sentence for segment in segments]))
        translations = []
        for segments in segments_by_sentence:
            completions = [next(outputs) for _ in segments]
            text = " ".join(completion.text for completion in completions)
            translations.append(Completion(text, all(completion.is_finished for completion in completions)))
        return translations

    @torch.no_grad()
    def _translate_segments(self, segments: list[list[int]]) -> list[Completion]:
        completions = {}
        token_budget = batching.get_batch_token_budget(self._device) // self._beam_count
        for batch in batching.batch_by_token_budget(list(map(len, segments)), token_budget):
            sequences = [segments[index] for index in batch]  # The longest is first.
            inputs = batching.pad_batch(sequences, self._tokenizer.pad_token_id, self._device)
            with attention.disable_cudnn_attention():
                outputs = self._model.generate(**inputs, max_new_tokens=_compute_max_new_tokens(sequences[0]))
            for index, output in zip(batch, outputs, strict=True):
                # Each segment is truncated to its own limit, so that its translation does not depend on the batch.
                token_ids = output[1 : 1 + _compute_max_new_tokens(segments[index])].tolist()
                text = str(self._tokenizer.decode(token_ids, skip_special_tokens=True))
                completions[index] = Completion(text, is_finished=self._tokenizer.eos_token_id in token_ids)
        return [completions[index] for index in range(len(segments))]

    def _encode_segments(self, text: str) -> list[list[int]]:
        """Tokenize `text`, halving it recursively while it is too long, at a space where there is one."""
        encoding = self._tokenizer(self._prefix + text, split_special_tokens=not self._prefix, verbose=False)
        if len(encoding.input_ids) <= self._max_source_tokens or len(text) < 2:
            return [encoding.input_ids]
        space_positions = [match.start() for match in re.finditer(" ", text.rstrip()) if match.start()]
        middle = min(space_positions, key=lambda position: abs(2 * position - len(text)), default=len(text) // 2)
        return [*self._encode_segments(text[:middle]), *self._encode_segments(text[middle:].lstrip())]

    @functools.cached_property
    def _model(self) -> Any:
        model = self._source.load_model(AutoModelForSeq2SeqLM, dtype=self._dtype).to(self._device)
        inherited = {key: getattr(model.generation_config, key) for key in _INHERITED_GENERATION_KEYS}
        model.generation_config = GenerationConfig(
            **inherited, num_beams=self._beam_count, forced_bos_token_id=self._forced_bos_token_id
        )
        return model


def _compute_max_new_tokens(source_ids: list[int]) -> int:
    return 2 * len(source_ids) + 16


def _get_language_token_id(vocabulary: dict[str, int], key: str, language: str, *token_formats: str) -> int:
    """Reject an unsupported `language`, which would become the unknown token and select an arbitrary language."""
    for token_format in token_formats:
        if token_format == "{}" and "_" not in language:  # A bare code such as "no" would match an ordinary word.
            continue
        if (token := token_format.format(language)) in vocabulary:
            return vocabulary[token]
    raise UserError(f"{key}: the model has no language {language}. Bokmål is nob_Latn in NLLB, and nob in OPUS-MT.")
