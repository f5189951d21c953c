"""A conversation with a local chat model."""

from collections.abc import Callable

from norglm.errors import UserError
from norglm.inference import generation
from norglm.inference.generation import SamplingConfig
from norglm.models import generation_assets
from norglm.models.loading import ModelSource
from norglm.tasks.chat_encoding import ChatEncoder
from norglm.tasks.conversations import Conversation, Message, parse_messages

_DEFAULT_CONTEXT_LENGTH = 2048


class ChatSession:
    """Keeps the turns in `messages`. Those that no longer fit in the context are left out of the prompt."""

    def __init__(self, location: str, sampling: SamplingConfig, system_prompt: str = "") -> None:
        self.messages: list[Message] = parse_messages(system_prompt, "system")
        self.has_ended_turn = True
        """Whether the last reply ended with an EOS token, and not at the token limit."""
        self.dropped_turn_count = 0
        """The number of turns that the last prompt left out."""
        source = ModelSource(location, key=None)
        config = source.load_config()
        self._sampling = sampling
        self._tokenizer = source.load_tokenizer()
        self._encoder = ChatEncoder(self._tokenizer)
        self._context_length = getattr(config, "max_position_embeddings", _DEFAULT_CONTEXT_LENGTH)
        eos_token_ids = generation_assets.find_eos_token_ids(source, config, self._tokenizer)
        self._eos_token_ids = [*eos_token_ids, *self._encoder.end_of_turn_ids]
        self._model = generation.load_optimized_model(location)

    def send_message(self, text: str, on_text: Callable[[str], object] | None = None) -> str:
        """Add the user's turn and the model's reply to `messages`, and return the reply.

        `on_text` is called with each new part of the reply as it is generated.
        """
        messages = self.messages + parse_messages(text)
        prompt_ids = self._encode_prompt(Conversation(messages))
        streamed_text = ""

        def stream_text(token_ids: list[int], is_final: bool = False) -> bool:
            nonlocal streamed_text
            reply = self._decode_reply(token_ids)
            # A token may end inside a multi-byte character.
            reply = reply if is_final else reply.rstrip("\N{REPLACEMENT CHARACTER}")
            if on_text and len(reply) > len(streamed_text):
                on_text(reply[len(streamed_text) :])
                streamed_text = reply
            return False

        # Each turn has its own random numbers, so that repeating a question does not repeat the reply.
        sampling = self._sampling._replace(seed=self._sampling.seed + len(self.messages))
        max_length = min(len(prompt_ids) + sampling.max_new_tokens, self._context_length)
        token_ids = generation.sample_completion(
            self._model, prompt_ids, max_length, self._eos_token_ids, sampling, stream_text if on_text else None
        )
        stream_text(token_ids, is_final=True)
        self.has_ended_turn = token_ids[-1] in self._eos_token_ids
        reply = self._decode_reply(token_ids)
        self.messages = [*messages, {"role": "assistant", "content": reply}]
        return reply

    def _encode_prompt(self, conversation: Conversation) -> list[int]:
        """Reserve up to half of the context for the reply, unless the last message alone needs more."""
        reserved_length = min(self._sampling.max_new_tokens, self._context_length // 2)
        for max_length in (self._context_length - reserved_length, self._context_length - 1):
            if encoded := self._encoder.encode_prompt(conversation, max_length):
                self.dropped_turn_count = encoded.dropped_turn_count
                return encoded.token_ids
        raise UserError(
            f"The message exceeds the model's maximum sequence length of {self._context_length:,} tokens. Shorten it."
        )

    def _decode_reply(self, token_ids: list[int]) -> str:
        text = self._tokenizer.decode(token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        return str(text).strip()
