import shlex
from pathlib import Path
from typing import Annotated

import typer


def copy_templates(
    directory: Annotated[Path, typer.Argument(metavar="DIR", help="A new or an existing directory.")],
) -> None:
    """Copy the recipes, launch scripts and site files to a directory, for editing. Existing files are kept."""
    from norglm.config.loader import get_bundled_directory
    from norglm.io import files
    from norglm.slurm.sites import get_shipped_sites

    template_paths = [
        path
        for name in ("recipes", "launch", "data_prep")
        for path in sorted(get_bundled_directory(name).iterdir())
        if path.suffix in (".py", ".yaml")
    ]
    template_paths += get_shipped_sites().values()
    written_count = 0
    for template_path in template_paths:
        destination = directory.expanduser() / template_path.parent.name / template_path.name
        if not destination.exists():
            files.write_text(destination, template_path.read_text(encoding="utf-8"))
            written_count += 1
        elif destination.read_bytes() != template_path.read_bytes():
            print(f"Kept your {destination}")
    next_command = f"cd {shlex.quote(str(directory))} && norglm plan recipes/norgpt-369m-fast.yaml"
    print(f"Wrote {written_count} files. Next: {next_command}")
