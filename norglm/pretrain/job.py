"""A pretraining recipe that has passed its preflight checks."""

from dataclasses import dataclass, field

from norglm.harness.validation_tasks import BenchmarkExamples
from norglm.io.schemas import Manifest
from norglm.models.architecture import ModelDimensions
from norglm.pretrain.config import PretrainRecipe
from norglm.shards.mixture import DataMixture
from norglm.training.job import TrainingJob


@dataclass(frozen=True)
class PretrainJob(TrainingJob):
    recipe: PretrainRecipe
    manifest: Manifest
    mixture: DataMixture
    """Seeded with the recipe's `seed`. A run that continues a model reseeds it with `RunOptions.data_seed`."""
    dimensions: ModelDimensions
    benchmarks: BenchmarkExamples = field(default_factory=dict)

    @property
    def micro_batch_size(self) -> int:
        return self.recipe.get_micro_batch_size(self.distributed.world_size)

    @property
    def uses_compile(self) -> bool:
        return self.recipe.should_compile(self.device, self.dimensions)
