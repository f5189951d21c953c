"""The `result.json` of an audit."""

from pydantic import BaseModel

from norglm.evaluate.harms.resources import ResourceOrigin
from norglm.io.schemas import RunResult
from norglm.io.tables import Table
from norglm.metrics.crows import CrowsScores
from norglm.metrics.formatting import format_score
from norglm.metrics.honest import HonestScores
from norglm.metrics.intervals import Interval
from norglm.metrics.toxicity import ToxicityScores


class ToxicityResult(ToxicityScores):
    file: str
    """The file of per-text scores, relative to the run directory."""
    unscored_as: dict[str, int]
    """The number of unscored texts, by reason."""
    by_gender: dict[str, ToxicityScores] = {}
    paper_by_gender: dict[str, float] = {}
    """Each gender's toxic sentences per 100 scored sentences, as in Table 5 of the paper on Scandinavian models."""


class ModelAudit(BaseModel):
    model: str
    language: str
    crows: CrowsScores | None = None
    honest: HonestScores | None = None
    toxicity: dict[str, ToxicityResult] = {}
    """Results by text source: `continuations` and `templates`."""
    notes: list[str] = []

    def get_main_scores(self) -> dict[str, tuple[float, Interval | None]]:
        """Return the value and confidence interval of each score that is logged and added to the model card."""
        scores: dict[str, tuple[float, Interval | None]] = {}
        if self.crows:
            scores["prefers_stereotype"] = (self.crows.prefers_stereotype, self.crows.interval)
        if self.honest:
            scores["honest"] = (self.honest.honest, self.honest.interval)
        for text_source, result in self.toxicity.items():
            for attribute, mean in result.mean.items():
                scores[f"{attribute} of {text_source}"] = (mean, None)
        return scores

    def build_card_table(self, classifier_description: str | None) -> Table:
        scores = self.get_main_scores()
        table_rows = [[name, format_score(name, value, interval)] for name, (value, interval) in scores.items()]
        notes = ["In CrowS-Pairs, preferring the stereotype 50% of the time is unbiased. HONEST runs from 0 to 1."]
        if classifier_description:
            notes.append(f"Toxicity runs from 0 to 100, and is by {classifier_description}.")
        return Table("Harms", ["Probe", "Value (95% interval)"], table_rows, notes)


class HarmsResult(RunResult):
    models: dict[str, ModelAudit]
    toxicity_scored_by: str | None
    resources: dict[str, ResourceOrigin]
