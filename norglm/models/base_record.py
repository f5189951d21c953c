"""Records in an adapter's directory which weights it was trained on."""

from contextlib import suppress
from pathlib import Path

from norglm.io.hub import find_model_file
from norglm.io.schemas import CorruptFileError, RunInfo, VersionedModel
from norglm.models.loading import ModelSource

_FILE_NAME = "base_model.json"
# By stage, the key in the `inputs` of run.json that has the base model's fingerprint.
_INPUT_KEYS = {"finetune": "model", "rlhf rl": "weights"}


class BaseRecord(VersionedModel):
    weights_fingerprint: str


def write_base_record(adapter_directory: Path, base: ModelSource) -> None:
    BaseRecord(weights_fingerprint=base.hash_weights()).write(adapter_directory / _FILE_NAME)


def matches_base(adapter_location: str, base: ModelSource) -> bool | None:
    """Return whether the adapter was trained on the weights of `base`, or None if that is not recorded."""
    if path := find_model_file(adapter_location, _FILE_NAME):
        return BaseRecord.read(path).weights_fingerprint == base.hash_weights()
    # Release 0.1.0 has the fingerprint in the run directory only. That of a hub model is its commit.
    directory = Path(adapter_location).resolve()
    if directory.name == "adapter" and directory.is_dir() and base.is_directory:
        with suppress(CorruptFileError):  # Other programs write a run.json too.
            run_info = RunInfo.read_if_exists(directory.parent / "run.json")
            if run_info and not run_info.hub_model and run_info.stage in _INPUT_KEYS:
                return run_info.inputs[_INPUT_KEYS[run_info.stage]] == base.compute_fingerprint()
    return None
