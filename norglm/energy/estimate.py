"""Estimates energy by Eq. 1 of the NorGLM paper, and converts it to CO2e."""

from pydantic import BaseModel

DEFAULT_PUE = 1.58  # The industry's average in 2020, as in the paper.


class Grid(BaseModel, frozen=True):
    intensity: float
    """Grams of CO2e per kWh."""
    source: str
    year: int | None

    def __str__(self) -> str:
        return f"{self.intensity:g} g/kWh ({self.source}, {self.year or 'year not given'})"

    def compute_kg_co2e(self, kwh: float) -> float:
        return kwh * self.intensity / 1000


NORWAY_GRID = Grid(intensity=28.11, source="Norway's generation, from CodeCarbon 3.3.3", year=2025)


def estimate_kwh(hours: float, processors: float, watts: float, pue: float) -> float:
    return hours * processors * watts * pue / 1000


def format_kwh(kwh: float) -> str:
    """Format `kwh` with a precision that suits both a minute on a laptop and months on a cluster."""
    if kwh >= 100:
        return f"{kwh:,.0f} kWh"
    return f"{kwh:.2f} kWh" if kwh >= 1 else f"{kwh:.5f} kWh"
