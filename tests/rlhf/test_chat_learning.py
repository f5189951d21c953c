"""RL makes an English chat model reply in Norwegian. docs/rlhf.md reports the result."""

import gzip
import json
import statistics

import pytest

from norglm import api
from norglm.corpus.text.arrays import to_string_array
from norglm.corpus.text.language import identify_languages
from norglm.io.files import read_json_lines
from norglm.metrics.text import tokenize_words
from norglm.rlhf.report import format_chat_summary
from tests.finetune.support import write_rows
from tests.support import TEST_DATA, require_hub_model

CHATS_PATH = TEST_DATA / "tasks/chat-no-robots.jsonl.gz"
OVERRIDES = [
    "reply_tokens=24",
    "split.most_held_out=64",
    "split.most_validation=16",
    "rl.steps=14",
    "rl.batch_size=4",
    "rl.lr=6e-4",
    "rl.temperature=0.7",
    "rl.unfinished_penalty=0",  # Few replies are as short as `reply_tokens`.
    "rl.validate_every=7",
    "precision=fp32",
    "export_precision=fp32",
]


def measure_replies(records):
    """Return the fractions of Norwegian replies, of words that are not the prompt's, and of distinct words.

    A reply that mostly has the prompt's words is not counted as Norwegian: the initial model often echoes the prompt.
    """
    replies = [record["prediction"] for record in records]
    new_word_ratios = []
    distinct_ratios = []
    for record in records:
        words = tokenize_words(record["prediction"]) or [""]
        new_word_ratios.append(statistics.fmean(word not in tokenize_words(record["prompt"]) for word in words))
        distinct_ratios.append(len(set(words)) / len(words))
    languages = identify_languages(to_string_array(replies))
    norwegian_ratio = statistics.fmean(
        code in ("nb", "nn") and ratio > 0.5 for code, ratio in zip(languages, new_word_ratios, strict=True)
    )
    return norwegian_ratio, statistics.fmean(new_word_ratios), statistics.fmean(distinct_ratios)


@pytest.mark.full
@pytest.mark.skipif(not CHATS_PATH.exists(), reason=f"no test data in {TEST_DATA}; set NORGLM_TEST_DATA")
def test_rl_raises_the_share_of_norwegian_replies_without_copying_or_repeating(tmp_path):
    with gzip.open(CHATS_PATH) as file:
        chats = [json.loads(line)["messages"] for line in file]
    first_turns = [next(turn["content"] for turn in turns if turn["role"] == "user") for turns in chats]
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": text} for text in first_turns if 20 <= len(text) <= 60])
    model = require_hub_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    result = api.rlhf_chat("rlhf_chat", *OVERRIDES, model=model, data=data, out=tmp_path / "run")
    print(format_chat_summary(result))
    assert result.changes["in_language"].interval[0] > 0

    # These measures do not use the reward's rules.
    before, after = (
        measure_replies(read_json_lines(tmp_path / f"run/comparison/{name}.jsonl")) for name in ("before", "after")
    )
    print(f"Norwegian replies, new words and distinct words: {before} before, {after} after")
    norwegian_ratio, new_word_ratio, distinct_ratio = after
    assert norwegian_ratio > before[0] + 0.15
    assert new_word_ratio > 0.6
    assert distinct_ratio > 0.85
