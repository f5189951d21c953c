"""The source code of a user's scoring function, which is hashed so that an edit cannot mix two scores in one run."""

import functools
import inspect
from collections.abc import Callable
from typing import Any


def get_source_code(function: Callable[..., Any]) -> str:
    if isinstance(function, functools.partial):
        return f"{get_source_code(function.func)}{function.args}{function.keywords}"
    return inspect.getsource(function if inspect.isroutine(function) else type(function))
