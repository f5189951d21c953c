import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from norglm.tokenizer import training, vocabulary
from norglm.tokenizer.encoding import DocumentEncoder


@pytest.fixture(scope="module")
def tokenizers(corpus):
    directory = corpus / "tokenizer"
    return (
        AutoTokenizer.from_pretrained(directory),
        DocumentEncoder(directory, vocabulary.read_tokenizer_info(directory).eos_id),
        vocabulary.read_token_byte_lengths(directory),
    )


@given(st.text(st.characters(codec="utf-8") | st.sampled_from(list(" \n\tæøåčđŋ1.'"))))
@example(" hei , du  !\r\n<|endoftext|>it 's\x00")
@example("<|im_start|>user\nhei<|im_end|>")
@example("Bla\u030abær")
@example("a" * 1000 + " " * 1000)
def test_any_text_round_trips_with_the_same_ids_as_transformers(tokenizers, text):
    hf_tokenizer, encoder, byte_lengths = tokenizers
    (*ids, last_token_id), lengths = encoder.encode_documents([text])
    assert (last_token_id, lengths.tolist()) == (hf_tokenizer.eos_token_id, [len(ids) + 1])
    assert hf_tokenizer.decode(ids) == text
    assert ids == hf_tokenizer(text, split_special_tokens=True).input_ids
    assert byte_lengths[[*ids, last_token_id]].sum() == len(text.encode())


@pytest.mark.parametrize("unit", ["ab", "-=", " \t", " \n"])
def test_training_splits_long_words(tmp_path, unit):
    training.train_tokenizer([unit * 20_000], 300, tmp_path / "tokenizer")
    assert 64 <= vocabulary.read_token_byte_lengths(tmp_path / "tokenizer").max() <= 66


def test_chat_tokens_are_reserved(tokenizers):
    hf_tokenizer, _, byte_lengths = tokenizers
    assert hf_tokenizer("".join(vocabulary.CHAT_TOKENS)).input_ids == [1, 2]
    assert byte_lengths[:3].tolist() == [0, 0, 0]
