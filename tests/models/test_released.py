"""Tiny models in the formats of those that NorGLM's authors released."""

import json

import pytest
import sentencepiece
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer, LlamaConfig

from norglm.evaluate.config import EntailmentConfig
from norglm.evaluate.scorers.entailment import EntailmentScorer
from norglm.models import released
from norglm.models.loading import ModelSource
from tests.evaluate.support import build_small_arguments, evaluate_arguments, read_run_predictions
from tests.finetune.support import NEWS_ITEMS, write_rows


@pytest.mark.parametrize("model_type", ["bpe", "unigram"])
def test_tokenizer_model_alone_gives_the_ids_of_sentencepiece(tmp_path, model_type):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(item["text"] for item in NEWS_ITEMS),
        model_prefix=str(tmp_path / "tokenizer"),
        model_type=model_type,
        vocab_size=200,
        num_threads=1,
        minloglevel=2,
    )
    tokenizer_config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "add_eos_token": False}
    tokenizer_config |= {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    LlamaConfig(vocab_size=200).save_pretrained(tmp_path)
    text = f"{NEWS_ITEMS[0]['summary']}\n\n{NEWS_ITEMS[1]['summary']}\nSvar"
    expected = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model")).encode(text, add_bos=True)
    tokenizer = ModelSource(str(tmp_path)).load_tokenizer()
    assert tokenizer(text).input_ids == expected
    tokenizer.save_pretrained(tmp_path / "export")
    LlamaConfig(vocab_size=200).save_pretrained(tmp_path / "export")
    assert AutoTokenizer.from_pretrained(tmp_path / "export")(text).input_ids == expected


@pytest.mark.parametrize(
    ("location", "configured_base", "expected"),
    [
        ("copy", "NorGLM-369M/NorGLM-369M", "NorGLM/NorGPT-369M"),
        ("copy", "NorLlama_3B_HF", "NorGLM/NorLlama-3B"),
        ("NorGLM/NorGPT-3B-continue-conversation-peft", "/gone", "NorGLM/NorGPT-3B-continue"),
        ("lab/NorGPT-3B-conversation-peft", "lab/base", "lab/base"),
    ],
)
def test_released_adapter_names_resolve_to_hub_ids(location, configured_base, expected):
    assert released.get_base_id(location, configured_base) == expected


def test_released_prompt_does_not_double_speaker_labels(get_base_model, tmp_path):
    records = [{"prompt": prompt, "answer": "Ja."} for prompt in ("Hei", "Human: Hei", "Human: Hei Robot:")]
    data = write_rows(tmp_path / "chats.jsonl", records)
    overrides = ["only=conversation", f"data={data}", "tasks.conversation.released_prompt=true"]
    evaluate_arguments(build_small_arguments(get_base_model("gpt2"), tmp_path, *overrides))
    first, *others = (record["log_likelihood"] for record in read_run_predictions(tmp_path / "run", "conversation"))
    assert others == pytest.approx([first, first], abs=1e-4)


def test_released_entailment_model_needs_no_label(get_base_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = AutoModelForSequenceClassification.from_pretrained(get_base_model("bert"), num_labels=3)
    model.classifier.bias.data = torch.tensor([0.0, 100.0, 0.0])
    model.save_pretrained("NorGLM/Entailment")
    AutoTokenizer.from_pretrained(get_base_model("bert")).save_pretrained("NorGLM/Entailment")
    scorer = EntailmentScorer("entailment.model", EntailmentConfig(model="NorGLM/Entailment"), torch.device("cpu"))
    assert scorer.score_pairs([("Det snør.", "Det er vinter.")]) == [{"entailment": 100, "paper_entailment": 100}]
