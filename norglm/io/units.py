"""Formats time, energy and mass in a unit that suits their size."""

from collections.abc import Sequence
from typing import NamedTuple

from norglm.io.tables import format_cell


class Unit(NamedTuple):
    symbol: str
    size: float
    """The size in the stored unit: hours, kWh or kg."""


TIME_UNITS = (Unit("s", 1 / 3600), Unit("min", 1 / 60), Unit("h", 1))
ENERGY_UNITS = (Unit("Wh", 1e-3), Unit("kWh", 1), Unit("MWh", 1e3))
MASS_UNITS = (Unit("mg", 1e-6), Unit("g", 1e-3), Unit("kg", 1), Unit("t", 1e3))


def select_unit(value: float, units: Sequence[Unit]) -> Unit:
    """Return the largest of the ascending `units` that does not exceed `value`, or else the smallest."""
    return next((unit for unit in reversed(units) if unit.size <= value), units[0])


def format_quantity(value: float, units: Sequence[Unit]) -> str:
    unit = select_unit(value, units)
    return f"{format_cell(value / unit.size)} {unit.symbol}"
