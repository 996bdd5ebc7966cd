"""Installing as a user does, into new environments. These tests download packages; `make test-install` runs them."""

import io
import os
import re
import subprocess
import sys
import tarfile
from importlib.metadata import version

import pytest

pytestmark = [pytest.mark.needs("uv", "git"), pytest.mark.timeout(900)]

PACKAGES = ["taskiter_runner", "taskiter_comms", "taskiter_supervisor", "taskiter_conformance"]

PLAIN_DAG = """
from airflow.sdk import DAG, task
with DAG("plain"):
    task(lambda values: sum(values), task_id="total")(task(lambda x: x * 2, task_id="double").expand(x=[1, 2]))
"""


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
def call(tmp_path):
    env = {**os.environ, "AIRFLOW_HOME": str(tmp_path / "airflow")}
    options = {"cwd": tmp_path, "env": env, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return lambda *command: subprocess.run(command, **options)


def check_install(programs, call):
    """Return the contents of the installed packages' files, by path."""
    [packages] = programs.parent.glob("lib/python*/site-packages")
    assert [name for name in PACKAGES if not (packages / name / "py.typed").exists()] == []
    [licence] = packages.glob("airflow_taskiter-*.dist-info/licenses/LICENSE")
    assert "Apache License" in licence.read_text()
    assert call(programs / "taskiter", "--version").stdout == f"airflow-taskiter {version('airflow-taskiter')}\n"
    doctor = call(programs / "taskiter", "doctor")
    assert doctor.returncode == 0, doctor.stdout
    files = [path for name in PACKAGES for path in (packages / name).rglob("*") if "__pycache__" not in path.parts]
    return {str(path.relative_to(packages)): path.read_bytes() for path in files if path.is_file()}


def test_the_wheel_runs_the_demo_and_the_sdist_installs_the_same_files(install, call, dist):
    programs = install(next(dist.glob("*.whl")).as_uri(), version("apache-airflow-core"))
    of_wheel = check_install(programs, call)
    demo = call(programs / "taskiter", "demo", "--items", "200")
    assert demo.returncode == 0, demo.stdout
    assert "The search index has 199 documents" in demo.stdout

    programs = install(next(dist.glob("*.tar.gz")).as_uri(), version("apache-airflow-core"))
    assert check_install(programs, call) == of_wheel


def test_the_git_url_installs_every_committed_file_of_the_packages(install, call, checkout):
    archive = subprocess.run(["git", "archive", "HEAD"], cwd=checkout, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        committed = {
            found[1]: tar.extractfile(file).read()
            for file in tar
            if file.isfile() and (found := re.fullmatch(r"(?:\w+/)??(taskiter_\w+/.+)", file.name))
        }
    programs = install(f"git+{checkout.as_uri()}", version("apache-airflow-core"))
    assert check_install(programs, call) == committed


def test_on_airflow_3_2_plain_dags_run_and_iterate_says_what_it_needs(install, call, dist, tmp_path):
    # That release's Execution API fails to start with later versions of these, with or without this package.
    of_its_day = ["cadwyn==6.2.2", "fastapi==0.136.3", "pydantic==2.13.4", "starlette==1.2.1", "svcs==25.1.0"]
    programs = install(next(dist.glob("*.whl")).as_uri(), "3.2.2", *of_its_day)
    (dags := tmp_path / "airflow" / "dags").mkdir(parents=True)
    (dags / "plain.py").write_text(PLAIN_DAG)

    [warning] = call(programs / "python", "-c", "import airflow, airflow.sdk").stdout.splitlines()
    assert "Other tasks are not affected" in warning
    for command in (["db", "migrate"], ["dags", "test", "plain"]):
        done = call(programs / "airflow", *command)
        assert done.returncode == 0, done.stdout
    assert "Returned value was: 6" in done.stdout

    for node in ("task(lambda x: x, task_id='t')", "BaseOperator.partial(task_id='t')"):
        source = f"from airflow.sdk import DAG, BaseOperator, task\nwith DAG('iterated'): {node}.iterate(x=[1])"
        # At exit Airflow would warn of a task that was never mapped.
        refused = call(programs / "python", "-W", "ignore::UserWarning", "-c", source)
        assert refused.returncode == 1
        assert "needs Airflow 3.3 or 3.4, and this is 3.2" in refused.stdout.splitlines()[-1]
