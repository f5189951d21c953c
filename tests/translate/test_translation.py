"""`norglm translate`. The NLLB and OPUS-MT models here are tiny and random, in their publishers' formats."""

import json

import pytest
import sentencepiece
import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoTokenizer, MarianTokenizer, NllbTokenizer

from norglm.distributed import resumable_map
from norglm.io.files import read_json_lines
from tests import support
from tests.evaluate.support import make_chat_response, serve_endpoint
from tests.finetune.support import NEWS_ITEMS, write_rows

MODEL_SETTINGS = {
    "d_model": 16,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_ffn_dim": 16,
    "decoder_ffn_dim": 16,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "max_position_embeddings": 150,
    "init_std": 1.0,
    "forced_eos_token_id": None,
}
TEXTS = [item["text"] for item in NEWS_ITEMS]


def build_marian_tokenizer(directory):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix=directory / "pieces", vocab_size=200, minloglevel=2
    )
    pieces = [line.split("\t")[0] for line in (directory / "pieces.vocab").read_text().splitlines()]
    vocabulary = {token: token_id for token_id, token in enumerate([*pieces, ">>nob<<", ">>swe<<", "<pad>"])}
    (directory / "vocab.json").write_text(json.dumps(vocabulary))
    model_path = str(directory / "pieces.model")
    return MarianTokenizer(model_path, model_path, str(directory / "vocab.json"))


def build_nllb_tokenizer():
    characters = sorted({character for text in TEXTS for character in text if character.strip()})
    tokens = ["<s>", "<pad>", "</s>", "<unk>", "▁", *characters]
    return NllbTokenizer({token: token_id for token_id, token in enumerate(tokens)}, [])


def save_translation_model(directory, model_type):
    directory.mkdir()
    tokenizer = build_marian_tokenizer(directory) if model_type == "marian" else build_nllb_tokenizer()
    config = AutoConfig.for_model(
        model_type,
        **MODEL_SETTINGS,
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        decoder_start_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    model = AutoModelForSeq2SeqLM.from_config(config)
    # Scaled down so that the model generates visible tokens.
    invisible_token_ids = tokenizer.convert_tokens_to_ids(["▁"]) + tokenizer.all_special_ids
    model.get_input_embeddings().weight.data[invisible_token_ids] *= 0.3
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def test_selected_columns_are_translated_by_sentence_and_the_run_resumes(tmp_path, run_cli, monkeypatch):
    def build_response(prompt):
        return make_chat_response(prompt.rpartition("\n")[2].upper().replace("LOST.", ""))

    monkeypatch.setattr(resumable_map, "DEFAULT_BATCH_SIZE", 2)
    directory = tmp_path / "data"
    directory.mkdir()
    turns = ["Hi.", {"a": "Lost."}]
    records = [
        {"id": index, "Text": f"Mr. Smith came. It was {index}!\n\n1814", "turns": turns, "label": "yes"}
        for index in range(5)
    ]
    write_rows(directory / "train.jsonl", records)
    (directory / "test.csv").write_text("Tittel\ntext;turns;label\nNA;;007\n")

    with serve_endpoint(build_response) as (url, requests):
        command = ["translate", f"data={directory}", "columns=[text, turns]", f"out={tmp_path}/run"]
        command += ["model=gpt", f"endpoint.url={url}", "target=Norwegian"]
        for saved_progress in ("row 1 ", "row 2 "):  # All of test.csv, and then the first batch of train.jsonl.
            error_output = run_cli(*command, "stop.after_hours=1e-9", expected_status=75).err
            assert saved_progress in error_output.rpartition("Saved")[2]
        assert "of other data or columns" in run_cli(*command, "target=Swedish", expected_status=2).err
        assert "5 sentences" in run_cli(*command).out

    prompts = [request["messages"][0]["content"] for request in requests]
    assert sum(prompt.endswith("\nIt was 0!") for prompt in prompts) == 1
    assert all("to Norwegian." in prompt for prompt in prompts)
    assert read_json_lines(tmp_path / "run/translated/train.jsonl")[4] == {
        "id": 4,
        "Text": "MR. SMITH CAME. IT WAS 4!\n\n1814",
        "turns": ["HI.", {"a": ""}],
        "label": "yes",
        "failed_sentences": 1,
    }
    assert read_json_lines(tmp_path / "run/translated/test.jsonl") == [
        {"text": "NA", "turns": "", "label": "007", "failed_sentences": 0}
    ]


@pytest.mark.parametrize(("model_type", "target"), [("m2m_100", "nob_Latn"), ("marian", "nob")])
def test_language_tokens_follow_the_models_convention(tmp_path, run_cli, model_type, target):
    directory = save_translation_model(tmp_path / "model", model_type)
    texts = ["Det er ny rekord.", "Flere veier er stengt i Bodø."]
    data = write_rows(tmp_path / "a.jsonl", [{"text": text} for text in (*texts, "ord " * 100)])
    command = ["translate", f"model={directory}", f"data={data}", "columns=text", f"out={tmp_path}/run"]
    command += ["source=dan_Latn", "beams=1", "precision=fp32"]
    assert "target: the model has no language no." in run_cli(*command, "target=no", expected_status=2).err
    assert "has no column tekst" in run_cli(*command, "columns=tekst", expected_status=2).err
    run_cli(*command, f"target={target}")

    is_nllb = model_type == "m2m_100"
    model = AutoModelForSeq2SeqLM.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory, **({"src_lang": "dan_Latn"} if is_nllb else {}))
    forced_bos_token_id = tokenizer.convert_tokens_to_ids(target) if is_nllb else None
    *short_records, long_record = read_json_lines(tmp_path / "run/translated/a.jsonl")
    for text, record in zip(texts, short_records, strict=True):
        inputs = tokenizer(text if is_nllb else f">>nob<< {text}", return_tensors="pt")
        max_new_tokens = 2 * inputs.input_ids.shape[1] + 16
        (token_ids,) = model.generate(**inputs, forced_bos_token_id=forced_bos_token_id, max_new_tokens=max_new_tokens)
        assert record["text"] == tokenizer.decode(token_ids, skip_special_tokens=True).strip() != ""
    assert len(long_record["text"]) > len(short_records[-1]["text"])


@pytest.mark.slow
def test_t5_translates(tmp_path):
    data = write_rows(tmp_path / "a.jsonl", [{"text": "The house is small. The book is good."}])
    overrides = [f"model={support.require_hub_model('google-t5/t5-small')}", "prefix=translate English to German: "]
    overrides += [f"data={data}", "columns=text", f"out={tmp_path}/run"]
    support.run_command(support.build_command("translate", *overrides), env=support.ONLINE_ENVIRONMENT)
    assert read_json_lines(tmp_path / "run/translated/a.jsonl") == [
        {"text": "Das Haus ist klein. Das Buch ist gut.", "failed_sentences": 0}
    ]
