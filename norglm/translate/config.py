"""The recipe of `norglm translate`."""

from typing import Annotated, Literal

from pydantic import Field

from norglm.config.base import FixedByContent, Location, OneOrMore
from norglm.config.stage import Stage
from norglm.inference.translator_config import TranslatorConfig
from norglm.run.config import RunRecipe
from norglm.tasks.config import Name


class TranslateRecipe(RunRecipe, TranslatorConfig):
    stage: Literal[Stage.TRANSLATE] = Stage.TRANSLATE
    source: FixedByContent[Name]
    """The model's code for the source language."""
    data: FixedByContent[Location]
    """Files or hub id of the dataset to translate."""
    columns: FixedByContent[Annotated[list[Name], OneOrMore, Field(min_length=1)]]
    """Names of the columns to translate."""
