"""The Slurm keys of a site file and of `norglm prepare`."""

import shlex
from typing import Annotated, ClassVar

from pydantic import AfterValidator, BeforeValidator, Field

from norglm import redaction
from norglm.config.base import AllowsEmptyValues, Config, Count, Location, OneOrMore
from norglm.energy.config import EnergyConfig, GridConfig

_OptionName = Annotated[str, Field(pattern=r"^[a-z][a-z-]*$")]
_VariableName = Annotated[str, Field(pattern=r"^[A-Za-z_]\w*$")]
_SplitWords = BeforeValidator(lambda value: shlex.split(value) if isinstance(value, str) else value)
# A site's partition, time limit and sbatch options describe its GPU jobs, so `prepare` does not inherit them.
_KEYS_SHARED_WITH_PREPARE = {"account", "qos", "modules", "environment", "command_prefix", "container", "python"}


class SlurmConfig(Config):
    partition: str | None = None
    """The Slurm partition. By default the cluster's."""
    account: str | None = None
    """The Slurm account. By default the cluster's."""
    qos: str | None = None
    """The Slurm quality of service. By default the cluster's."""
    time: str | None = None
    """The time limit of each job, in Slurm's format. By default `4:00:00`."""
    options: AllowsEmptyValues[dict[_OptionName, str | None]] = {}
    """Other options of `sbatch`, by long name: `{constraint: ib, exclusive: null}`."""
    modules: Annotated[list[str], OneOrMore] = []
    """Environment modules that each job loads."""
    environment: Annotated[dict[_VariableName, str], AfterValidator(redaction.conceal_environment)] = {}
    """Environment variables that each job sets. Values are not expanded."""
    command_prefix: Annotated[list[str], _SplitWords] = []
    """The command that runs `python` on the nodes, such as `apptainer exec {container}`."""
    container: Location | None = None
    """The container image that replaces `{container}` in `command_prefix`."""
    python: Location | None = None
    """The interpreter on the nodes. By default `python3` with a `command_prefix`, and otherwise the submitting one."""


class JobArrayConfig(SlurmConfig):
    max_array_size: Count = 1000
    """The maximum number of jobs in one array. With more input files, each job processes several."""


class PrepareSlurmConfig(JobArrayConfig):
    site: Location | None = None
    """`olivia`, `lumi` or a [site file](clusters.md#the-site-file), which supplies defaults for the other keys."""


class ClusterConfig(SlurmConfig, GridConfig):
    """A site file. docs/clusters.md describes each key."""

    reference_page: ClassVar[str] = "docs/clusters.md"

    time: str = Field(min_length=1)
    nodes: Count = 1
    gpus_per_node: int = Field(ge=0)
    gpu: str | None = None
    gpu_type: str | None = None
    processes_per_node: Count | None = None
    cores_per_process: Count = 7  # A 64-core node with 8 GPUs may reserve 8 cores for the system, as LUMI's do.
    cpu_bind: str = "none"
    memory: str | None = None
    pue: float | None = Field(None, ge=1)
    prepare: JobArrayConfig = JobArrayConfig()

    @property
    def local_world_size(self) -> int:
        return self.processes_per_node or self.gpus_per_node or 1

    @property
    def world_size(self) -> int:
        return self.nodes * self.local_world_size

    def apply_energy_defaults(self, energy: EnergyConfig) -> EnergyConfig:
        """Return `energy` with this site's PUE and grid intensity, where the recipe sets none."""
        keys = {"pue"} - energy.model_fields_set
        if energy.grid_intensity is None:
            keys |= set(GridConfig.model_fields)
        return energy.model_copy(update=self.model_dump(include=keys, exclude_none=True))

    def apply_prepare_defaults(self, config: PrepareSlurmConfig) -> PrepareSlurmConfig:
        """Return `config` completed from this site's `prepare` section, and then from its top-level keys."""
        site_values = self.model_dump(include=_KEYS_SHARED_WITH_PREPARE) | self.prepare.model_dump(exclude_unset=True)
        recipe_values = config.model_dump(exclude_defaults=True)
        for key in ("options", "environment"):
            recipe_values[key] = site_values.get(key, {}) | recipe_values.get(key, {})
        return config.model_copy(update=site_values | recipe_values)
