"""Opens a project's output directory: checks and locks it, and adds the annotators and items that are new."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from norglm.annotate.config import ProjectConfig
from norglm.annotate.database import DATABASE_NAME, Database, ItemFields
from norglm.annotate.exports import get_export_path, write_exports
from norglm.annotate.locking import check_host, lock_project
from norglm.annotate.project import Project
from norglm.annotate.tasks import TASKS
from norglm.errors import UserError
from norglm.run.progress import log_info
from norglm.tasks import reading

MAX_ITEM_CHARACTERS = 1_000_000


@contextmanager
def open_project(config: ProjectConfig, reset_names: Sequence[str] = ()) -> Iterator[Project]:
    """Lock `config.out` and yield its project. The logins in `reset_names` get new links."""
    if unknown_names := set(reset_names) - {*config.annotators, "coordinator"}:
        raise UserError(f"--reset-link {min(unknown_names)} should be coordinator, or a name in annotators.")
    directory = Path(config.out)
    database_path = directory / DATABASE_NAME
    if database_path.exists():
        check_host(directory)
        _check_task(config)
    else:
        _check_unused_directory(config)
    items = _read_items(config)

    directory.mkdir(parents=True, exist_ok=True)
    with lock_project(directory):
        if not database_path.exists():
            Database.create_file(database_path, config.task)
        with closing(Database(database_path)) as database:
            with database.transaction():
                database.add_annotators(config.annotators)
                for name in reset_names:
                    database.reset_token(name if name in config.annotators else "")
                item_ids = database.add_items(items)
            database.sync_to_disk()
            del items  # The generator's frame would keep them in memory for as long as the server runs.
            if duplicate_count := len(item_ids) - len(set(item_ids)):
                log_info(f"data: skipped {duplicate_count:,} duplicate items.")
            yield Project(config, database, item_ids)


def export_project(config: ProjectConfig) -> dict[Path, int]:
    """Write the exports without reading `config.data`, and return each file's record count."""
    directory = Path(config.out)
    if not (directory / DATABASE_NAME).is_file():
        raise UserError(f"{directory} has no {DATABASE_NAME}. Check out, or run the command without --export first.")
    check_host(directory)
    _check_task(config)
    return write_exports(config)


def _read_items(config: ProjectConfig) -> list[ItemFields]:
    skipped_counts = Counter[str]()
    items = reading.collect_rows(TASKS[config.task].read_items(config, skipped_counts), "data", allow_empty=True)
    skipped_summary = ", ".join(f"{count:,} {reason}" for reason, count in skipped_counts.items())
    if not items:
        raise UserError(f"data has no usable item (skipped: {skipped_summary or 'none'}). Check its columns.")
    for index, fields in enumerate(items):
        if (length := len(json.dumps(fields, ensure_ascii=False))) > MAX_ITEM_CHARACTERS:
            raise UserError(
                f"data: item {index + 1:,} has {length:,} characters, and the maximum is {MAX_ITEM_CHARACTERS:,}."
            )
    if skipped_summary:
        log_info(f"data: skipped {skipped_summary}.")
    return items


def _check_unused_directory(config: ProjectConfig) -> None:
    """Reject a new project whose exports would replace existing files, or that is inside a run directory."""
    export_paths = [get_export_path(config, name) for name in TASKS[config.task].export_names]
    # SQLite would apply the write-ahead log of a deleted database to the new one.
    for path in [*export_paths, Path(config.out, "run.json"), Path(config.out, f"{DATABASE_NAME}-wal")]:
        if path.exists():
            raise UserError(f"{config.out} has {path.name} and no {DATABASE_NAME}. Set out to another directory.")


def _check_task(config: ProjectConfig) -> None:
    with closing(Database(Path(config.out, DATABASE_NAME))) as database:
        if database.task_name != config.task:
            raise UserError(f"task is {config.task}, but {config.out} has {database.task_name}. Choose another out.")
