from typing import TYPE_CHECKING, Annotated

import typer

from norglm.cli.chat import print_reply
from norglm.errors import UserError

if TYPE_CHECKING:
    from norglm.tasks.config import Task

_DEFAULT_MAX_NEW_TOKENS = 100
_DEFAULT_TEMPERATURE = 0.7


def generate_from_prompt(
    model: Annotated[str, typer.Argument(help="A model directory, a run directory or a hub id.")],
    prompt: Annotated[
        str, typer.Option("--prompt", help="The text to continue, or the first field of the model's task.")
    ] = "",
    field_assignments: Annotated[
        list[str] | None, typer.Option("--field", help="NAME=TEXT: another field of the model's task.")
    ] = None,
    ignore_task: Annotated[
        bool, typer.Option("--raw", help="Continue the prompt, ignoring the model's task and chat template.")
    ] = False,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(
            "--max-tokens", min=1, help="The maximum number of new tokens. By default 100, or a task's longest answer."
        ),
    ] = None,
    temperature: Annotated[
        float | None,
        typer.Option("--temperature", min=0, help="0 selects greedy decoding. By default 0.7, or 0 for a task."),
    ] = None,
    top_p: Annotated[float, typer.Option("--top-p", min=0, max=1, help="The probability mass to sample from.")] = 0.9,
    seed: Annotated[int, typer.Option("--seed", min=0, max=2**32 - 1, help="The seed for sampling.")] = 0,
) -> None:
    """Continue a prompt. A fine-tuned or chat model answers it, in the template that it was trained on."""
    from norglm.models.path_resolution import resolve_model_path
    from norglm.run.progress import log_info
    from norglm.tasks.config import SavedTask

    location = resolve_model_path(model)
    saved_task = SavedTask.from_model(location)
    if ignore_task or (saved_task and saved_task.task.is_chat):
        if saved_task and saved_task.task.label:
            raise UserError(f"{model} is a classifier, and cannot continue a text. Remove --raw.")
        saved_task = None
    if field_assignments and not saved_task:
        raise UserError("--field is for a model from `norglm finetune`, without --raw. Use --prompt.")
    fields = _parse_fields(saved_task.task, prompt, field_assignments or []) if saved_task else {}

    from norglm.inference import generation
    from norglm.inference.chat import ChatSession

    if not saved_task:
        temperature = _DEFAULT_TEMPERATURE if temperature is None else temperature
        sampling = generation.SamplingConfig(max_new_tokens or _DEFAULT_MAX_NEW_TOKENS, temperature, top_p, seed)
        if prompt.strip() and not ignore_task and generation.has_chat_format(location):
            print_reply(ChatSession(location, sampling), prompt)
        else:
            print(generation.generate_text(location, prompt, sampling))
        return
    task_prompt = generation.build_task_prompt(location, saved_task.task, fields)
    if task_prompt.is_truncated:
        log_info(f"The prompt was truncated to {len(task_prompt.token_ids):,} tokens, as in training.")
    if saved_task.task.label:
        for class_name, probability in generation.classify_prompt(location, task_prompt).items():
            print(f"{class_name}\t{probability:.3f}")
    else:
        sampling = generation.SamplingConfig(max_new_tokens or saved_task.longest_answer, temperature or 0, top_p, seed)
        print(generation.generate_answer(location, task_prompt, sampling))


def _parse_fields(task: "Task", prompt: str, assignments: list[str]) -> dict[str, str]:
    """Return the task's fields from `NAME=TEXT` assignments. `prompt` fills the first field that has none."""
    from norglm.tasks.reading import convert_to_text

    canonical_names = {name.casefold(): name for name in task.field_names}
    texts = {}
    for assignment in assignments:
        name, separator, text = assignment.partition("=")
        if not separator or name.casefold() not in canonical_names:
            raise UserError(
                f"--field {name[:40]} should be NAME=TEXT, with NAME one of: {', '.join(task.field_names)}."
            )
        texts[canonical_names[name.casefold()]] = text
    if prompt:
        if len(texts) == len(canonical_names):
            raise UserError("--field sets every field of this model's task. Remove --prompt.")
        first_unassigned_name = next(name for name in task.field_names if name not in texts)
        texts[first_unassigned_name] = prompt
    fields = {name: convert_to_text(texts.get(name), name) for name in task.field_names}
    if missing := [f"--field {name}=TEXT" for name, text in fields.items() if not text and name not in task.optional]:
        raise UserError(f"This model's task needs {' and '.join(missing)}. --raw continues --prompt as it is.")
    return fields
