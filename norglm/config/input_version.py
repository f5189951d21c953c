"""The version of the rules that turn files into token ids. A run keeps the version that it started with.

A stage selects the version once, and the code that implements a rule reads it from `get_rules`.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Concatenate

from norglm.config.base import Recipe
from norglm.errors import UserError
from norglm.io.schemas import RunInfo

LATEST_VERSION = 2
VERSION_KEY = "input_version"
"""The key of the version in `inputs` of `run.json`. Release 0.1.0 did not store it, and has version 1."""


@dataclass(frozen=True)
class InputRules:
    """The differences between the versions. A new rule that changes a run's samples needs a new version."""

    version: int
    uses_legacy_readers: bool = False
    """Split names, NO-Alpaca's test set, workbook cells and `ClassLabel` columns follow `tasks.legacy_readers`."""
    joins_answer_lists: bool = False
    ignores_skipped_row_limit: bool = False
    ignores_adjacent_special_tokens: bool = False
    """The text between a prompt's special tokens is encoded as if it stood alone."""
    ignores_sentencepiece_normalizer: bool = False
    ignores_extra_eos_tokens: bool = False
    ignores_chat_template: bool = False
    """A chat model's template is applied only if the recipe requests it."""
    keeps_speaker_labels: bool = False
    loads_adapter_layers_only: bool = False
    """An adapter's own tokenizer and `PeftModel.forward` are not used."""
    keeps_dropout_masks: bool = False
    """With LoRA dropout, only the models that release 0.1.0 packed are packed, since packing changes the masks."""

    def select_eos_token_ids(self, token_ids: list[int]) -> list[int]:
        """Return the ids that end generation. `token_ids` starts with the tokenizer's EOS id."""
        return token_ids[:1] if self.ignores_extra_eos_tokens else token_ids


_RULES_BY_VERSION = {
    1: InputRules(
        1,
        uses_legacy_readers=True,
        joins_answer_lists=True,
        ignores_skipped_row_limit=True,
        ignores_adjacent_special_tokens=True,
        ignores_sentencepiece_normalizer=True,
        ignores_extra_eos_tokens=True,
        ignores_chat_template=True,
        keeps_speaker_labels=True,
        loads_adapter_layers_only=True,
        keeps_dropout_masks=True,
    ),
    LATEST_VERSION: InputRules(LATEST_VERSION),
}
_active_version = ContextVar(VERSION_KEY, default=LATEST_VERSION)


def get_rules() -> InputRules:
    return _RULES_BY_VERSION[_active_version.get()]


@contextmanager
def use_version(version: int) -> Iterator[None]:
    if version not in _RULES_BY_VERSION:
        raise UserError(
            f"The run has {VERSION_KEY} {version}, and this norglm reads up to {LATEST_VERSION}. Upgrade it."
        )
    token = _active_version.set(version)
    try:
        yield
    finally:
        _active_version.reset(token)


def get_stored_version(run_info: RunInfo) -> int:
    return int(run_info.inputs.get(VERSION_KEY, 1))


def use_run_version[R: Recipe, **P, T](function: Callable[Concatenate[R, P], T]) -> Callable[Concatenate[R, P], T]:
    """Wrap `function` so that it runs with the version of the run in `recipe.out`.

    A run with no output yet takes the active version, so a new step of an RLHF run inherits that run's.
    """

    @functools.wraps(function)
    def call_with_version(recipe: R, /, *args: P.args, **kwargs: P.kwargs) -> T:
        run_directory = Path(recipe.out)
        run_info = RunInfo.read_if_exists(run_directory / "run.json")
        version = get_stored_version(run_info) if run_info and _has_output(run_directory) else get_rules().version
        with use_version(version):
            return function(recipe, *args, **kwargs)

    return call_with_version


def _has_output(run_directory: Path) -> bool:
    patterns = ("result.json", "checkpoints/step-*", "**/*.jsonl*")
    return any(
        path.is_dir() or (path.is_file() and path.stat().st_size)
        for pattern in patterns
        for path in run_directory.glob(pattern)
    )


def format_notes(version: int) -> list[str]:
    """Return a note for the user if `version` is not the latest."""
    note = (
        "Started by norglm 0.1.0, so its data reading, token ids and adapter loading are kept. "
        "Choose another out= to apply the corrections in the changelog."
    )
    return [note] if version < LATEST_VERSION else []


def format_mismatch_advice(version: int) -> str:
    """Return what to append to the error that a run's data differs from what it started with."""
    advice = (
        " If nothing changed, norglm 0.1.0 started the run and parsed the data file differently, as with a table's "
        "quotes or JSON by column: finish the run with 0.1.0. Its files are intact."
    )
    return advice if version < LATEST_VERSION else ""
