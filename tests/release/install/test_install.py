"""Installing as a user does, into new environments. These tests download packages; `make test-install` runs them."""

import io
import os
import re
import signal
import subprocess
import sys
import tarfile
import zipfile
from importlib.metadata import version

import httpx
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
def elsewhere(tmp_path):
    """The options of a process that runs outside the checkout."""
    env = {**os.environ, "AIRFLOW_HOME": str(tmp_path / "airflow")}
    return {"cwd": tmp_path, "env": env, "text": True, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}


@pytest.fixture
def call(elsewhere):
    return lambda *command: subprocess.run(command, **elsewhere)


def files_of_wheel(dist):
    with zipfile.ZipFile(next(dist.glob("*.whl"))) as wheel:
        return {name: wheel.read(name) for name in wheel.namelist() if name.partition("/")[0] in PACKAGES}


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


def check_smallest_demo(programs, call):
    demo = call(programs / "taskiter", "demo", "--items", "1")
    assert demo.returncode == 0, demo.stdout
    assert demo.stdout.count("The search index has 1 document\n") == 2
    assert f"The Dag is in {programs.parent}/" in demo.stdout


def test_the_wheel_runs_the_demo_which_keeps_the_ui_up_until_interrupted(install, call, elsewhere, dist):
    def hear_ctrl_c():  # A background job of a shell inherits the order to ignore it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    programs = install(next(dist.glob("*.whl")).as_uri(), version("apache-airflow-core"))
    assert check_install(programs, call) == files_of_wheel(dist)
    command = [programs / "taskiter", "demo", "--items", "150", "--keep"]
    with subprocess.Popen(command, preexec_fn=hear_ctrl_c, **elsewhere) as demo:
        try:
            output = ""
            while "Ctrl-C" not in output and (line := demo.stdout.readline()):
                output += line
            assert f"The Dag is in {programs.parent}/" in output, output
            first, second = output.split("The second night: 3 documents edited and 1 removed")
            assert "150/150 done (100%), 1 failed" in first
            assert "with 14,900 tokens, and refused 0\n  The search index has 149 documents" in first
            assert "Dead letter: 0000075.txt at the step split: UnicodeDecodeError" in first
            assert "with 360 tokens, and refused 0\n  The search index has 148 documents" in second
            assert re.search(r"\.expand\(\) +[\d.]+ items/s.*\n\.iterate\(\) +[\d.,]+ items/s", output)
            server = re.search(r"tab: (http://127.0.0.1:\d+)/dags/nightly/runs/\w+/tasks/index/plugin/", output)[1]
            login = {"username": "admin", "password": re.search(r"password (\w+)", output)[1]}
            assert httpx.post(f"{server}/auth/token", json=login, trust_env=False).is_success
        finally:
            demo.send_signal(signal.SIGINT)
    assert demo.returncode == 0
    with pytest.raises(httpx.ConnectError):
        httpx.get(server, trust_env=False)


def test_the_sdist_installs_the_wheels_files_and_runs_the_demo(install, call, dist):
    programs = install(next(dist.glob("*.tar.gz")).as_uri(), version("apache-airflow-core"))
    assert check_install(programs, call) == files_of_wheel(dist)
    check_smallest_demo(programs, call)


def test_the_git_url_installs_every_committed_file_of_the_packages_and_runs_the_demo(install, call, checkout):
    archive = subprocess.run(["git", "archive", "HEAD"], cwd=checkout, capture_output=True, check=True).stdout
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        committed = {
            found[1]: tar.extractfile(file).read()
            for file in tar
            if file.isfile() and (found := re.fullmatch(r"(?:\w+/)??(taskiter_\w+/.+)", file.name))
        }
    programs = install(f"git+{checkout.as_uri()}", version("apache-airflow-core"))
    assert check_install(programs, call) == committed
    check_smallest_demo(programs, call)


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
