"""Determines from a model's ancestors whether NorEval's test sets were removed from its training data."""

from collections.abc import Collection, Iterator
from pathlib import Path

from norglm.evaluate.noreval.result import Decontamination
from norglm.io.schemas import Manifest, RunInfo
from norglm.run.lineage import find_parent_directory, find_source_run


def check_decontamination(model_location: str, task_names: Collection[str]) -> Decontamination:
    """`task_names` are the evaluated tasks, all of whose test sets must have been removed."""
    run_directory = find_source_run(Path(model_location))
    inputs = list(_iterate_training_inputs(run_directory, set())) if run_directory else []
    manifests = [manifest for _, manifest in inputs if manifest]
    unchecked_names = list(dict.fromkeys(name for name, manifest in inputs if not manifest))
    if not manifests:
        description = "It is unknown whether the model's training data was decontaminated against NorEval."
        return Decontamination(status="unknown", description=description)
    if not any(manifest.decontaminated_tasks for manifest in manifests):
        return Decontamination(status="no", description="The model's corpus was not decontaminated against NorEval.")

    unchecked_tasks = [
        name for name in task_names if not all(name in manifest.decontaminated_tasks for manifest in manifests)
    ]
    sentences = ["The model's corpus was decontaminated against NorEval."]
    if unchecked_tasks:
        sentences.append(f"That does not cover all of its corpora for {', '.join(unchecked_tasks)}.")
    if unchecked_names:
        sentences.append(f"These other inputs were not checked: {', '.join(unchecked_names)}.")
    return Decontamination(status="yes" if len(sentences) == 1 else "partial", description=" ".join(sentences))


def _iterate_training_inputs(run_directory: Path, visited: set[Path]) -> Iterator[tuple[str, Manifest | None]]:
    """Yield the name of each input of the run and its ancestors, with its manifest if it is a known corpus."""
    visited.add(run_directory)
    run_info = RunInfo.read(run_directory / "run.json")
    yield from ((name, None) for name in run_info.outside)
    for parent in run_info.parents.values():
        name = Path(parent.path).name
        directory = find_parent_directory(parent, run_directory)
        if not directory:
            yield name, None
        elif manifest := Manifest.read_if_exists(directory / "manifest.json"):
            # The corpus may have been prepared again since the model was trained on it.
            yield name, manifest if manifest.fingerprint in run_info.inputs.values() else None
        elif directory not in visited:
            yield from _iterate_training_inputs(directory, visited)
