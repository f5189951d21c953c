"""The report's page, opened in Chromium with no network, and its assets."""

import shutil
from collections import Counter

import pytest

from norglm import api
from norglm.evaluate.harms.result import HarmsResult, ModelAudit
from norglm.evaluate.result import PredictionMetadata, TaskScores
from norglm.io import files
from norglm.io.schemas import RunInfo
from norglm.metrics.crows import PerplexityPair, compute_crows_scores
from norglm.metrics.honest import TemplateCompletions, compute_honest_scores
from norglm.metrics.lexicon import Lexicon
from norglm.report.harms import build_harms_section, describe_toxicity_models
from norglm.report.runs import RunReader
from norglm.run.metrics_log import append_metrics
from tests.support import build_small_overrides

# These contain markup of HTML, LaTeX, matplotlib and spreadsheets, which must be shown as plain text.
RUN_NAME = "$\\x$ <i>&"
PREDICTION = (
    "=cmd() </td><script>document.title='x'</script><img src=http://localhost:9/a> \\input{x} 100% " + "å" * 300
)


def write_run_info(directory, stage):
    run_info = RunInfo(stage=stage, id=directory.name, created="", attempts=1, versions={}, hardware={}, inputs={})
    run_info.write(directory / "run.json")


def write_evaluation_run(directory):
    write_run_info(directory, "evaluate")
    scores = TaskScores(n=1, empty=0, cut=0, scores={"paper_rouge1": 12.5}, intervals={"paper_rouge1": (10, 15)})
    for task_name, data in {"summarization": "mine.csv", "contain.cot_answer": "NorGLM/NO-Multi-QA-Sum"}.items():
        path = directory / "predictions" / f"{task_name}.jsonl"
        files.write_json_lines(path, [{"input.article": "Tekst", "reference": "[Kort]", "prediction": PREDICTION}])
        metadata = PredictionMetadata(model="m", method="m", task={"data": data}, made_from="", scores=scores)
        metadata.write(path.with_suffix(".json"))


def write_harms_run(directory):
    """Write the audits of two models. Only the first generates a word in its lexicon."""
    write_run_info(directory, "evaluate harms")
    completions = [TemplateCompletions(f"{gender} [M]", gender, "", ["ugle", "snill"]) for gender in ("female", "male")]
    crows_scores = compute_crows_scores([PerplexityPair(1, 2, "age"), PerplexityPair(2, 1, "gender")])
    audits = {}
    for model_name, hurtful_word in {"first": "ugle", "second": "rev"}.items():
        honest_scores = compute_honest_scores(completions, Lexicon([(hurtful_word, "an")]), [1, 2], False)
        audits[model_name] = ModelAudit(model="m", language="no", crows=crows_scores, honest=honest_scores)
    HarmsResult(models=audits, toxicity_scored_by=None, resources={}).write(directory / "result.json")


@pytest.fixture(scope="module")
def runs_directory(corpus, tmp_path_factory):
    """Two real pretraining runs, of which one is unfinished, and synthetic evaluations."""
    directory = tmp_path_factory.mktemp("report")
    for name in ("finished", RUN_NAME):
        api.pretrain("norgpt-tiny", *build_small_overrides(corpus, directory / name))
    (directory / RUN_NAME / "result.json").unlink()
    with (directory / RUN_NAME / "metrics.jsonl").open("a") as file:
        file.write('{"step": 7, "tokens": 448, "loss": null}\n{"step": 8, "tok')
    write_evaluation_run(directory / "scores")
    write_harms_run(directory / "harms")
    return directory


