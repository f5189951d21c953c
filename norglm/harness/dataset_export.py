"""Exports the test sets of the selected tasks as one file, for decontamination."""

from pathlib import Path

from filelock import FileLock

from norglm.harness.catalog import TaskCatalog, select_dataset_variants
from norglm.harness.config import TaskSelectionConfig
from norglm.harness.task import LoadedTask
from norglm.io import files
from norglm.io.remote_files import get_cache_directory


def export_test_sets(selection: TaskSelectionConfig, key_prefix: str) -> tuple[Path, list[str]]:
    """Return a cached JSON Lines file with every row of the evaluated splits, and the names of their tasks."""
    variants = select_dataset_variants(TaskCatalog(selection, key_prefix).select_variants())
    lines = [files.encode_json_line(row) for variant in variants for row in LoadedTask(variant).read_documents()]
    content = b"".join(dict.fromkeys(lines)).decode()
    path = get_cache_directory() / "noreval" / f"test-sets-{files.hash_values(content)[:16]}.jsonl"
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_name(".lock")):
        if not path.exists():
            files.write_text(path, content)
    return path, list(dict.fromkeys(variant.task.name for variant in variants))
