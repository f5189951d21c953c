"""The recipe of `norglm evaluate noreval`."""

from typing import Literal

from pydantic import Field

from norglm.config.base import Count, FixedByContent, Free, Location
from norglm.config.stage import Stage
from norglm.harness.config import TaskSelectionConfig
from norglm.run.config import RunRecipe

PromptAggregation = Literal["max", "mean"]


class NorevalRecipe(TaskSelectionConfig, RunRecipe):
    stage: Literal[Stage.EVALUATE_NOREVAL] = Stage.EVALUATE_NOREVAL
    model: FixedByContent[Location]
    """Model to evaluate: a run, a directory, a hub id or an adapter."""
    step: FixedByContent[Count | None] = None
    """Step of the checkpoint to evaluate, if `model` is a training run. The run may still be training."""
    num_fewshot: FixedByContent[int | None] = Field(None, ge=0, le=1000)
    """Number of few-shot examples in each prompt. NorEval reports 0, 1 and 5. Defaults to each task's own setting,
    which is 0 in NorEval."""
    limit: FixedByContent[Count | None] = None
    """Number of examples to evaluate from the start of each test set."""
    chat_template: FixedByContent[bool] = True
    """Whether to format prompts with the model's chat template, if it has one. Few-shot examples become turns."""
    prompt_aggregation: Free[PromptAggregation] = "max"
    """How a task's score is derived from its prompts and formulations: `max`, as on NorEval's dashboard, or `mean`."""
