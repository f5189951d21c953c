import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from norglm.errors import UserError

if TYPE_CHECKING:
    from norglm.inference.chat import ChatSession

# A terminal would interpret these. Newlines and tabs are kept.
_CONTROL_CHARACTER_PATTERN = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat_with_model(
    model: Annotated[str, typer.Argument(help="A model directory, a run directory or a hub id.")],
    prompt: Annotated[str | None, typer.Option("--prompt", help="Print the reply to this message, and exit.")] = None,
    system_prompt: Annotated[str, typer.Option("--system", help="The system turn.")] = "",
    max_new_tokens: Annotated[
        int, typer.Option("--max-tokens", min=1, help="The maximum number of tokens in a reply.")
    ] = 512,
    temperature: Annotated[float, typer.Option("--temperature", min=0, help="0 selects greedy decoding.")] = 0.7,
    top_p: Annotated[float, typer.Option("--top-p", min=0, max=1, help="The probability mass to sample from.")] = 0.9,
    seed: Annotated[int, typer.Option("--seed", min=0, max=2**32 - 1, help="The seed for sampling.")] = 0,
) -> None:
    """Talk to a chat model. Each line is a message. Ctrl-C cancels a reply, and Ctrl-D exits."""
    from norglm import api
    from norglm.run.progress import log_info

    if prompt is not None and not prompt.strip():
        raise UserError("--prompt is empty. Pass a message, or omit it to start a conversation.")
    session = api.chat(
        model, system=system_prompt, max_tokens=max_new_tokens, temperature=temperature, top_p=top_p, seed=seed
    )
    if prompt is not None:
        print_reply(session, prompt)
        return
    for message in _read_messages():
        try:
            print_reply(session, message)
        except (KeyboardInterrupt, UserError) as error:
            if not sys.stdin.isatty():
                raise
            log_info(str(error) or "\nCancelled.")


def print_reply(session: "ChatSession", message: str) -> None:
    """Stream the reply to standard output, and report any truncation on standard error."""
    from norglm.run.progress import log_info

    session.send_message(message, lambda text: print(_CONTROL_CHARACTER_PATTERN.sub("", text), end="", flush=True))
    print(flush=True)
    if session.dropped_turn_count:
        log_info(f"The {session.dropped_turn_count:,} oldest turns did not fit in the context.")
    if not session.has_ended_turn:
        log_info("The reply reached --max-tokens or the end of the context.")


def _read_messages() -> Iterator[str]:
    while True:
        try:
            message = input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return
        if message.strip():
            yield message
