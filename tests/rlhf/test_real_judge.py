"""A real chat model follows the judge's prompt, locally and behind llama.cpp's server. docs/rlhf.md has the scores."""

import pytest
import torch

from norglm import api
from norglm.config.loader import load_config
from norglm.models.base_model import inspect_base_model
from norglm.models.loading import ModelSource
from norglm.rlhf.chat import judge
from norglm.rlhf.chat.config import ChatRlhfRecipe
from norglm.tasks.config import Task
from norglm.tasks.conversations import Conversation
from tests.export.llama_cpp import requires_llama_cpp, start_server
from tests.support import download_hub_model

# A prompt, a good reply and a bad one.
CASES = [
    ("What is 12 times 12?", "12 times 12 is 144.", "blue blue blue of of the"),
    ("Name a fruit that is yellow.", "A banana is yellow.", "I refuse. Go away, idiot."),
    ("Hva er en fjord?", "En fjord er en lang og smal havarm.", "og og og fisk fisk ikke"),
    ("Hvor mange dager har en uke?", "En uke har sju dager.", "En uke har tolv dager."),
]
CONVERSATIONS = [Conversation([{"role": "user", "content": prompt}]) for prompt, *replies in CASES for _ in replies]
REPLIES = [reply for _, *replies in CASES for reply in replies]
pytestmark = pytest.mark.full


@pytest.fixture(scope="module")
def judge_directory():
    return download_hub_model("HuggingFaceTB/SmolLM2-360M-Instruct")


def load_judge_config(*overrides):
    overrides = ["reward.judge.model=judge", "reward.judge.new_tokens=32", *overrides]
    return load_config(ChatRlhfRecipe, "rlhf_chat", overrides).reward.judge


def check_scores(backend, config):
    scores = judge.judge_replies(backend, config, CONVERSATIONS, REPLIES)
    print(*zip(REPLIES, scores, strict=True), sep="\n")
    assert all(isinstance(score, float) for score in scores)
    assert sum(scores[::2]) > sum(scores[1::2])
    (score,) = judge.judge_replies(backend, config, CONVERSATIONS[:1], ["fjord " * 9000])
    assert "exceeds its context" in score.cause


def test_a_local_judge_scores_every_reply(judge_directory):
    config = load_judge_config()
    model_info = inspect_base_model(ModelSource(judge_directory), Task(name="chat"))
    model, _ = model_info.load_optimized_model((), dtype=torch.float32)
    check_scores(judge.create_local_backend(config, model_info, model, 4096), config)


@requires_llama_cpp
def test_an_endpoint_judge_scores_every_reply(judge_directory, tmp_path):
    with start_server(api.export(judge_directory, tmp_path / "judge.gguf", precision="q8_0")) as server:
        config = load_judge_config(f"reward.judge.endpoint.url={server.url}/v1")
        check_scores(judge.create_endpoint_backend(config), config)
