"""Writes a project's annotations as JSON Lines files that the other subcommands read."""

from contextlib import ExitStack, closing
from pathlib import Path

import filelock

from norglm.annotate.config import ProjectConfig
from norglm.annotate.database import DATABASE_NAME, Database
from norglm.annotate.progress import compute_item_progress
from norglm.annotate.tasks import TASKS
from norglm.io import files


def get_export_path(config: ProjectConfig, name: str) -> Path:
    return Path(config.out, f"{name}.jsonl")


def write_exports(config: ProjectConfig) -> dict[Path, int]:
    """Write one snapshot of the database, and return each file's record count. The server may be running."""
    task = TASKS[config.task]
    paths = {name: get_export_path(config, name) for name in task.export_names}
    record_counts = dict.fromkeys(paths.values(), 0)
    with ExitStack() as stack:
        stack.enter_context(filelock.FileLock(Path(config.out, ".exports.lock")))
        database = stack.enter_context(closing(Database(Path(config.out, DATABASE_NAME))))
        stack.enter_context(database.transaction())
        streams = {}
        for name, path in paths.items():
            temporary_path = stack.enter_context(files.write_atomically(path))
            streams[name] = stack.enter_context(temporary_path.open("wb"))

        active_ids = {annotator.id for annotator in database.list_annotators(config.annotators)}
        for item_id, fields, annotations in database.iterate_annotated_items():
            progress = compute_item_progress(annotations, task.is_shared, config.required_count, active_ids)
            for name, record in task.build_export_records(item_id, fields, annotations, progress.is_complete):
                streams[name].write(files.encode_json_line(record))
                record_counts[paths[name]] += 1
    return record_counts
