"""The inputs of a reward model for chat: the complete conversation with its reply, in the model's chat template."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from norglm.models.base_model import BaseModelInfo
from norglm.models.shared_prefix import CompletionGroup
from norglm.rlhf.chat import dataset
from norglm.rlhf.chat.judge import Unscored
from norglm.rlhf.scoring import score_groups
from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.conversations import Conversation, Message


class EncodedReplies(NamedTuple):
    group: CompletionGroup
    is_truncated: bool


class RewardModelScorer:
    """Scores replies with a reward model, which may have another tokenizer and chat template than the policy."""

    def __init__(self, model_info: BaseModelInfo, model: Any) -> None:
        self._model = model
        self._encoder = ChatEncoder(model_info.tokenizer)
        self._max_tokens = getattr(model_info.config, "max_position_embeddings", None)

    def score_replies(
        self, conversations: Sequence[Conversation], replies_by_prompt: Sequence[Sequence[str]], micro_batch_size: int
    ) -> list[float | Unscored]:
        """Return the score of each reply to each of `conversations`, concatenated."""
        groups = []
        reply_fits = []
        for conversation, texts in zip(conversations, replies_by_prompt, strict=True):
            replies = [{"role": "assistant", "content": text} for text in texts]
            fits = [True] * len(replies)
            encoded = encode_replies(self._encoder, conversation, replies, self._max_tokens)
            if encoded is None:
                fits = [
                    bool(encode_replies(self._encoder, conversation, [reply], self._max_tokens)) for reply in replies
                ]
                short_replies = list(itertools.compress(replies, fits))
                encoded = encode_replies(self._encoder, conversation, short_replies, self._max_tokens)
            groups += [encoded.group] if encoded else []
            reply_fits += fits
        scores = itertools.chain.from_iterable(score_groups(self._model, groups, micro_batch_size))
        too_long = Unscored("A conversation exceeds the reward model's context. Lower max_tokens or reply_tokens.")
        return [next(scores) if fits else too_long for fits in reply_fits]


def encode_replies(
    encoder: ChatEncoder, prompt: Conversation, replies: Sequence[Message], max_tokens: int | None
) -> EncodedReplies | None:
    """Return the conversation with each reply, split after their common prefix.

    All replies lose the same oldest turns, so that their scores are comparable. Returns None if one cannot fit.
    """
    dropped_turn_count = 0
    while True:
        messages = dataset.drop_oldest_turns(prompt, dropped_turn_count).messages
        # A weight of 0 skips the assistant mask, which a score does not need.
        conversations = [
            Conversation([message | {"weight": 0} for message in (*messages, reply)], prompt.tools) for reply in replies
        ]
        candidates = [encoder.encode_conversation(conversation, max_tokens) for conversation in conversations]
        encodings = [encoded for encoded in candidates if encoded]
        if not replies or len(encodings) < len(replies):
            return None
        if not (excess_turn_count := max(encoded.dropped_turn_count for encoded in encodings)):
            break
        dropped_turn_count += excess_turn_count
    sequences = [encoded.token_ids for encoded in encodings]
    prefix_length = min(map(len, sequences)) - 1  # Each completion keeps a token.
    for index, token_ids in enumerate(zip(*sequences, strict=False)):
        if len(set(token_ids)) > 1:
            prefix_length = index
            break
    group = CompletionGroup(sequences[0][:prefix_length], [sequence[prefix_length:] for sequence in sequences])
    return EncodedReplies(group, dropped_turn_count > 0)
