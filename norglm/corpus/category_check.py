"""Checks that each pattern in `doc_types` and each name in `subreddits` matches a document."""

from collections import defaultdict
from collections.abc import Mapping

from norglm.config.loader import list_bundled_recipes, load_config
from norglm.corpus.config import CorpusRecipe, FormatName
from norglm.corpus.preflight import CorpusJob
from norglm.corpus.source_formats import matches_category
from norglm.corpus.workspace import FilterRecord
from norglm.errors import UserError
from norglm.run.progress import log_info

_CATEGORY_FIELDS: dict[FormatName, str] = {"ncc": "doc_types", "reddit": "subreddits"}


def check_category_patterns(job: CorpusJob, filter_records: Mapping[str, FilterRecord]) -> None:
    """Reject a pattern that matches no document, since a misspelt pattern would silently drop documents.

    A top-level pattern may match in any of the sources that inherit it.
    """
    patterns_by_key: dict[str, list[str]] = {}
    categories_by_key: dict[str, set[str]] = defaultdict(set)
    for partition in job.partitions:
        record = filter_records[partition.name]
        if record.selected_categories is None:
            return
        source = job.recipe.sources.get(partition.source)
        for format_name in _CATEGORY_FIELDS.keys() & {file_record.format for file_record in record.files.values()}:
            field_name = _CATEGORY_FIELDS[format_name]
            is_overridden = source and field_name in source.model_fields_set
            key = f"sources.{partition.source}.{field_name}" if is_overridden else field_name
            patterns_by_key[key] = getattr(partition.config, field_name) or []
            categories_by_key[key].update(record.selected_categories)
    for key, patterns in patterns_by_key.items():
        unmatched_patterns = [
            pattern
            for pattern in patterns
            if not any(matches_category(category, pattern) for category in categories_by_key[key])
        ]
        if not unmatched_patterns:
            continue
        message = f"{key}: {', '.join(unmatched_patterns)} matches no document."
        if patterns != _load_paper_doc_types():
            raise UserError(f"{message} Correct or remove it. {job.recipe.out}/dropped has samples with other values.")
        log_info(message)  # The paper's list covers all of NCC, and a subset of NCC is valid input.


def _load_paper_doc_types() -> list[str] | None:
    source = load_config(CorpusRecipe, list_bundled_recipes()["corpus-norglm"], []).sources["ncc"]
    return source.doc_types if source else None
