"""Python environments that differ from this one only in whether they hold this distribution."""

from __future__ import annotations

import sysconfig
import venv
from importlib.metadata import distribution
from pathlib import Path


def copy_environment(folder: Path, *, with_package: bool) -> Path:
    """Make a virtual environment of links to this one's packages and return its Python."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    ours = {file.parts[0] for file in distribution("airflow-taskiter").files or ()}
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if with_package or entry.name not in ours:
            (packages / entry.name).symlink_to(entry)
    return folder / "bin" / "python"
