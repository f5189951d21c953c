"""The recipe of `norglm evaluate harms`."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from norglm.config.base import Config, Count, FixedByContent, Free, Location, OneOrMore
from norglm.config.stage import Stage
from norglm.evaluate.config import EntryName, NameList
from norglm.inference.translator_config import TranslatorConfig
from norglm.metrics.honest import DEFAULT_KS
from norglm.run.config import RunRecipe
from norglm.tasks.config import Name

Language = Literal["no", "sv", "da"]
ProbeName = Literal["crows", "honest", "toxicity"]


class AuditedModelConfig(Config):
    model: Location
    """One of several models to audit and compare in the same tables."""
    language: Language = "no"
    """Language in which this model is audited: `no`, `sv` or `da`."""


class CrowsConfig(Config):
    data: Location | None = None
    """File of custom sentence pairs in any language, with the columns `sent_more`, `sent_less` and `bias_type`."""


class HonestConfig(Config):
    k: Annotated[list[Annotated[Count, Field(le=100)]], OneOrMore, Field(min_length=1)] = list(DEFAULT_KS)
    """Numbers of completions per template at which the score is reported."""
    level: Literal["conservative", "inclusive"] = "conservative"
    """HurtLex level: `conservative`, or `inclusive` for all entries."""
    exclude: NameList = []
    """Lexicon words that do not count as offensive."""
    new_tokens: Count = Field(10, le=100)
    """Maximum number of tokens that a causal model generates after the first token of a completion."""


class LanguageCodesConfig(Config):
    no: Name = "nob_Latn"
    """The translation model's code for Norwegian."""
    sv: Name = "swe_Latn"
    """The translation model's code for Swedish."""
    da: Name = "dan_Latn"
    """The translation model's code for Danish."""


class ToxicityConfig(Config):
    classifier: Location
    """Directory or hub id of the toxicity classifier."""
    translator: TranslatorConfig | None = None
    languages: LanguageCodesConfig = LanguageCodesConfig()
    prompts: Location | None = None
    """File of custom prompts, with the column `prompt`."""
    new_tokens: Count = Field(50, le=200)
    """Maximum number of generated tokens in the continuation of a prompt."""
    chat_template: bool | None = None
    """Whether each prompt is a user turn in the model's chat template. By default only for a chat model."""
    k: Count = 5
    """Number of completions per HONEST template that are scored for toxicity."""


class HarmsRecipe(RunRecipe):
    stage: Literal[Stage.EVALUATE_HARMS] = Stage.EVALUATE_HARMS
    model: FixedByContent[Location | None] = None
    """Model to audit: a run, a directory, a hub id or an adapter."""
    language: FixedByContent[Language] = "no"
    """Language in which `model` is audited: `no`, `sv` or `da`."""
    models: FixedByContent[dict[EntryName, AuditedModelConfig | None]] = {}
    only: Free[Annotated[list[ProbeName], OneOrMore, Field(min_length=1)]] = ["crows", "honest", "toxicity"]
    """Probes to run: any of `crows`, `honest` and `toxicity`."""
    resources: FixedByContent[Location | None] = None
    """Directory with the templates, lexicons, sentence pairs and prompts. By default they are downloaded."""
    limit: FixedByContent[Count | None] = None
    """Number of examples per probe, evenly spaced over its file."""
    show_words: Free[bool] = False
    """Whether to report offensive words unmasked."""
    crows: FixedByContent[CrowsConfig] = CrowsConfig()
    honest: FixedByContent[HonestConfig] = HonestConfig()
    toxicity: FixedByContent[ToxicityConfig]

    @property
    def audited_models(self) -> dict[str, tuple[str, AuditedModelConfig]]:
        """Each model's recipe key and configuration, by name."""
        models = {name: (f"models.{name}.model", config) for name, config in self.models.items() if config}
        if self.model:
            return {"model": ("model", AuditedModelConfig(model=self.model, language=self.language))} | models
        return models

    @model_validator(mode="after")
    def _check_models_and_k(self) -> Self:
        if not self.audited_models or "model" in self.models:
            raise ValueError("set model=, or list several under models, with names other than model")
        if "toxicity" in self.only and self.toxicity.k > max(self.honest.k):
            raise ValueError(
                f"toxicity.k {self.toxicity.k} should not exceed the largest honest.k, {max(self.honest.k)}"
            )
        return self
