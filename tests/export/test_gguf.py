import copy
import gzip
import itertools
import json
import unicodedata
import weakref

import gguf
import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, PreTrainedTokenizerFast

from norglm import api
from norglm.errors import UserError
from norglm.export.gguf_file import CausalModel, write_gguf
from norglm.quickstart.sample import generate_news_item
from norglm.tasks.chat_template import install_chat_template
from norglm.tokenizer import llama_cpp, training
from norglm.tokenizer.encoding import DocumentEncoder
from tests import support
from tests.export.llama_cpp import assert_same_continuation, requires_llama_cpp, start_server

TOLERANCES = {"fp32": 0.01, "f16": 0.015, "bf16": 0.06, "q8_0": 0.15}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = YARN | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LINEAR = {"rope_type": "linear", "rope_theta": 500.0, "factor": 4.0}
UNUSUAL_TEXTS = [
    "Blåbær, «Ærlig talt» – 12 345,67 kr (1814)!\n\n  Sámi: čđŋšŧž\tÜber... it's WE'LL ﬁ ½ ² 😀 日本語 x\r\n",
    unicodedata.normalize("NFD", "Blåbær på én gård"),
    " a  b \xa0c\u2003 1 \n \n",
    "<|im_start|>user\nhei<|im_end|> <|endoftext|>",
]


@pytest.fixture
def tokenizer(corpus):
    return AutoTokenizer.from_pretrained(corpus / "tokenizer")


def build_model(tokenizer, model_type, **settings):
    """Return a model whose output depends strongly on each weight, and which generates only ASCII text."""
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "max_position_embeddings": 256}
    if model_type != "gpt2":
        sizes |= {"intermediate_size": 96, "num_key_value_heads": 2}
    settings = {"vocab_size": len(tokenizer), "bos_token_id": 0, "eos_token_id": 0} | sizes | settings
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings)).eval()
    for parameter in model.parameters():
        parameter.data += 0.15 * torch.randn_like(parameter)
    for token_id, row in enumerate(model.lm_head.weight.data):
        text = tokenizer.decode([token_id], skip_special_tokens=True)
        row *= bool(text) and text.isascii()
    return model


def save_model(directory, model, tokenizer, **options):
    model.save_pretrained(directory, **options)
    tokenizer.save_pretrained(directory)
    return directory


def encode_prompt(tokenizer):
    return tokenizer.encode(generate_news_item(0)["text"])[:100]


def read_tensor_types(path):
    return {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}


@requires_llama_cpp
@pytest.mark.parametrize(
    ("model_type", "precision", "settings"),
    [
        ("gpt2", "f16", {"n_inner": 80}),
        ("gpt2", "q8_0", {"tie_word_embeddings": False, "n_inner": 80}),
        ("llama", "f16", {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3}),
        ("llama", "bf16", {"tie_word_embeddings": True, "vocab_size": 448, "rope_parameters": LINEAR}),
        ("llama", "fp32", {"head_dim": 32, "rope_parameters": YARN | {"attention_factor": 1.3}}),
        ("qwen3", "f16", {"head_dim": 32, "tie_word_embeddings": True, "rope_parameters": YARN}),
        ("qwen3", "q8_0", {"head_dim": 16, "vocab_size": 448}),
    ],
)
def test_llama_cpp_generates_the_same_tokens(tmp_path, tokenizer, model_type, precision, settings):
    model = build_model(tokenizer, model_type, **copy.deepcopy(settings))
    directory = save_model(tmp_path / "model", model, tokenizer, max_shard_size=100_000)
    path = api.export(directory, tmp_path / "model.gguf", format="gguf", precision=precision)
    tensor_types = read_tensor_types(path)
    assert tensor_types["token_embd.weight"] == precision.upper().replace("FP", "F")
    assert ("output.weight" not in tensor_types) == model.config.tie_word_embeddings
    with start_server(path) as server:
        assert_same_continuation(server, model, encode_prompt(tokenizer), TOLERANCES[precision])


