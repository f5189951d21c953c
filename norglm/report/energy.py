"""The report's energy totals and its section on energy, in units that suit the size of the runs."""

import statistics
from collections.abc import Iterator, Sequence

from norglm.energy.report import EnergyReport
from norglm.io.tables import Cell, Table
from norglm.io.units import ENERGY_UNITS, MASS_UNITS, TIME_UNITS, format_quantity, select_unit
from norglm.report import charts
from norglm.report.charts import Chart

_SCALED_ROWS = {
    "Time (h)": ("Time ({})", TIME_UNITS),
    "Estimated kWh": ("Estimated {}", ENERGY_UNITS),
    "Measured kWh": ("Measured {}", ENERGY_UNITS),
    "Measured kWh, host": ("Measured {}, host", ENERGY_UNITS),
    "CO2e (kg)": ("CO2e ({})", MASS_UNITS),
}
_MAX_RUN_COLUMNS = 8


def describe_totals(energy: EnergyReport) -> str:
    measured = (
        "" if energy.measured_kwh is None else f" ({format_quantity(energy.measured_kwh, ENERGY_UNITS)} measured)"
    )
    return (
        f"All runs took {format_quantity(energy.hours, TIME_UNITS)}, and an estimated "
        f"{format_quantity(energy.kwh, ENERGY_UNITS)}{measured} and {format_quantity(energy.kg_co2e, MASS_UNITS)} CO2e."
    )


def build_energy_section(energy: EnergyReport) -> Iterator[Chart | Table]:
    unit = select_unit(max(run.kwh for run in energy.runs), ENERGY_UNITS)
    values = {run.run: run.kwh / unit.size for run in energy.runs}
    yield Chart("Energy by stage", charts.plot_bars(values, f"Estimated {unit.symbol}"))

    table = energy.table()
    rows = [_scale_row(row) for row in table.rows]
    if len(energy.runs) <= _MAX_RUN_COLUMNS:
        yield table._replace(rows=rows)
    else:
        header, *run_rows = zip(table.header, *rows, strict=True)
        yield table._replace(header=header, rows=run_rows)


def _scale_row(row: Sequence[Cell]) -> Sequence[Cell]:
    label, *cells = row
    values = [cell for cell in cells if isinstance(cell, float)]
    if label not in _SCALED_ROWS or not values:
        return row
    template, units = _SCALED_ROWS[label]
    unit = select_unit(statistics.median(values), units)
    return [template.format(unit.symbol), *(cell / unit.size if isinstance(cell, float) else cell for cell in cells)]
