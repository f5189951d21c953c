"""Loads and calls the user's reward function."""

import copy
import importlib
import inspect
import math
import sys
import traceback
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from norglm.errors import UserError
from norglm.io import files
from norglm.rlhf.source_code import get_source_code

_KEY = "reward.function"


@dataclass(frozen=True)
class RewardFunction:
    location: str
    function: Callable[..., Any]
    fingerprint: str
    """A hash of the source code: of the file or module, and for a module also of the function, which it may import."""

    @classmethod
    def from_location(cls, location: str) -> Self:
        source, _, name = location.rpartition(":")
        if not (source and name.isidentifier()):
            raise UserError(f"{_KEY} should be FILE.py:NAME or MODULE:NAME of a top-level function, but is {location}.")
        is_file = source.endswith(".py")
        if is_file and not Path(source).is_file():
            raise UserError(f"{_KEY}: there is no file {source}.")
        try:
            module = _import_file(Path(source)) if is_file else importlib.import_module(source)
        except Exception as error:  # The user's module may raise anything.
            raise UserError(f"{_KEY}: importing {source} failed.\n{_format_error(error)}") from None
        function = getattr(module, name, None)
        if function is None or not callable(function):
            raise UserError(f"{_KEY}: {source} has no function {name}.")
        try:
            inspect.signature(function).bind([], [], [])
            module_fingerprint = files.hash_file(Path(inspect.getfile(module)))
            source_code = module_fingerprint if is_file else module_fingerprint + get_source_code(function)
        except (TypeError, OSError) as error:
            raise UserError(
                f"{_KEY}: {location} should be Python code that takes (prompts, replies, rows): {error}."
            ) from None
        return cls(location, function, files.hash_values(name, source_code))

    def score_replies(self, prompts: Sequence[Any], replies: Sequence[str], rows: Sequence[Any]) -> list[float | None]:
        """Return the function's scores. It gets copies, so that a change to its arguments affects no later step."""
        try:
            values = self.function(list(map(copy.deepcopy, prompts)), list(replies), list(map(copy.deepcopy, rows)))
        except Exception as error:  # As a `UserError`, it stops the other ranks too.
            raise UserError(f"{_KEY}: {self.location} failed.\n{_format_error(error)}") from None
        try:
            scores = [math.nan if value is None else float(value) for value in values]
        except (TypeError, ValueError):
            scores = []
        # Iterating over a dictionary gives its keys, and a set has no order.
        if isinstance(values, Mapping | Set) or len(scores) != len(replies) or any(map(math.isinf, scores)):
            raise UserError(
                f"{_KEY}: {self.location} should return a list with a finite number or None for each of "
                f"{len(replies)} replies, but returned {values!r:.200}."
            )
        return [None if math.isnan(score) else score for score in scores]


def _import_file(path: Path) -> ModuleType:
    """Import `path` again on each call, and from its source, since cached bytecode may be of an earlier edit."""
    module = ModuleType("norglm_reward_function")
    module.__file__ = str(path.resolve())
    sys.modules[module.__name__] = module  # dataclasses and pickle look a class's module up there.
    exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
    return module


def _format_error(error: Exception) -> str:
    return "".join(traceback.format_exception(error)).rstrip()
