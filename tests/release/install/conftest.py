import os
import subprocess
import sys
from importlib.metadata import version

import pytest


@pytest.fixture(scope="module")
def install(uv, tmp_path_factory):
    """
    Install a requirement with the given Airflow, and return the environment's folder of programs.

    Each Airflow has one new environment, in which only this package is replaced. So Airflow is compiled once.
    """
    root = tmp_path_factory.mktemp("environments")

    def install(source, airflow, *constraints):
        if (venv := root / airflow).exists():
            uv("pip", "uninstall", "--python", venv, "airflow-taskiter")
            assert not any(venv.glob("lib/python*/site-packages/taskiter_*/__init__.py"))
        else:
            uv("venv", "--python", sys.executable, venv)
        # The apache-airflow package only pins its parts, and may lag behind them. The Makefile says which stands in.
        metapackage = version("apache-airflow") if airflow == version("apache-airflow-core") else airflow
        pins = [
            f"apache-airflow=={metapackage}",
            f"apache-airflow-core=={airflow}",
            f"apache-airflow-task-sdk==1{airflow[1:]}",
        ]
        if metapackage != airflow:
            (overrides := root / "airflow.txt").write_text("\n".join(pins))
            pins += ["--override", overrides]
        ours = f"airflow-taskiter[conformance] @ {source}"
        uv("pip", "install", "--python", venv, ours, *pins, *constraints)
        return venv / "bin"

    return install


@pytest.fixture
def elsewhere(tmp_path):
    """The options of a process that runs outside the checkout."""
    env = {**os.environ, "AIRFLOW_HOME": str(tmp_path / "airflow")}
    return {"cwd": tmp_path, "env": env, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}


@pytest.fixture
def call(elsewhere):
    return lambda *command: subprocess.run(command, **elsewhere)
