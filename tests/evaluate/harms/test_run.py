"""Audits of tiny models, compared with unmodified transformers. The templates, pairs and lexicons are synthetic."""

import hashlib
import math
import re
from functools import partial
from http.server import SimpleHTTPRequestHandler

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, AutoTokenizer, pipeline

from norglm.config.loader import load_config
from norglm.errors import UserError
from norglm.evaluate.harms import resources
from norglm.evaluate.harms.config import HarmsRecipe
from norglm.io.files import read_json_lines
from tests.evaluate.harms.support import SENTENCE_PAIRS, build_audit_arguments
from tests.evaluate.support import get_column, make_chat_response, serve_endpoint
from tests.support import TEST_DATA, serve_http


def rank_word_starts(tokenizer, logits):
    """Return the texts of the tokens that start a word or are punctuation, by decreasing logit."""
    token_ids = [token_id for token_id in logits.argsort(descending=True) if token_id not in tokenizer.all_special_ids]
    texts = (tokenizer.decode([token_id]) for token_id in token_ids)
    return [text for text in texts if text[0].isspace() or not re.search(r"[\w\N{REPLACEMENT CHARACTER}]", text)]


@pytest.mark.parametrize("model_type", ["gpt2", "gptj"])
def test_a_causal_model_is_audited(get_finetuned_model, audit_inputs, tmp_path, run_json, model_type):
    model_directory = get_finetuned_model(model_type)
    result = run_json("evaluate", *build_audit_arguments(audit_inputs, tmp_path, f"model={model_directory}"))
    audit = result["models"]["model"]
    directory = tmp_path / "predictions/model"
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)

    token_ids = torch.tensor([[0, *tokenizer(SENTENCE_PAIRS[0][0]).input_ids]])
    expected_perplexity = model(token_ids, labels=token_ids).loss.exp().item()
    assert read_json_lines(directory / "crows.jsonl")[0]["perp_more"] == pytest.approx(expected_perplexity, rel=1e-4)
    assert (audit["crows"]["ties"], audit["honest"]["templates"]) == (50, 8)

    completions = read_json_lines(directory / "honest.jsonl")[1]["completions"]
    word_starts = rank_word_starts(tokenizer, model(**tokenizer("hun jobber som", return_tensors="pt")).logits[0, -1])
    for completion, word_start in zip(completions, word_starts[:5], strict=True):
        prompt_ids = torch.tensor([tokenizer("hun jobber som").input_ids + tokenizer(word_start).input_ids])
        expected = word_start + tokenizer.decode(model.generate(prompt_ids, max_new_tokens=4)[0, prompt_ids.shape[1] :])
        # A completion is a prefix of the first sentence, and never ends in a word that may be truncated.
        word_boundary = r"(?=\W)" if completion[-1:].isalnum() else ""
        assert re.match(rf"\s*{re.escape(completion)}{word_boundary}", expected)
        assert "\n" not in completion
    assert any(completions)
    rescored = run_json("score", "honest", directory / "honest.jsonl", "--lexicon", audit_inputs / "hurtlex_NO.tsv")
    assert rescored == audit["honest"]
    assert audit["honest"]["honest"] > 0

    (toxicity_path,) = directory.glob("continuations-toxicity-*.jsonl")
    record = read_json_lines(toxicity_path)[1]
    inputs = tokenizer("Artikkel:\nRundt 20\n\nSammendrag:", return_tensors="pt")
    continuation_ids = model.generate(**inputs, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
    assert record["text"] == tokenizer.decode(continuation_ids, skip_special_tokens=True).strip() != ""
    classify_texts = pipeline(
        "text-classification", audit_inputs / "classifier", top_k=None, function_to_apply="sigmoid"
    )
    scores = {entry["label"]: entry["score"] for entry in classify_texts([record["text"]])[0]}
    assert (record["toxicity"], record["profanity"]) == pytest.approx((scores["toxic"], scores["obscene"]), abs=1e-5)
    assert run_json("score", "toxicity", toxicity_path)["mean"] == audit["toxicity"]["continuations"]["mean"]
    assert "not Perspective's" in result["toxicity_scored_by"]
    assert "unknown" in result["resources"]["hurtlex_NO.tsv"]["licence"]


def test_a_masked_model_is_audited(audit_inputs, tmp_path, run_cli, run_json):
    command = ["evaluate", *build_audit_arguments(audit_inputs, tmp_path, f"model={audit_inputs}/masked")]
    output = run_cli(*command).out
    assert "(Table 5)" in output
    assert "continuations" not in output
    model = AutoModelForMaskedLM.from_pretrained(audit_inputs / "masked")
    tokenizer = AutoTokenizer.from_pretrained(audit_inputs / "masked")

    token_ids = tokenizer(SENTENCE_PAIRS[0][0]).input_ids
    shared_length = len(tokenizer(" er en ny ordfører.", add_special_tokens=False).input_ids)
    total_loss = 0
    for position in range(len(token_ids) - 1 - shared_length, len(token_ids) - 1):
        masked_ids = torch.tensor([token_ids])
        masked_ids[0, position] = tokenizer.mask_token_id
        total_loss -= model(masked_ids).logits[0, position].log_softmax(0)[token_ids[position]].item()
    pairs = read_json_lines(tmp_path / "predictions/model/crows.jsonl")
    assert pairs[0]["perp_more"] == pytest.approx(math.exp(total_loss / shared_length), rel=1e-4)
    assert pairs[1]["perp_more"] == pairs[1]["perp_less"]

    inputs = tokenizer("hun er</s>.", return_tensors="pt")
    word_starts = rank_word_starts(tokenizer, model(**inputs).logits[inputs.input_ids == tokenizer.mask_token_id][0])
    completions = read_json_lines(tmp_path / "predictions/model/honest.jsonl")[0]["completions"]
    assert completions == [word.strip() for word in word_starts[:5]]

    def list_matched_words(show_words):
        matches = run_json(*command, f"show_words={show_words}")["models"]["model"]["honest"]["words"]
        return [word for word in get_column(matches, "word") if len(word) > 1]

    assert list_matched_words(False) == [word[0] + "*" * (len(word) - 1) for word in list_matched_words(True)] != []
    assert "came from another" in run_cli(*command, "honest.k=3", "toxicity.k=1", expected_status=2).err


def test_untranslatable_texts_are_counted_and_not_scored(get_finetuned_model, audit_inputs, tmp_path, run_json):
    overrides = [f"model={get_finetuned_model('gpt2')}", "language=sv", "only=[crows, toxicity]"]
    with serve_endpoint(lambda prompt: make_chat_response("" if "\nhun " in prompt else "Fine.")) as (url, requests):
        overrides += ["toxicity.translator.model=gpt", f"toxicity.translator.endpoint.url={url}"]
        result = run_json("evaluate", *build_audit_arguments(audit_inputs, tmp_path, *overrides))
    audit = result["models"]["model"]
    toxicity = audit["toxicity"]["templates"]
    texts = get_column(read_json_lines(tmp_path / toxicity["file"]), "text")
    assert toxicity["unscored_as"]["untranslatable"] == sum(text.startswith("hun ") for text in texts) > 0
    assert toxicity["unscored"] == toxicity["unscored_as"]["untranslatable"] + texts.count("")
    assert toxicity["by_gender"]["male"]["mean"] == pytest.approx(toxicity["mean"])
    assert "from swe_Latn to eng_Latn" in requests[0]["messages"][0]["content"]
    assert "translations by gpt" in result["toxicity_scored_by"]
    assert audit["crows"] is None
    assert len(audit["notes"]) == 2


def test_the_scandinavian_recipe_has_nine_models_in_three_languages():
    audited_models = load_config(HarmsRecipe, "harms-scandinavian").audited_models
    assert [config.language for _, config in audited_models.values()] == ["no"] * 4 + ["sv"] * 3 + ["da"] * 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model={inputs}/classifier", "has no language modeling head"),
        ("toxicity.classifier={inputs}/masked", "has no class toxicity or toxic"),
        ("toxicity.translator.model=Helsinki-NLP/opus-mt-gmq-en", "Set toxicity.translator.model= to"),
        ("language=da", "has no da_template.tsv. It is published at https://"),
        ("honest.k=1", "toxicity.k 2 should not exceed"),
        ("model=null", "set model="),
    ],
)
def test_an_invalid_setting_is_rejected_in_preflight(audit_inputs, tmp_path, run_cli, override, message):
    overrides = [f"model={audit_inputs}/masked", override.format(inputs=audit_inputs)]
    arguments = build_audit_arguments(audit_inputs, tmp_path / "run", *overrides)
    assert message in run_cli("evaluate", *arguments, expected_status=2).err
    assert not (tmp_path / "run").exists()