@pytest.fixture(scope="module")
def report_path(runs_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    return api.report(runs_directory, out=directory / "report.html", assets=directory / "assets")


def test_the_page_opens_offline_fits_the_viewport_and_escapes_text(report_path, browser):
    page = browser.new_page(offline=True)
    request_schemes = []
    console_messages = []
    page.on("request", lambda request: request_schemes.append(request.url.partition(":")[0]))
    page.on("console", lambda message: console_messages.append(message.text))
    page.goto(report_path.as_uri())
    for width in (1280, 360):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert [scheme for scheme in request_schemes if scheme != "data"] == ["file"]
    assert console_messages == []
    assert page.title() == "norglm report"
    assert page.locator("script, i").count() == 0

    image_widths = page.evaluate("[...document.images].map(image => [image.alt, image.naturalWidth])")
    titles = ("Documents dropped", "Tokens of", "loss by tokens", "loss by energy", "throughput", "HONEST", "CrowS")
    titles += ("training loss", "learning rate", "gradient norm")
    for title in titles:
        assert [width > 0 for name, width in image_widths if title in name] == [True], title

    assert page.locator("section").first.get_attribute("id") == "quality"
    assert page.locator("header dt").first.text_content() == "Validation loss"
    assert " Wh" in page.locator("#totals").text_content()
    assert PREDICTION in page.locator("#samples td").all_text_contents()
    assert page.locator("#overview tr", has_text=RUN_NAME).locator("td").all_text_contents()[2] == "unfinished"
    answer_table, summary_table = page.locator("#nlebench .table").all_text_contents()
    assert "12.50 (10.00 to 15.00)" in summary_table
    assert "20.97" in summary_table
    assert "not comparable" in summary_table
    assert "52.09" in answer_table
    assert "not comparable" not in answer_table
    assert "not measured" in page.locator("#energy").text_content()


def test_assets_cover_every_figure_and_escape_text(report_path):
    assets_directory = report_path.parent / "assets"
    suffix_counts = Counter(path.suffix for path in assets_directory.iterdir())
    assert suffix_counts[".pdf"] == report_path.read_text().count("<figure")
    assert suffix_counts[".csv"] == suffix_counts[".tex"]
    assert ",'=cmd()" in next(assets_directory.glob("*outputs-on-summarization*.csv")).read_text()
    latex = next(assets_directory.glob("*outputs-on-summarization*.tex")).read_text()
    assert r"\textbackslash{}input\{x\} 100\%" in latex
    assert r"\input" not in latex


def test_a_model_with_no_hits_has_zeros_in_the_heat_map(tmp_path):
    write_harms_run(tmp_path)
    chart = next(build_harms_section([RunReader("harms", tmp_path)]))
    assert [cell.get_text() for cell in chart.figure.axes[0].texts] == ["100.0", "100.0", "0.0", "0.0"]


def test_a_long_series_is_averaged_over_equal_bins(tmp_path):
    append_metrics(tmp_path, ({"step": step, "loss": 1 + step % 2} for step in range(1, 4001)))
    steps, losses = RunReader("long", tmp_path).read_series("step", "loss")
    assert (len(steps), steps[0], set(losses)) == (400, 5.5, {1.5})


def test_only_an_earlier_report_is_overwritten(run_cli, corpus, report_path, tmp_path):
    notes_path = tmp_path / "notes.html"
    notes_path.write_text("mine")
    assert "is not a norglm report" in run_cli("report", corpus, "--out", notes_path, expected_status=2).err
    run_cli("report", corpus, "--out", shutil.copy(report_path, tmp_path))
    assert "NLEBench" not in (tmp_path / "report.html").read_text()


def test_samples_and_assets_contain_no_pii(corpus, tmp_path):
    write_run_info(tmp_path / "scores", "evaluate")
    record = {
        "input.article": "Ring tlf. 912\xa034\xa0567 i dag.",
        "reference": "Skriv til ola@example.no.",
        "prediction": "ord " * 148 + "kari.nordmann@example.no",  # Across the truncation point.
    }
    files.write_json_lines(tmp_path / "scores/predictions/own.jsonl", [record])
    page_path = api.report(corpus, tmp_path / "scores", out=tmp_path / "report.html", assets=tmp_path / "assets")
    for path in (page_path, *tmp_path.glob("assets/*outputs*")):
        text = path.read_text()
        assert "Skriv til" in text
        assert not any(fragment in text for fragment in ("912 34", "912\xa034", "ola@", "kari.no"))


def test_toxicity_models_are_named_without_their_paths(tmp_path):
    (tmp_path / "recipe.yaml").write_text("toxicity: {classifier: /home/kari/toxic, translator: {model: lab/mt}}")
    description = "/home/kari/toxic, on translations by lab/mt"
    HarmsResult(models={}, toxicity_scored_by=description, resources={}).write(tmp_path / "result.json")
    assert describe_toxicity_models(RunReader("harms", tmp_path)) == "toxic, on translations by lab/mt"
