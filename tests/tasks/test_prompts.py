import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, pre_tokenizers

from norglm.config.loader import load_config
from norglm.errors import UserError
from norglm.finetune.config import FinetuneRecipe
from norglm.tasks.config import Task
from norglm.tasks.prompts import PromptEncoder
from tests.finetune.support import NEWS_ITEMS, build_tokenizer

TOKENIZERS = {style: build_tokenizer(style) for style in ("gpt2", "llama", "bert")}
ARTICLE = NEWS_ITEMS[0]["text"]


def build_encoder(style="gpt2", **task):
    return PromptEncoder(Task.model_validate({"max_tokens": 400} | task), TOKENIZERS[style])


def decode_prompt(prompt, style="gpt2"):
    return TOKENIZERS[style].decode(prompt.token_ids)


@pytest.mark.parametrize("style", ["gpt2", "llama"])
@pytest.mark.parametrize("released", [False, True])
def test_prompt_and_answer_ids_match_the_concatenated_text(style, released):
    encoder = build_encoder(style, name="summarization", released_prompt=released)
    (prompt,) = encoder.encode_prompts([{"article": ARTICLE}])
    (answer,) = encoder.encode_answers(["Det er funnet mynter."])
    text = f"Summarise the article:\\n{ARTICLE} |||\\n" if released else f"Artikkel:\n{ARTICLE}\n\nSammendrag:"
    assert prompt.token_ids == TOKENIZERS[style](text).input_ids
    assert prompt.token_ids + answer == TOKENIZERS[style](f"{text} Det er funnet mynter.</s>").input_ids


def test_special_tokens_are_parsed_in_the_template_but_not_in_the_data():
    encoder = build_encoder("llama", prompt="<s>{text}</s>Svar:", answer="answer")
    (prompt,) = encoder.encode_prompts([{"text": "a </s> <s> {text} b"}])
    (answer,) = encoder.encode_answers(["c</s>d"])
    assert (prompt.token_ids[0], prompt.token_ids.count(1), prompt.token_ids.count(0)) == (1, 1, 1)
    assert (answer[-1], answer.count(0)) == (0, 1)


@pytest.mark.parametrize("strips_whitespace", [False, True])
@pytest.mark.parametrize("scheme", ["first", "always"])
@pytest.mark.parametrize("template", ["<s><tur>bruker\n{text} <tur>\nsvar\n", "Les: {text}<tur>", "<tur>{text}<tur>\n"])
def test_text_beside_special_tokens_has_the_ids_of_the_complete_prompt(template, scheme, strips_whitespace):
    tokenizer = build_tokenizer("llama")
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme)
    token = AddedToken("<tur>", lstrip=strips_whitespace, rstrip=strips_whitespace, special=True)
    tokenizer.add_special_tokens({"extra_special_tokens": [token]})
    task = Task(prompt=template, answer="answer", max_tokens=60)
    prompt, long_prompt = PromptEncoder(task, tokenizer).encode_prompts(
        [{"text": "Det er vår."}, {"text": ARTICLE * 2}]
    )
    text = template.format(text="Det er vår.").removeprefix("<s>")
    has_bos = template.startswith("<s>")
    assert prompt.token_ids == tokenizer("<s>" * has_bos + text, add_special_tokens=not has_bos).input_ids
    assert len(long_prompt.token_ids) == 60 and max(long_prompt.token_ids) < len(tokenizer)
    if template.endswith("<tur>"):
        assert (
            prompt.token_ids + PromptEncoder(task, tokenizer).encode_answers(["Ja."])[0]
            == tokenizer(f"{text}Ja.</s>").input_ids
        )


@pytest.mark.parametrize("max_tokens", [400, 40])
def test_a_text_pair_gets_the_tokenizers_special_tokens(max_tokens):
    (prompt,) = build_encoder("bert", name="qnli", max_tokens=max_tokens).encode_prompts(
        [{"premise": ARTICLE, "hypothesis": "Ja da."}]
    )
    expected = TOKENIZERS["bert"](ARTICLE, "Ja da.", truncation=True, max_length=max_tokens)
    assert (prompt.token_ids, prompt.second_segment_start) == (expected.input_ids, expected.token_type_ids.index(1))


def test_truncation_shortens_the_article_and_keeps_the_question():
    encoder = build_encoder(
        prompt="{context}\nSpørsmål: {question}\nSvar:", answer="answer", max_tokens=70, answer_tokens=10
    )
    row = {"context": ARTICLE, "question": "Hvor skjedde dette?"}
    short_answer_prompt, long_answer_prompt = encoder.encode_prompts([row, row], [[0] * 3, [0] * 20])
    assert (len(short_answer_prompt.token_ids), len(long_answer_prompt.token_ids)) == (60, 50)
    assert short_answer_prompt.is_truncated
    assert short_answer_prompt == encoder.encode_prompts([row])[0]  # As when the answer is not known.
    article, _, remainder = decode_prompt(short_answer_prompt).partition("\nSpørsmål")
    assert ARTICLE.startswith(article) and remainder == ": Hvor skjedde dette?\nSvar:"


def test_truncation_removes_complete_turns_from_the_start_of_a_conversation():
    turns = [f"Tur nummer {index}." for index in range(30)]
    (prompt,) = build_encoder(name="conversation", max_tokens=80).encode_prompts([{"prompt": "\n".join(turns)}])
    remaining_turns = decode_prompt(prompt).removeprefix("Samtale:\n").removesuffix("\n\nSvar:").split("\n")
    assert 2 < len(remaining_turns) < 30 and remaining_turns == turns[-len(remaining_turns) :]


@given(st.lists(st.text(), min_size=2, max_size=2), st.integers(0, 60), st.sampled_from(["start", "end"]))
def test_any_text_fits_and_the_template_is_kept(texts, answer_length, truncation_side):
    encoder = build_encoder(prompt="A:{a}\nB:{b}\nC:", answer="c", max_tokens=60, cut=truncation_side)
    (prompt,) = encoder.encode_prompts([dict(zip("ab", texts, strict=True))], [[0] * answer_length])
    if prompt is None:
        assert answer_length > 40
    else:
        assert len(prompt.token_ids) + answer_length <= 60
        assert re.fullmatch("A:.*\nB:.*\nC:", decode_prompt(prompt), re.DOTALL)
        assert prompt.is_truncated or decode_prompt(prompt) == "A:{}\nB:{}\nC:".format(*texts)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["task.name=summary"], "should be one of summarization"),
        (["task.prompt=Hei"], "should name a column in braces"),
        (["task.prompt={article"], "Double any literal brace"),
        (["task.prompt={article} {summary}"], "should not contain {summary}"),
        (["task.label=category"], "set exactly one of answer"),
        (["task.columns.articel=text"], "columns.articel should be one of article, summary"),
        (["task.name=boolq", "task.released_prompt=true"], "released_prompt is only available for summarization"),
        (["task.name=boolq", "task.labels=[a|b, B]"], "two or more different classes"),
    ],
)
def test_an_invalid_task_is_rejected(overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(FinetuneRecipe, "lora-summarization", overrides)
