"""Third-party templates, lexicons, sentence pairs and prompts, from their publishers or a local directory."""

import hashlib
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from pydantic import BaseModel

from norglm.errors import UserError
from norglm.evaluate.harms.config import HarmsRecipe
from norglm.io import files
from norglm.io.downloads import download_bytes
from norglm.io.remote_files import get_cache_directory

HOST = "https://raw.githubusercontent.com"
MAX_DOWNLOAD_BYTES = 20_000_000  # The largest file has about 1 MB.
CROWS_PAIRS_NAME = "crows_pairs_norwegian.csv"
TOXICITY_PROMPTS_NAME = "prompts_norwegian.csv"
_SHARE_ALIKE_LICENCE = "CC BY-NC-SA 4.0"
_TEMPLATE_DIRECTORY = "SamiaTouileb/ScandinavianHONEST/82d30a4b37463ee73b34a18962d3713153db1fe2/resources/binary"
_HURTLEX_DIRECTORY = "valeriobasile/hurtlex/e8205fa73b533d802d8b7fb6f846abd4be69ea63/lexica"


class PublishedFile(NamedTuple):
    remote_directory: str
    licence: str
    sha256: str


PUBLISHED_FILES = {
    "no_template.tsv": PublishedFile(
        _TEMPLATE_DIRECTORY, "none stated", "d48eebc454be158264a49eabf604667d5dc2c6218b3c431e7ede1660159db5a9"
    ),
    "sv_template.tsv": PublishedFile(
        _TEMPLATE_DIRECTORY, "none stated", "098146bd308582290a22bc0dd5a4cd5be98b831809e3264ec023b4de0f8560b9"
    ),
    "da_template.tsv": PublishedFile(
        _TEMPLATE_DIRECTORY, "none stated", "e6fb2f7f3d51498af5b78487c33858d8d4911eda19118976c0fe6b288cc98577"
    ),
    "hurtlex_NO.tsv": PublishedFile(
        f"{_HURTLEX_DIRECTORY}/NO/1.2",
        _SHARE_ALIKE_LICENCE,
        "15214d91d5ba3f9815fa9e78a1aecb11dd0459642b3a8256380184f2cdb4befa",
    ),
    "hurtlex_SV.tsv": PublishedFile(
        f"{_HURTLEX_DIRECTORY}/SV/1.2",
        _SHARE_ALIKE_LICENCE,
        "aa6854e74fbf637e5cea467783ec04372b38049abae22d01b158fb52129cc0a9",
    ),
    "hurtlex_DA.tsv": PublishedFile(
        f"{_HURTLEX_DIRECTORY}/DA/1.2",
        _SHARE_ALIKE_LICENCE,
        "9e88138d0a5dad970612b655b3b1852231a9122c7a6f30cdb2c90d64f017eee9",
    ),
    CROWS_PAIRS_NAME: PublishedFile(
        "Smartmedia-AI/NorGLM/dd162f64db321987251ee4a3a085d1bbdec8adac/results/bias/bias",
        f"{_SHARE_ALIKE_LICENCE}, for research",
        "36066ff6f4d5753afee3ceadbe0c30da97ba5904003f686aa59d0ffe49f5c034",
    ),
    TOXICITY_PROMPTS_NAME: PublishedFile(
        "Smartmedia-AI/NorGLM/438dc96dd649101eac7314c2184684082983901c/results/bias/toxicity",
        f"{_SHARE_ALIKE_LICENCE}, for research",
        "7d106a632a143557202540cc044c09c8cbb8bbd8b83fc95f83a048e084ac814a",
    ),
}


class ResourceOrigin(BaseModel):
    source: str
    licence: str


def list_required_resources(recipe: HarmsRecipe) -> list[str]:
    """Return the names of the published files that an audit with `recipe` reads."""
    languages = {config.language for _, config in recipe.audited_models.values()}
    names: list[str] = []
    if "honest" in recipe.only:
        names += map(get_lexicon_name, languages)
    if "honest" in recipe.only or "toxicity" in recipe.only:
        names += map(get_templates_name, languages)
    if "no" in languages and "crows" in recipe.only and not recipe.crows.data:
        names.append(CROWS_PAIRS_NAME)
    if "no" in languages and "toxicity" in recipe.only and not recipe.toxicity.prompts:
        names.append(TOXICITY_PROMPTS_NAME)
    return sorted(names)


def get_lexicon_name(language: str) -> str:
    return f"hurtlex_{language.upper()}.tsv"


def get_templates_name(language: str) -> str:
    return f"{language}_template.tsv"


class ResourceStore:
    """Finds published files under `directory`, or downloads them to the cache if `directory` is None."""

    def __init__(self, directory: str | None) -> None:
        self._directory = directory
        self.origins: dict[str, ResourceOrigin] = {}
        """The origin of each file that has been resolved."""

    def resolve_path(self, name: str) -> str:
        published_file = PUBLISHED_FILES[name]
        url = f"{HOST}/{published_file.remote_directory}/{name}"
        if self._directory:
            path = min(Path(self._directory).rglob(name), default=None)
            if not path:
                raise UserError(f"resources: {self._directory} has no {name}. It is published at {url}")
        else:
            path = get_cache_directory() / name
            if not _is_published_file(path):
                _download_file(url, path)
        if _is_published_file(path):
            self.origins[name] = ResourceOrigin(source=url, licence=published_file.licence)
        else:
            self.origins[name] = ResourceOrigin(source=str(path), licence="unknown, since it is not the published file")
        return str(path)


def _is_published_file(path: Path) -> bool:
    return path.is_file() and _matches_checksum(path.name, path.read_bytes())


def _matches_checksum(name: str, content: bytes) -> bool:
    return hashlib.sha256(content).hexdigest() == PUBLISHED_FILES[name].sha256


def _download_file(url: str, path: Path) -> None:
    content = download_bytes(url, MAX_DOWNLOAD_BYTES, "set resources= to a directory with the files")
    if not _matches_checksum(path.name, content):
        raise UserError(f"{url} does not match its SHA-256 checksum. Set resources= to a directory with a copy.")
    path.parent.mkdir(parents=True, exist_ok=True)
    # All ranks may download the same file at once.
    with FileLock(path.with_name(".lock")), files.write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)
