"""The recipe of `norglm prepare`."""

import difflib
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from norglm.config.base import (
    Config,
    Count,
    Fixed,
    FixedByContent,
    Free,
    Location,
    Metadata,
    OneOrMore,
    Recipe,
    ResumePolicy,
)
from norglm.config.stage import Stage
from norglm.corpus.text.language_codes import DEFAULT_LANGUAGES, LANGUAGE_CODES, SOURCE_CODE_LANGUAGE
from norglm.corpus.text.pii import PiiType
from norglm.corpus.text.quality import CODE_RULES, RULES, Profile
from norglm.energy.config import EnergyConfig
from norglm.harness.config import TaskSelectionConfig
from norglm.io.readers import TextUnit
from norglm.slurm.config import PrepareSlurmConfig

FormatName = Literal["mc4", "oscar", "ncc", "hplt", "fineweb2", "reddit", "twitter", "plain"]
OscarWarning = Literal["tiny", "short_sentences", "header", "footer", "noisy", "adult"]
_CommaSeparated = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)


def _validate_rule_name(name: str) -> str:
    if name not in RULES:
        raise ValueError(f"should be a quality rule, such as {difflib.get_close_matches(name, RULES, 1, 0)[0]}")
    return name


def _validate_language(code: str) -> str:
    if code in LANGUAGE_CODES:
        return code
    hints = {"no": "Norwegian is nb and nn", SOURCE_CODE_LANGUAGE: "for source code, set profile=code"}
    hint = hints.get(code, ", ".join(LANGUAGE_CODES))
    raise ValueError(f"should be a language code that the identifier knows ({hint})")


def _validate_threshold_scope(scope: str) -> str:
    return scope if scope in ("all", SOURCE_CODE_LANGUAGE) else _validate_language(scope)


_Language = Annotated[str, AfterValidator(_validate_language)]
_ThresholdScope = Annotated[str, AfterValidator(_validate_threshold_scope)]
_RuleName = Annotated[str, AfterValidator(_validate_rule_name)]
_SourceName = Annotated[str, Field(pattern=r"^[^\W_][\w-]*$", max_length=100)]


# The dump of this class is hashed into the records in steps/. Adding a field makes every stored corpus stale.
class SourceConfig(Config):
    """How a source is read and filtered. At the top level of a recipe, these keys are the defaults of all sources."""

    resume_policy = ResumePolicy.FIXED_BY_CONTENT

    format: FormatName | None = None
    """Record format: `mc4`, `oscar`, `ncc`, `hplt`, `fineweb2`, `reddit`, `twitter` or `plain`. By default it is
    detected from the fields."""
    text_field: str | None = None
    """Name of the field or column that contains the document. By default `text`, and with `profile=code` the
    first of `content`, `code` and `text`."""
    text_unit: TextUnit | None = None
    """Unit of a text file that is one document: `paragraph` (up to a blank line), `line` or `file`. Required if a file
    has no blank line in its first 100 lines. By default `paragraph`."""
    doc_types: Annotated[list[str], _CommaSeparated] | None = None
    """NCC document types to keep, with `*` as a wildcard. By default all."""
    first_year: int | None = None
    """Earliest NCC publication year to keep. If this or `last_year` is set, documents without a year are dropped."""
    last_year: int | None = None
    """Latest NCC publication year to keep."""
    subreddits: Annotated[list[str], _CommaSeparated] | None = None
    """Subreddits to keep. By default all."""
    keep_warnings: Annotated[list[OscarWarning], _CommaSeparated] = []
    """OSCAR quality warnings that do not cause a document to be dropped. By default none."""
    mask: Annotated[list[PiiType], _CommaSeparated] = list(get_args(PiiType))
    """PII types to mask, from `email`, `handle`, `ip`, `national_id`, `account` and `phone`. `[]` masks nothing,
    which is the default for [source code](cleaning.md#source-code)."""
    languages: Annotated[list[_Language], _CommaSeparated, Field(min_length=1)] | None = list(DEFAULT_LANGUAGES)
    """[Codes of the languages](cleaning.md#language) to keep. `null` disables the language filter."""
    profile: Profile | None = None
    """Set of quality thresholds: `news`, `library`, `web`, `social` or `none`. By default the format determines it.
    `code` reads [source code](cleaning.md#source-code) and keeps it unchanged."""
    thresholds: dict[_ThresholdScope, dict[_RuleName, float | None]] = {}
    """Overrides of the profile's thresholds, by language or `all` and then by [rule](cleaning.md#quality):
    `thresholds.nn.too_short=30`. `null` disables a rule."""

    @model_validator(mode="after")
    def _check_threshold_scopes(self) -> Self:
        for scope, thresholds in self.thresholds.items():
            for rule in thresholds:
                if scope != "all" and (rule in CODE_RULES) != (scope == SOURCE_CODE_LANGUAGE):
                    raise ValueError(f"thresholds.{scope}.{rule} has no effect: the rule does not apply to {scope}")
        return self


