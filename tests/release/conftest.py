import subprocess
from pathlib import Path

import pytest

from taskiter_conformance.stack import find_program


@pytest.fixture(scope="session")
def checkout():
    return Path(__file__).parents[2]


@pytest.fixture(scope="session")
def uv():
    return lambda *arguments: subprocess.run([find_program("uv"), "--quiet", *arguments], check=True)


@pytest.fixture(scope="session")
def dist(uv, checkout, tmp_path_factory):
    """A folder with the sdist, and the wheel that was built from it."""
    folder = tmp_path_factory.mktemp("dist")
    uv("build", checkout, "--out-dir", folder)
    return folder
