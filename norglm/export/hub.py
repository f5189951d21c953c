"""`norglm publish`: uploads a model, an adapter or a GGUF file to a repository of the Hugging Face Hub."""

from pathlib import Path

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi
from huggingface_hub.errors import LocalTokenNotFoundError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx  # type: ignore[attr-defined]  # httpx or httpx2, by its version.

import norglm
from norglm.errors import UserError
from norglm.io.hub import matches_hub_id
from norglm.models.export_record import WEIGHT_FILE_NAME
from norglm.models.path_resolution import ADAPTER_CONFIG_NAME
from norglm.run.lineage import read_run_info
from norglm.run.model_card import FILE_NAME as CARD_NAME
from norglm.run.progress import log_info
from norglm.run.publishing import collect_public_files
from norglm.tasks.config import TASK_FILE

# Like an earlier model's weights, these files would be loaded with the new model if they stayed in the repository.
_REPLACED_NAMES = (
    *("config.json", ADAPTER_CONFIG_NAME, "generation_config.json", TASK_FILE),
    *("chat_template.jinja", "additional_chat_templates", "special_tokens_map.json", "added_tokens.json"),
)


def publish_model(path: Path, repo_id: str, is_public: bool = False, base_model: str | None = None) -> str:
    """Upload `path` to the repository `repo_id` in one commit, and return the repository's URL."""
    if not matches_hub_id(repo_id, require_namespace=True):
        raise UserError(f"The repository should have the form NAMESPACE/NAME, but is {repo_id}.")
    is_gguf = path.suffix == ".gguf" and path.is_file()
    if is_gguf and base_model:
        raise UserError(f"--base-model is for an adapter, and {path} is not one.")
    if is_gguf:
        public_files = _collect_gguf_files(path)
    else:
        public_files = collect_public_files(path / "model" if read_run_info(path) else path, base_model)

    client = HfApi(token=True)  # True makes a missing token an error before any request.
    try:
        url = client.create_repo(repo_id, private=not is_public, exist_ok=True)
        repository = client.model_info(repo_id)
        if not (repository.private or is_public):
            raise UserError(
                f"{repo_id} is a public repository, so nothing was uploaded. Pass --public to upload to it."
            )
        existing_names = [file.rfilename for file in repository.siblings or ()]
        model_names = list(filter(_is_model_file, existing_names))
        stale_names = [] if is_gguf else [name for name in model_names if name not in public_files]
        if is_gguf and model_names and CARD_NAME in existing_names:  # That card describes the model directory.
            public_files.pop(CARD_NAME, None)
        log_info(f"Uploading {path} to the {'private' if repository.private else 'public'} repository {repo_id}")
        additions = [CommitOperationAdd(name, content) for name, content in public_files.items()]
        operations: list[CommitOperation] = [*map(CommitOperationDelete, stale_names), *additions]
        client.create_commit(repo_id, operations, commit_message=f"Upload with norglm {norglm.__version__}")
    except LocalTokenNotFoundError:
        raise UserError("Publishing needs a token with write access. Run `hf auth login`, or set HF_TOKEN.") from None
    except (httpx.HTTPError, OfflineModeIsEnabled, ValueError, RuntimeError) as error:
        raise UserError(f"Could not publish to {repo_id}: {' '.join(str(error).split())}") from None
    if is_public and repository.private:
        log_info(f"{repo_id} already existed, and stays private. Its settings page can make it and its history public.")
    return str(url)


def _collect_gguf_files(path: Path) -> dict[str, Path | bytes]:
    from norglm.export.gguf_card import build_repository_card  # A directory needs no `gguf` package.

    if card := build_repository_card(path):
        return {path.name: path, CARD_NAME: card}
    log_info(f"{path} has no model card. `norglm export` stores that of the model's {CARD_NAME}.")
    return {path.name: path}


def _is_model_file(name: str) -> bool:
    return name.partition("/")[0] in _REPLACED_NAMES or bool(WEIGHT_FILE_NAME.fullmatch(name))
