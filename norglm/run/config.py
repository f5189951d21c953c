"""The recipe keys of every stage that runs on the ranks of a job."""

from datetime import timedelta
from typing import Literal

from pydantic import Field

from norglm.config.base import Config, Free, Metadata, Recipe
from norglm.energy.config import EnergyConfig
from norglm.hardware import Device

Precision = Literal["bf16", "fp32"]


class StopConfig(Config):
    after_hours: float | None = Field(None, gt=0)
    """Hours after which one launch saves and stops."""
    margin_minutes: float = Field(10, ge=0)
    """Minutes before a Slurm job's time limit at which the run saves and stops. At most half of the job's remaining
    time is used as the margin."""
    timeout_minutes: float = Field(30, gt=0)
    """Minutes that a process waits for the others before it fails. One step with its validation and checkpoint must
    take less."""

    @property
    def timeout(self) -> timedelta:
        return timedelta(minutes=self.timeout_minutes)


class WandbConfig(Config):
    project: str | None = None
    """The wandb project. Setting this or `mode` enables wandb."""
    entity: str | None = None
    """The wandb user or team. By default wandb's settings decide."""
    name: str | None = None
    """The name of the run in wandb. By default the name of the run directory."""
    mode: Literal["online", "offline"] | None = None
    """`online` or `offline`. By default wandb's settings decide."""
    finish_seconds: float = Field(60, gt=0)
    """Seconds that a finished run waits for wandb to upload its metrics."""

    @property
    def enabled(self) -> bool:
        return bool(self.project or self.mode)


class RunRecipe(Recipe):
    """The base class of the recipes that run on the ranks of a job."""

    precision: Free[Literal["auto", "bf16", "fp32"]] = "auto"
    """The compute precision: `bf16`, `fp32`, or `auto` for bf16 where the hardware supports it."""
    stop: Free[StopConfig] = StopConfig()
    wandb: Free[WandbConfig] = WandbConfig()
    energy: Metadata[EnergyConfig] = EnergyConfig()

    def resolve_precision(self, device: Device) -> Precision:
        if self.precision != "auto":
            return self.precision
        return "bf16" if device.bf16 else "fp32"

    def check_world_size(self, world_size: int) -> None:
        """Raise `UserError` if the work cannot be split over `world_size` processes. By default any size is valid."""
