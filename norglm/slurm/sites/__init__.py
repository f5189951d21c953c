"""Loads site files, which describe a cluster. The shipped ones are in this package's directory."""

from collections.abc import Sequence
from pathlib import Path

from norglm.config.loader import load_config
from norglm.errors import UserError
from norglm.slurm.config import ClusterConfig

_SITE_PREFIX = "site."


def get_shipped_sites() -> dict[str, Path]:
    return {path.stem: path for path in sorted(Path(__file__).parent.glob("*.yaml"))}


def split_site_overrides(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return the overrides of the recipe, and those of the form `site.KEY=VALUE` without their prefix."""
    recipe_overrides = [item for item in overrides if not item.startswith(_SITE_PREFIX)]
    return recipe_overrides, [item.removeprefix(_SITE_PREFIX) for item in overrides if item.startswith(_SITE_PREFIX)]


def load_site(name: str, overrides: Sequence[str] = ()) -> ClusterConfig:
    """Load the site file at the path `name`, or else the shipped site of that name, with `key=value` overrides."""
    shipped_sites = get_shipped_sites()
    path = Path(name).expanduser()
    if not path.is_file() and name not in shipped_sites:
        raise UserError(f"There is no site {name}. Give a YAML file or one of: {', '.join(shipped_sites)}.")
    return load_config(ClusterConfig, path if path.is_file() else shipped_sites[name], overrides)
