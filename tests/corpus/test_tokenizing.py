import json
import random
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from norglm.corpus import filtering, tokenizing
from norglm.tokenizer import vocabulary
from tests.corpus.support import (
    PARAGRAPHS,
    SPLITS,
    decode_split,
    make_article,
    make_articles,
    read_manifest,
    read_retained_documents,
    read_test_data,
    write_jsonl,
)

NO_FILTERS = ("profile=none", "languages=null")


def test_every_document_is_in_one_split_and_duplicates_are_in_the_same_one(run_prepare, monkeypatch):
    monkeypatch.setattr(filtering, "_MAX_BATCH_CHARACTERS", 2000)
    write_jsonl("raw/news-copy.jsonl", make_articles(0, 100))
    run_prepare("validation_share=0.2", "dedup=none")
    train, validation = map(decode_split, SPLITS)
    assert sorted(train + validation) == sorted(map(make_article, [*range(200), *range(100)]))
    assert 30 < len(validation) < 90
    assert not set(train) & set(validation)
    run_prepare("validation_share=0.2", "dedup=none", "seed=1")
    assert len(set(decode_split("validation")) & set(validation)) < 20


def test_the_tokenizer_is_not_trained_on_validation_text(run_prepare):
    words = ["".join(random.Random(seed).choices("abcdefghijklmno", k=12)) for seed in range(40)]
    write_jsonl("words.jsonl", ({"text": word} for word in words))
    run_prepare("input=words.jsonl", "validation_share=0.5", "tokenizer.vocab_size=5000", *NO_FILTERS)
    trained_vocabulary = Tokenizer.from_file("data/tokenizer/tokenizer.json").get_vocab()
    assert {word for word in words if word in trained_vocabulary} == set(decode_split("train"))


def test_sampling_rates_balance_languages_up_to_the_maximum_rate():
    character_counts = {"nb": 10_000, "da": 1000, "nn": 200, "se": 10}
    assert tokenizing.compute_sampling_rates(character_counts, 1540) == pytest.approx(
        {"nb": 0.05, "da": 0.5, "nn": 2.5, "se": 4}
    )
    assert tokenizing.compute_sampling_rates({"nb": 500}, 10**9) == {"nb": 1}


def test_a_small_language_gets_its_share_of_the_vocabulary_and_its_own_shards(run_prepare):
    sami = [" ".join(random.Random(seed).sample(PARAGRAPHS["se"].split(), 24)) for seed in range(6)]
    write_jsonl("sami.jsonl", [{"text": text} for text in sami])
    stdout = run_prepare("input=[raw, sami.jsonl]", "tokenizer.sample_characters=4000", "tokenizer.vocab_size=500").out
    assert sorted(text for split in SPLITS for text in decode_split(split, pattern="sami/se")) == sorted(sami)
    tokenizer = Tokenizer.from_file("data/tokenizer/tokenizer.json")
    tokens_per_word = sum(len(tokenizer.encode(text)) for text in sami) / (6 * 24)
    assert read_manifest().tokens_per_word["se"] == pytest.approx(tokens_per_word, abs=0.001)
    assert tokens_per_word < 2.5 and f"{tokens_per_word:.2f} tokens per word" in stdout


def test_two_documents_are_enough_and_one_is_not(run_prepare):
    Path("lines.txt").write_text(f"{make_article(1, 3)}\n{make_article(2, 3)}\n")
    assert "text_unit=line" in run_prepare("input=lines.txt", expected_status=2).err
    assert "too little text for 900" in run_prepare("input=lines.txt", "text_unit=line", "tokenizer.vocab_size=900").out
    assert [len(decode_split(split)) for split in SPLITS] == [1, 1]


def read_document_token_ids():
    manifest = read_manifest()
    ids = np.concatenate([np.fromfile(path, manifest.dtype) for path in Path("data").glob("shards/**/*.tokens")])
    documents = np.split(ids, np.flatnonzero(ids == manifest.tokenizer.eos_id)[:-1] + 1)
    return sorted(document.tolist() for document in documents)


def test_a_pretrained_tokenizer_keeps_its_highest_id_and_does_not_truncate(run_prepare):
    tokenizer = Tokenizer(models.WordLevel({"[UNK]": 0, "[CLS]": 1, "[SEP]": 2, "og": 67_992}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", 2), ("[CLS]", 1))
    expected = sorted(tokenizer.encode(make_article(seed)).ids for seed in range(200))
    tokenizer.enable_truncation(16)
    tokenizer.save("pretrained.json")
    assert "of tokens are unknown" in run_prepare("tokenizer.path=pretrained.json").out
    assert (read_manifest().dtype, read_manifest().tokenizer.vocab_size) == ("<u4", 67_993)
    assert read_document_token_ids() == expected and any(67_992 in ids for ids in expected)


def test_a_unigram_tokenizer_encodes_the_eos_string_as_text(run_prepare):
    texts = ["a <eos> b<eos>", "<eos>", "b a"]
    tokenizer = Tokenizer(models.Unigram([("<eos>", 0.0), *((letter, -5.0) for letter in "▁ab<>eos")], unk_id=1))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(" ", "isolated")
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse()])
    tokenizer.add_special_tokens(["<eos>"])
    tokenizer.save("pretrained.json")
    write_jsonl("a.jsonl", [{"text": text} for text in texts])
    run_prepare("input=a.jsonl", "tokenizer.path=pretrained.json", "dedup=exact", *NO_FILTERS)
    assert sorted(decode_split("train") + decode_split("validation")) == sorted(texts)
    assert vocabulary.read_token_byte_lengths(Path("data/tokenizer")).tolist() == [0] + [1] * 8


def test_a_model_specific_tokenizer_class_is_used(run_prepare, corpus):
    """GPT-2 was published as a vocabulary and merges, so its class supplies the pre-tokenizer and the EOS token."""
    from transformers import AutoTokenizer

    Path("gpt2").mkdir()
    Tokenizer.from_file(str(corpus / "tokenizer" / "tokenizer.json")).model.save("gpt2")
    Path("gpt2/config.json").write_text(json.dumps({"model_type": "gpt2"}))
    run_prepare("tokenizer.path=gpt2")
    for hf_tokenizer in map(AutoTokenizer.from_pretrained, ["gpt2", "data/tokenizer"]):
        assert read_document_token_ids() == sorted(
            [*hf_tokenizer(make_article(seed)).input_ids, hf_tokenizer.eos_token_id] for seed in range(200)
        )


def test_an_unusable_tokenizer_is_rejected_before_anything_is_written(run_prepare):
    Tokenizer(models.WordLevel({"a": 0}, "a")).save("no-eos.json")
    assert "has no EOS token" in run_prepare("tokenizer.path=no-eos.json", expected_status=2).err
    assert "is not a Hugging Face tokenizer" in run_prepare("tokenizer.path=raw/news-0.jsonl", expected_status=2).err
    assert "./missing does not exist" in run_prepare("tokenizer.path=./missing", expected_status=2).err
    assert not Path("data").exists()


def test_real_reviews_round_trip_through_the_shards(run_prepare, reviews):
    run_prepare(
        f"input={reviews.replace('*', 'train-00')}", "tokenizer.vocab_size=2000", "tokenizer.sample_characters=1e6"
    )
    assert sorted(decode_split("train") + decode_split("validation")) == sorted(read_retained_documents().values())
    assert read_retained_documents().keys() <= {
        record["id"] for record in read_test_data("corpus/norec-train-00.jsonl.gz")
    }
