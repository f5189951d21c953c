"""The `energy` section of every recipe."""

from typing import Self

from pydantic import Field, model_validator

from norglm.config.base import Config
from norglm.energy.estimate import DEFAULT_PUE, NORWAY_GRID, Grid


class GridConfig(Config):
    grid_intensity: float | None = Field(None, ge=0)
    """Carbon intensity of the grid, in grams of CO2e per kWh. By default [Norway's](energy.md#co2e)."""
    grid_source: str | None = None
    """Source of `grid_intensity`. It is shown with every CO2e value."""
    grid_year: int | None = Field(None, ge=1990, le=2100)
    """Year that `grid_intensity` applies to."""

    @model_validator(mode="after")
    def _check_intensity_is_set(self) -> Self:
        if self.grid_intensity is None and (self.grid_source or self.grid_year):
            raise ValueError("grid_source and grid_year describe a grid_intensity. Set that too")
        return self

    @property
    def grid(self) -> Grid:
        if self.grid_intensity is None:
            return NORWAY_GRID
        return Grid(intensity=self.grid_intensity, source=self.grid_source or "source not given", year=self.grid_year)


class EnergyConfig(GridConfig):
    pue: float = Field(DEFAULT_PUE, ge=1)
    """Power usage effectiveness of the data centre: its total power divided by that of its computers."""
    watts: float | None = Field(None, gt=0)
    """Power of one GPU or CPU core, in watts. By default [the device's](energy.md#watts)."""
