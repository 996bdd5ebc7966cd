"""Installing as a user does, into new environments. These tests download packages; `make test-install` runs them."""

import io
import re
import signal
import subprocess
import tarfile
import zipfile
from importlib.metadata import version

import httpx
import pytest

pytestmark = [pytest.mark.needs("uv", "git"), pytest.mark.timeout(900)]

PACKAGES = ["taskiter_runner", "taskiter_comms", "taskiter_supervisor", "taskiter_conformance"]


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
