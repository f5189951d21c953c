"""The base class of every job that trains a model."""

from dataclasses import dataclass

from norglm.distributed.job import Job
from norglm.training.config import TrainingRecipe


@dataclass(frozen=True)
class TrainingJob(Job):
    recipe: TrainingRecipe
