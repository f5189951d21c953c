"""`norglm report`: writes runs and their ancestors as one self-contained HTML page."""

import base64
import itertools
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path

import jinja2
import matplotlib

import norglm
from norglm.energy.report import EnergyReport
from norglm.errors import UserError
from norglm.io import files
from norglm.io.tables import Table, format_cell
from norglm.report import charts, evaluation, harms, noreval, quality, training
from norglm.report.charts import Chart
from norglm.report.energy import build_energy_section, describe_totals
from norglm.report.ranking import StageRanking, rank_runs
from norglm.report.runs import RunReader
from norglm.run import lineage

_GENERATOR_TAG = b'<meta name="generator" content="norglm">'


def write_report(
    run_paths: Sequence[str | Path], output_path: str | Path = "report.html", assets_directory: str | Path | None = None
) -> Path:
    """Write the page and return its path. `assets_directory` gets each figure and table as a separate file."""
    output_path = Path(output_path).expanduser()
    run_lineage = lineage.resolve_lineage(list(map(Path, run_paths)))
    if output_path.exists() and not _is_report(output_path):
        raise UserError(f"{output_path} exists and is not a norglm report. Choose another --out.")
    runs = [RunReader(name, directory) for name, directory in run_lineage.runs.items()]
    energy = run_lineage.build_energy_report()
    rankings = rank_runs(runs)

    with matplotlib.rc_context(charts.RC_PARAMS):
        sections = _build_sections(runs, rankings, energy)
        files.write_text(output_path, _render_html(sections, rankings, energy))
        if assets_directory:
            _write_assets(Path(assets_directory).expanduser(), itertools.chain.from_iterable(sections.values()))
    return output_path


def _is_report(path: Path) -> bool:
    with path.open("rb") as file:
        return _GENERATOR_TAG in file.read(1000)


def _build_sections(
    runs: list[RunReader], rankings: list[StageRanking], energy: EnergyReport
) -> dict[str, list[Chart | Table]]:
    """Return the charts and tables of each non-empty section, by its heading. Results precede diagnostics."""
    sections: dict[str, list[Chart | Table]] = {
        "Quality": list(quality.build_quality_section(rankings)),
        "RLHF": list(training.build_rlhf_section(runs)),
        "NorEval": list(noreval.build_noreval_section(runs)),
        "NLEBench": list(evaluation.build_scores_section(runs)),
        "Harms": list(harms.build_harms_section(runs)),
        "Samples": list(evaluation.build_samples_section(runs)),
        "Training": list(training.build_training_section(rankings)),
        "Corpus": list(training.build_corpus_section(runs)),
        "Energy": list(build_energy_section(energy)),
        "Overview": list(training.build_overview_section(runs)),
    }
    return {heading: elements for heading, elements in sections.items() if elements}


def _render_html(sections: dict[str, list[Chart | Table]], rankings: list[StageRanking], energy: EnergyReport) -> str:
    loader = jinja2.PackageLoader("norglm.report", ".")
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters |= {"encode_data_url": _encode_data_url, "format_cell": format_cell}
    environment.filters["group_charts"] = lambda elements: itertools.groupby(elements, _is_chart)
    timestamp = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    template = environment.get_template("page.html")
    return template.render(
        sections=sections,
        headlines=list(quality.build_headlines(rankings)),
        totals=describe_totals(energy),
        version=norglm.__version__,
        timestamp=timestamp,
    )


def _is_chart(element: Chart | Table) -> bool:
    return isinstance(element, Chart)


def _encode_data_url(chart: Chart) -> str:
    # An SVG in an <img> element cannot run scripts, and a reader can save it.
    return f"data:image/svg+xml;base64,{base64.b64encode(chart.render_figure('svg')).decode()}"


def _write_assets(directory: Path, elements: Iterable[Chart | Table]) -> None:
    for index, element in enumerate(elements, start=1):
        slug = "-".join(re.findall(r"[a-z0-9]+", element.title.lower()))[:80]
        stem = f"{index:02}-{slug}"
        if isinstance(element, Chart):
            with files.write_atomically(directory / f"{stem}.pdf") as temporary_path:
                temporary_path.write_bytes(element.render_figure("pdf"))
        else:
            files.write_text(directory / f"{stem}.csv", element.as_format("csv") + "\n")
            files.write_text(directory / f"{stem}.tex", element.as_format("latex") + "\n")
