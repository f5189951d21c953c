import json
import shutil

import pytest
import torch
from transformers import AutoModel, AutoTokenizer, BertConfig, BertForPreTraining

from norglm.inference.text_encoder import TextEncoder
from norglm.models.loading import ModelSource, RemoteCodeError

CPU = torch.device("cpu")


@pytest.mark.parametrize("model_type", ["bert", "xlm-roberta", "gpt2"])
def test_mean_pooling_excludes_padding(get_base_model, model_type):
    texts = ["Ja", "Kommunestyret i Bodø vedtok mandag å bygge en ny skole.", "ord " * 400]
    directory = get_base_model(model_type)
    model = AutoModel.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    max_length = min(tokenizer.model_max_length, 160)
    encodings = [tokenizer(text, truncation=True, max_length=max_length, return_tensors="pt") for text in texts]
    reference, *embeddings = (model(**encoding).last_hidden_state[0].mean(0) for encoding in encodings)
    expected = [torch.cosine_similarity(reference, embedding, 0).item() for embedding in embeddings]
    (actual,) = TextEncoder(ModelSource(str(directory)), CPU).similarities(texts[:1], [[*texts[1:], ""]])
    assert actual == pytest.approx([*expected, 0], abs=1e-5)


def test_norbert_loads_in_its_published_format(tmp_path):
    """It has a config in Google's format, a cased vocab.txt with no tokenizer config, and pickled weights."""
    tokens = "[PAD] [UNK] [CLS] [SEP] [MASK] får far Får Bodø".split()
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    sizes |= {"hidden_act": "gelu", "max_position_embeddings": 512, "type_vocab_size": 2, "vocab_size": len(tokens) + 3}
    (tmp_path / "config.json").write_text(json.dumps(sizes))
    (tmp_path / "vocab.txt").write_text("\n".join(tokens))
    model = BertForPreTraining(BertConfig(**sizes)).eval()
    torch.save(model.state_dict(), tmp_path / "pytorch_model.bin")
    expected = model.bert(torch.tensor([[2, 8, 7, 5, 6, 3]])).last_hidden_state[0].mean(0)
    (actual,) = TextEncoder(ModelSource(str(tmp_path)), CPU).embed_texts(["Bodø Får får far"])
    torch.testing.assert_close(actual, expected / expected.norm())


def test_remote_code_runs_only_when_allowed(get_base_model, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    directory = shutil.copytree(get_base_model("bert"), tmp_path / "model")
    marker_path = tmp_path / "executed"
    (directory / "custom.py").write_text(
        f"from transformers import BertConfig, BertModel\nopen({str(marker_path)!r}, 'w').close()\n"
        "class Config(BertConfig):\n    model_type = 'custom'\nclass Model(BertModel):\n    config_class = Config\n"
    )
    overrides = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config", "AutoModel": "custom.Model"}}
    (directory / "config.json").write_text(json.dumps(json.loads((directory / "config.json").read_text()) | overrides))
    with pytest.raises(RemoteCodeError):
        TextEncoder(ModelSource(str(directory)), CPU)
    assert not marker_path.exists()
    actual = TextEncoder(ModelSource(str(directory), allows_remote_code=True), CPU).embed_texts(["Hei"])
    assert marker_path.exists()
    assert actual.equal(TextEncoder(ModelSource(str(get_base_model("bert"))), CPU).embed_texts(["Hei"]))
