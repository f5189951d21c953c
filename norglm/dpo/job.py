"""A checked DPO job."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from norglm.dpo.config import DpoRecipe
from norglm.dpo.encoding import get_completion_lengths
from norglm.finetune.examples import ExampleTable
from norglm.finetune.job import TaskJob
from norglm.tasks.config import SavedTask, Task

TEXT_TASK = Task(prompt="{prompt}", answer="chosen", cut="start")


@dataclass(frozen=True)
class DpoJob(TaskJob):
    recipe: DpoRecipe

    @cached_property
    def pairs(self) -> ExampleTable:
        """The training pairs, followed by the validation pairs."""
        return self.dataset.train + self.dataset.validation

    @property
    def has_collective_forward(self) -> bool:
        """Whether a forward pass gathers weights, so that every rank must run the same number of them."""
        return self.recipe.zero.stage == 3

    def build_saved_task(self) -> SavedTask | None:
        if self.dataset.task.prompt == TEXT_TASK.prompt and not self.dataset.task.chat_template:
            return None  # The model continues plain text.
        longest_answer = int(get_completion_lengths(self.dataset.train).max())
        if base_task := SavedTask.from_model(self.base_model.source.location):
            longest_answer = max(longest_answer, base_task.longest_answer)
        return SavedTask(task=self.dataset.task, longest_answer=longest_answer)

    def disable_compilation(self) -> AbstractContextManager[Any]:
        """Return a context for forward passes without gradients, which would need their own compiled graphs."""
        return torch.compiler.set_stance("force_eager") if self.uses_compile else nullcontext()
