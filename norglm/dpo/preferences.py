"""Reads preference pairs, whose prompt and completions may each be text or messages."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from norglm.dpo.config import DpoRecipe, PreferenceColumns
from norglm.errors import UserError
from norglm.finetune.dataset import DatasetFiles, resolve_dataset_files
from norglm.io.readers import Record
from norglm.io.readers.record import InvalidCell
from norglm.io.remote_files import DataFile
from norglm.tasks import conversations, field_paths, reading
from norglm.tasks.conversations import Conversation, InvalidConversationError, Message


class Preference(NamedTuple):
    prompt: Conversation
    chosen: Message
    rejected: Message
    is_text: bool
    """Whether the row has only text: no messages, system prompt or tools."""


def find_dataset_files(recipe: DpoRecipe) -> DatasetFiles:
    """Resolve `data` and `validation.data` to files, and read a row of each to check its columns."""
    dataset_files = resolve_dataset_files(recipe)
    for file in dataset_files.train + dataset_files.validation:
        if next(read_preferences(file, recipe.task.columns), None) is None:
            raise UserError(f"{file} has no rows below its header.")
    return dataset_files


def read_preferences(
    file: DataFile, columns: PreferenceColumns
) -> Iterator[tuple[str, Preference | InvalidConversationError]]:
    """Yield the source location of each row of `file`, with its pair or the reason why it is malformed."""
    headers = [path.partition(".")[0] for path in (columns.prompt, columns.chosen, columns.rejected)]
    has_checked_columns = False
    for location, record in reading.read_located_records(file, headers):
        if isinstance(record, str):
            yield location, InvalidConversationError("invalid_record", record)
            continue
        if not has_checked_columns:
            _check_columns(file, record, columns)
            has_checked_columns = True
        preference: Preference | InvalidConversationError
        try:
            preference = _parse_preference(record, columns)
        except InvalidConversationError as error:
            preference = error.with_traceback(None)
        yield location, preference


def _check_columns(file: DataFile, record: Record, columns: PreferenceColumns) -> None:
    required_columns = {"chosen": columns.chosen, "rejected": columns.rejected}
    chosen = field_paths.get_value(record, columns.chosen)
    if not (conversations.is_turn_list(chosen) or isinstance(chosen, dict)):
        required_columns["prompt"] = columns.prompt  # Only a list of messages can include the prompt.
    for name, path in required_columns.items():
        if not field_paths.has_column(record, [path]):
            raise reading.build_missing_column_error(file, record, name, [path])


def _parse_preference(record: Record, columns: PreferenceColumns) -> Preference:
    prompt = _get_value(record, columns.prompt)
    chosen = _get_value(record, columns.chosen)
    rejected = _get_value(record, columns.rejected)
    *chosen_history, chosen_turn = _parse_completion(chosen, "chosen")
    *rejected_history, rejected_turn = _parse_completion(rejected, "rejected")
    if chosen_history != rejected_history:
        raise InvalidConversationError("different_prompts", "chosen and rejected differ before their last turn")
    if chosen_turn == rejected_turn:
        raise InvalidConversationError("identical", "chosen and rejected are identical")

    if chosen_history and chosen_history[0]["role"] in ("system", "user"):
        # The completions repeat the prompt, as in UltraFeedback.
        messages = chosen_history
    else:
        messages = _parse_turns(prompt, "prompt", "user") + chosen_history
    context = {key: field_paths.get_value(record, key) for key in ("system", "tools")}
    conversation = conversations.parse_conversation(context | {"messages": [*messages, chosen_turn]})
    history, _ = conversation.split_last_reply()
    has_messages = any(isinstance(value, list) for value in (prompt, chosen, rejected))
    is_text = not has_messages and len(history.messages) == 1 and not history.tools
    return Preference(history, chosen_turn, rejected_turn, is_text)


def _get_value(record: Record, path: str) -> Any:
    value = field_paths.get_value(record, path)
    if isinstance(value, InvalidCell):
        raise InvalidConversationError("not_text", f"{path} {value.cause}")
    if isinstance(value, dict):  # ShareGPT has a completion as a single object.
        return [value]
    return conversations.decode_turns(value, f"the list of turns in {path}")


def _parse_turns(value: Any, name: str, default_role: str) -> list[Message]:
    if not isinstance(value, list):
        try:
            value = reading.convert_to_text(value, name)
        except UserError as error:
            raise InvalidConversationError("not_text", str(error).removesuffix(".")) from None
    if not value:
        raise InvalidConversationError(f"empty_{name}", f"{name} is empty")
    try:
        return conversations.parse_messages(value, default_role)
    except InvalidConversationError as error:
        raise InvalidConversationError(error.reason, f"in {name}, {error.cause}") from None


def _parse_completion(value: Any, name: str) -> list[Message]:
    messages = _parse_turns(value, name, "assistant")
    if not messages or messages[-1]["role"] != "assistant":
        raise InvalidConversationError("no_assistant_turn", f"{name} does not end with an assistant turn")
    messages[-1].pop("weight", None)
    return messages