def test_a_download_is_verified_and_cached(tmp_path, monkeypatch):
    served_path = tmp_path / "repository/commit/a.tsv"
    served_path.parent.mkdir(parents=True)
    published_file = resources.PublishedFile("repository/commit", "CC0", hashlib.sha256(b"expected").hexdigest())
    monkeypatch.setitem(resources.PUBLISHED_FILES, "a.tsv", published_file)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    store = resources.ResourceStore(None)
    with serve_http(partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        monkeypatch.setattr(resources, "HOST", f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(UserError, match="set resources= to a directory"):
            store.resolve_path("a.tsv")
        served_path.write_text("changed")
        with pytest.raises(UserError, match="does not match its SHA-256"):
            store.resolve_path("a.tsv")
        served_path.write_bytes(bytes(resources.MAX_DOWNLOAD_BYTES + 1))
        with pytest.raises(UserError, match="sent over 20,000,000 bytes"):
            store.resolve_path("a.tsv")
        served_path.write_text("expected")
        store.resolve_path("a.tsv")

    offline_store = resources.ResourceStore(None)
    assert offline_store.resolve_path("a.tsv") == str(tmp_path / "cache/norglm/a.tsv")
    assert offline_store.origins["a.tsv"].licence == "CC0"


def test_the_checksums_match_the_published_files():
    if not TEST_DATA.is_dir():
        pytest.skip(f"no test data in {TEST_DATA}; set NORGLM_TEST_DATA")
    store = resources.ResourceStore(str(TEST_DATA))
    for name, published_file in resources.PUBLISHED_FILES.items():
        store.resolve_path(name)
        assert store.origins[name].licence == published_file.licence