class NamedSourceConfig(SourceConfig):
    input: FixedByContent[Annotated[list[Location], OneOrMore, Field(min_length=1)]]
    """Files, directories, globs or URLs of a source that has its own name and settings. `sources.NAME=null` removes
    a source."""
    licence: Metadata[str | None] = None
    """Licence of the source, which is recorded in the manifest."""
    priority: FixedByContent[int] = 0
    """Deduplication priority. Of two duplicates, the one from the source with the higher priority is kept."""

    @model_serializer(mode="wrap")
    def _serialize_set_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omit unset fields, so that the sources of a saved recipe still inherit its top-level defaults."""
        return {key: value for key, value in serialize(self).items() if key in self.model_fields_set}


NOREVAL_NAME = "noreval"


class DecontaminationConfig(Config):
    against: Annotated[list[Location], OneOrMore] = []
    """Benchmark data to decontaminate against, as files, directories, globs or URLs. `noreval` stands for NorEval's
    test sets."""
    noreval: TaskSelectionConfig = TaskSelectionConfig()
    ngram: int = Field(13, ge=4, le=100)
    """N-gram length in words. A document that shares an n-gram with a benchmark is dropped."""


class TokenizerConfig(Config):
    path: Location | None = None
    """Existing tokenizer to use instead of training one: a directory, a `tokenizer.json` or a hub id."""
    vocab_size: Count = Field(64_000, ge=257, le=1_000_000)  # The minimum is 256 bytes and the EOS token.
    """Vocabulary size of a trained tokenizer, from 257 to 1,000,000 tokens."""
    sample_characters: Count = 1_000_000_000
    """Maximum size of the tokenizer's training sample, in characters."""
    cores: Free[Count] = 8
    """Number of CPU cores of the Slurm job that trains the tokenizer."""


class RayConfig(Config):
    address: str = "local"
    """Address of the Ray cluster: `auto` or `HOST:PORT`. `local` starts a Ray instance on this machine."""


class CorpusRecipe(SourceConfig, Recipe):
    stage: Fixed[Literal[Stage.PREPARE]] = Stage.PREPARE
    input: FixedByContent[Annotated[list[Location], OneOrMore]] = []
    """A file, directory, glob or URL, or a list of them. Each entry is a source."""
    sources: FixedByContent[dict[_SourceName, NamedSourceConfig | None]] = {}
    max_bad_share: Free[float] = Field(0.01, ge=0, le=1)
    """Maximum fraction of invalid records in a source. A higher fraction is an error."""
    dedup: FixedByContent[Literal["near", "exact", "none"]] = "near"
    """Deduplication method: `near` (exact and MinHash), `exact` or `none`."""
    decontaminate: FixedByContent[DecontaminationConfig] = DecontaminationConfig()
    exclude_domains: FixedByContent[Annotated[list[Location], _CommaSeparated]] = []
    """[Domains to exclude](corpus.md#urls-and-excluded-domains) with their subdomains, or files that list them."""
    validation_share: FixedByContent[float] = Field(0.005, gt=0, lt=1)
    """Fraction of the documents in the validation split."""
    tokenizer: FixedByContent[TokenizerConfig] = TokenizerConfig()
    executor: Free[Literal["local", "slurm", "ray"]] = "local"
    """Where the workers run: `local`, `slurm` or `ray`."""
    workers: Free[Count | None] = None
    """Number of files to process in parallel, and on one machine the number of cores to use. By default all cores of
    the machine, or 64 on a cluster."""
    slurm: Free[PrepareSlurmConfig] = PrepareSlurmConfig()
    ray: Free[RayConfig] = RayConfig()
    energy: Metadata[EnergyConfig] = EnergyConfig()

    @model_validator(mode="after")
    def _require_input(self) -> Self:
        if not (self.input or any(self.sources.values())):
            raise ValueError("input is missing. Add it to the recipe, or pass input=..")
        return self

    def resolve_source_config(self, source: NamedSourceConfig) -> SourceConfig:
        """Return the settings of `source`, with the recipe's top-level value for each key that it does not set."""
        values = {
            key: getattr(source if key in source.model_fields_set else self, key) for key in SourceConfig.model_fields
        }
        # A mask for prose would corrupt code, where `@property` looks like a handle. The top-level mask is compared by
        # value, since a saved recipe sets every top-level key.
        has_top_level_code_mask = self.profile == "code" and self.mask != SourceConfig().mask
        if values["profile"] == "code" and not ("mask" in source.model_fields_set or has_top_level_code_mask):
            values["mask"] = []
        return SourceConfig(**values)