@requires_llama_cpp
@pytest.mark.parametrize(
    ("model_type", "options"),
    [
        ("gpt2", {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True, "trainable_token_indices": [70, 71]}),
        ("llama", {"target_modules": ["q_proj", "k_proj"], "use_dora": True, "modules_to_save": ["lm_head"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
def test_an_adapter_is_merged(tmp_path, tokenizer, model_type, options):
    model = build_model(tokenizer, model_type, tie_word_embeddings=True)
    base_directory = save_model(tmp_path / "base", model, tokenizer)
    model = get_peft_model(model, LoraConfig(task_type="CAUSAL_LM", **options)).eval()
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.data = 1.2 * parameter.data + 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    with pytest.raises(UserError, match="--base-model"):
        api.export(tmp_path / "adapter", tmp_path / "model.gguf")
    path = api.export(tmp_path / "adapter", tmp_path / "model.gguf", base_model=base_directory)
    with start_server(path) as server:
        assert_same_continuation(server, model, encode_prompt(tokenizer), TOLERANCES["f16"])


@requires_llama_cpp
@pytest.mark.parametrize("name", llama_cpp.SPLIT_PATTERNS)
def test_each_pre_tokenizer_gives_the_same_token_ids(tmp_path, name):
    # Merges that were trained without splitting make the ids depend on every split.
    backend = training.train_bpe(UNUSUAL_TEXTS, 500)
    backend.pre_tokenizer = training.build_pre_tokenizer(*llama_cpp.SPLIT_PATTERNS[name])
    backend.model.ignore_merges = name == "llama-bpe"
    backend.post_processor = processors.TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>")
    tokenizer.add_tokens(["talt»"])
    directory = save_model(tmp_path / "model", build_model(tokenizer, "gpt2", num_hidden_layers=1), tokenizer)
    path = api.export(directory, tmp_path / "model.gguf")
    assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == name
    with start_server(path) as server:
        assert list(map(server.encode_text, UNUSUAL_TEXTS)) == tokenizer(UNUSUAL_TEXTS).input_ids


@requires_llama_cpp
def test_an_nfc_normalizer_gives_the_same_ids_only_for_nfc_text(tmp_path, tokenizer):
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    directory = save_model(tmp_path / "model", build_model(tokenizer, "gpt2", num_hidden_layers=1), tokenizer)
    with start_server(api.export(directory, tmp_path / "model.gguf")) as server:
        for text in UNUSUAL_TEXTS:
            assert server.encode_text(unicodedata.normalize("NFC", text)) == tokenizer.encode(text)
            assert (server.encode_text(text) == tokenizer.encode(text)) == unicodedata.is_normalized("NFC", text)
            assert tokenizer.decode(server.encode_text(text)) == text


@requires_llama_cpp
def test_a_chat_model_has_its_template_and_stops_at_each_eos_token(tmp_path, corpus, tokenizer):
    install_chat_template(tokenizer)
    model = build_model(tokenizer, "qwen3", head_dim=16)
    model.generation_config.eos_token_id = [0, 1]  # llama.cpp does not recognize <|im_start|> by its name.
    path = api.export(save_model(tmp_path / "model", model, tokenizer), tmp_path / "model.gguf")
    turns = {"system": "Svar kort.", "user": "Hei, «du»!\n", "assistant": "Hei på deg."}
    messages = [{"role": role, "content": text} for role, text in [*turns.items(), ("user", "Takk")]]
    function = {"name": "vær", "description": "Været", "parameters": {"type": "object", "properties": {}}}
    with start_server(path) as server:
        for tools in (None, [{"type": "function", "function": function}]):
            expected = tokenizer.apply_chat_template(messages, tools, add_generation_prompt=True, tokenize=False)
            assert server.send_request("/apply-template", messages=messages, tools=tools or [])["prompt"] == expected
            assert server.encode_text(expected) == tokenizer.encode(expected)
        for token_id in (0, 1, 2):
            response = server.send_request("/completion", prompt="Hei", n_predict=3, logit_bias=[[token_id, 100]])
            assert (response["stop_type"], response["tokens_predicted"]) == ("eos", 1)

        # The corpus has the same ids, even for a word that would overflow the stack of std::regex.
        for text in [*UNUSUAL_TEXTS, "ab" * 50_000]:
            expected_ids, _ = DocumentEncoder(corpus / "tokenizer", 0).encode_documents([text])
            assert server.encode_text(text, parse_special=False) == expected_ids[:-1].tolist()


@pytest.mark.parametrize(
    ("attribute", "value", "reason"),
    [
        ("pre_tokenizer", training.build_pre_tokenizer(r" ?\p{L}{1,64}"), r"splits text with  \?\\p\{L\}\{1,64\}"),
        ("pre_tokenizer", pre_tokenizers.Metaspace(), "not byte-level BPE"),
        ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=True), '"add_prefix_space": true'),
        ("normalizer", normalizers.Sequence([normalizers.NFC(), normalizers.Lowercase()]), "normalizer Lowercase"),
        ("post_processor", processors.BertProcessing(("<|im_end|>", 2), ("<|im_start|>", 1)), r"\[2\] after it"),
        ("added_token", AddedToken("<x>", lstrip=True), "<x> sets lstrip"),
        ("added_token", AddedToken("<x>"), "only 401 embeddings"),
    ],
)
def test_an_inexact_tokenizer_is_rejected_with_the_reason(tmp_path, tokenizer, attribute, value, reason):
    if attribute == "added_token":
        tokenizer.add_tokens([value])
    else:
        setattr(tokenizer.backend_tokenizer, attribute, value)
    model = CausalModel("run", AutoConfig.for_model("gpt2", vocab_size=401), tokenizer, [0], read_weight=None)
    with pytest.raises(UserError, match=f"The tokenizer of run cannot be represented exactly in GGUF: .*{reason}"):
        write_gguf(model, tmp_path / "model.gguf")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [
        ("gptj", {}, "model_type is gptj"),
        ("gpt2", {"architectures": ["GPT2ForSequenceClassification"]}, "classifier"),
        ("gpt2", {"activation_function": "relu"}, "activation_function is relu"),
        ("qwen3", {"use_sliding_window": True}, "sliding_window is 4096"),
        ("llama", {"rope_parameters": LINEAR | {"rope_type": "dynamic"}}, "rope_type is dynamic"),
        ("llama", {"rope_parameters": YARN | {"beta_fast": 16.0}}, "beta_fast=16"),
    ],
)
def test_an_unsupported_model_is_rejected_with_the_reason(tmp_path, model_type, settings, reason):
    model = CausalModel("run", AutoConfig.for_model(model_type, **settings), None, [0], read_weight=None)
    with pytest.raises(UserError, match=f"run cannot be exported as GGUF: .*{reason}"):
        write_gguf(model, tmp_path / "model.gguf")


def test_one_tensor_is_in_memory_at_a_time(tmp_path, tokenizer):
    model = build_model(tokenizer, "gpt2")
    references = []

    def read_weight(name):
        assert not any(reference() is not None for reference in references)
        weight = model.get_parameter(name).detach().clone()
        references.append(weakref.ref(weight))
        return weight

    write_gguf(CausalModel("run", model.config, tokenizer, [0], read_weight), tmp_path / "model.gguf", "fp32")
    assert len(references) == len(list(model.parameters()))


def test_invalid_input_leaves_no_file(run_cli, tmp_path, tokenizer):
    model = build_model(tokenizer, "gpt2")
    model.transformer.h[1].mlp.c_fc.weight.data[0, 0] = 1e5
    tokenizer.backend_tokenizer.normalizer = normalizers.NFC()
    directory = save_model(tmp_path / "model", model, tokenizer)
    path = tmp_path / "out/model.gguf"

    def get_error(*options):
        return run_cli("export", directory, *options, expected_status=2).err

    assert "blk.1.ffn_up.weight has values that are not finite in F16" in get_error("--out", path)
    assert "needs --out FILE.gguf" in get_error("--format", "gguf", "--out", path.parent)
    assert "needs --format gguf" in get_error("--precision", "q8_0", "--out", path.parent)
    assert "is a model" in get_error("--step", 1, "--out", path)
    assert not list(path.parent.iterdir())
    assert "NFC" in run_cli("export", directory, "--out", path, "--precision", "bf16").err
    assert "exists" in get_error("--out", path)

    path.unlink()
    (directory / "model.safetensors").write_bytes(b"truncated")
    assert "cannot be opened" in get_error("--out", path)
    (directory / "model.safetensors").unlink()
    assert "has no weights for transformer.wte.weight" in get_error("--out", path)
    torch.save(model.transformer.state_dict(), directory / "pytorch_model.bin")
    assert read_tensor_types(api.export(directory, path, precision="q8_0"))["blk.0.attn_qkv.weight"] == "Q8_0"


@pytest.mark.slow
@requires_llama_cpp
@pytest.mark.parametrize("recipe", ["norgpt-tiny", "norllama-tiny", "norqwen-tiny"])
def test_a_pretrained_run_generates_the_same_tokens(run_cli, tmp_path, corpus, tokenizer, recipe):
    overrides = ["train.steps=30", "train.batch_size=4", "architecture.context=64", "precision=fp32"]
    api.pretrain(recipe, *overrides, "validation.batches=1", data=corpus, out=tmp_path / "run")
    run_cli("export", tmp_path / "run", "--format", "gguf", "--out", tmp_path / "model.gguf")
    model = AutoModelForCausalLM.from_pretrained(tmp_path / "run/model")
    with start_server(tmp_path / "model.gguf") as server:
        assert_same_continuation(server, model, encode_prompt(tokenizer)[:20], TOLERANCES["f16"])


def read_real_documents(count):
    with gzip.open(support.TEST_DATA / "corpus/norec-train-00.jsonl.gz") as lines:
        return [json.loads(line)["text"] for line in itertools.islice(lines, count)]


@pytest.mark.slow
@requires_llama_cpp
def test_a_new_tokenizer_gives_the_same_ids_on_real_documents(tmp_path, reviews):
    documents = read_real_documents(1000)
    assert len(documents) == 1000
    training.train_tokenizer(documents[::4], 8000, tmp_path / "tokenizer")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "tokenizer")
    directory = save_model(tmp_path / "model", build_model(tokenizer, "llama"), tokenizer)
    with start_server(api.export(directory, tmp_path / "model.gguf")) as server:
        assert list(map(server.encode_text, documents)) == tokenizer(documents).input_ids


@pytest.mark.full
@requires_llama_cpp
@pytest.mark.parametrize("model_id", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"])
def test_a_hub_model_has_the_same_ids_and_greedy_continuation(tmp_path, reviews, model_id):
    directory = support.download_hub_model(model_id)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    model = AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)
    documents = read_real_documents(1000)
    with start_server(api.export(directory, tmp_path / "model.gguf", precision="f16")) as server:
        assert list(map(server.encode_text, documents)) == tokenizer(documents).input_ids
        assert_same_continuation(server, model, tokenizer.encode("The capital of Norway is Oslo, which"), 0.03)
