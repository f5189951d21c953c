"""The base classes of configs, and the annotations that their fields are declared with."""

import enum
import os
import re
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from norglm.config.stage import Stage
from norglm.redaction import conceal_url, redact_url

ConfigTree = dict[str, Any]
"""A config as nested dictionaries."""


def _parse_scientific_notation(value: object) -> object:
    return float(value) if isinstance(value, str) and re.fullmatch(r"\d+(\.\d+)?[eE]\+?\d\d?", value) else value


def _expand_path(path: str) -> str:
    expanded_path = os.path.expandvars(os.path.expanduser(path))  # noqa: PTH111
    if unset_variable := re.search(r"\$\{?[A-Z_]+\}?", expanded_path):
        if unset_variable[0] not in redact_url(expanded_path):  # It may be part of a password.
            raise ValueError("should not use an unset variable in its credentials. Write a literal $ as %24")
        raise ValueError(f"should not use {unset_variable[0]}, which is not set")
    return expanded_path


Count = Annotated[int, Field(gt=0), BeforeValidator(_parse_scientific_notation)]
"""A positive integer, which may be written as 25e9."""

Location = Annotated[str, Field(min_length=1), AfterValidator(_expand_path), AfterValidator(conceal_url)]
"""A path, hub id or URL. A URL's credentials are concealed, so the value can be stored and printed."""

OneOrMore = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
"""Lets a list field accept a single item."""


class ResumePolicy(enum.Enum):
    """Whether a field may differ from the value that the run directory was written with."""

    FIXED = enum.auto()
    """The field determines the results, and its value is compared."""
    FIXED_BY_CONTENT = enum.auto()
    """The field determines the results. The stage compares the content that it refers to, so data may be moved."""
    FREE = enum.auto()
    """The field may change between launches."""
    METADATA = enum.auto()
    """The field only describes the run. A finished run applies a new value."""


# The policy of a section applies to all keys in it that do not declare one.
_T = TypeVar("_T")
Fixed = Annotated[_T, ResumePolicy.FIXED]
FixedByContent = Annotated[_T, ResumePolicy.FIXED_BY_CONTENT]
Free = Annotated[_T, ResumePolicy.FREE]
Metadata = Annotated[_T, ResumePolicy.METADATA]


class FieldMarker(enum.Enum):
    """Changes how the loader treats a field. Declare one with the alias of the same name below."""

    SECRET = enum.auto()
    TEMPLATE = enum.auto()
    ALLOWS_EMPTY_VALUES = enum.auto()


Secret = Annotated[_T, FieldMarker.SECRET]
"""A field that a user may put a credential in by mistake. A rejected value is never printed."""

Template = Annotated[_T, FieldMarker.TEMPLATE]
"""A format string. The override `key={text}` is read as a string, not as a YAML mapping."""

AllowsEmptyValues = Annotated[_T, FieldMarker.ALLOWS_EMPTY_VALUES]
"""A mapping in which `name:` with no value sets `name` to None. Elsewhere such a line is ignored."""


@dataclass(frozen=True)
class Replaces:
    """Marks a field as an alternative to `key` in the same section. Setting the field drops an inherited `key`."""

    key: str


class Config(BaseModel):
    """An immutable group of settings. Unknown keys are rejected, so a typo cannot silently select a default."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    resume_policy: ClassVar[ResumePolicy | None] = None
    """The default policy of the fields that this class itself declares."""
    reference_page: ClassVar[str] = "docs/reference.md"
    """The page that the error for an unknown key refers to."""


class Recipe(Config):
    """The top-level config of a stage."""

    stage: Fixed[Stage]
    """The stage that the recipe configures."""
    out: Free[Location]
    """The output directory. Repeating the command resumes the run in it; a directory with other content is rejected."""
    seed: Fixed[int] = Field(0, ge=0, lt=2**32)
    """Random seed of the validation split, the initial weights and the sample order."""

    def format_key(self, key: str) -> str:
        """Return the name under which the user sets the dotted `key`, for use in messages.

        A recipe that is derived from a section of another recipe overrides this to name that section.
        """
        return key
