import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from taskiter_conformance.stack import Stack, StackError

OWNER = """
import signal, subprocess, sys
from taskiter_conformance.stack import Stack

signal.signal(signal.SIGINT, signal.default_int_handler)
with Stack(components=[]) as stack:
    shell = stack.spawn("shell", "sh", "-c", "sleep 300 & echo $!", stdout=subprocess.PIPE)
    print(stack.home, int(shell.stdout.readline()), flush=True)
    sys.stdin.read()
"""


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_nothing_is_left_however_the_owner_ends(ending):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", OWNER], text=True, **pipes) as owner:
        home, orphan = owner.stdout.readline().split()
        assert is_alive(int(orphan))
        owner.send_signal(ending)
        owner.stderr.read()  # The janitor holds this pipe until it is done.
    assert not is_alive(int(orphan))
    assert not Path(home).exists()


def test_a_component_that_cannot_start_is_reported_and_cleaned_up():
    stack = Stack(components=["api-server"], config={"api.workers": "plenty"})
    with pytest.raises(StackError, match=r"(?s)ended with exit code 2.*plenty"), stack:
        pass
    assert not stack.home.exists()


def test_the_users_own_airflow_is_out_of_reach(monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    monkeypatch.setenv("AIRFLOW_CONFIG", str(tmp_path / "airflow.cfg"))
    monkeypatch.setenv("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", f"sqlite:///{tmp_path}/own.db")
    with Stack(components=[], config={"common.io.xcom_objectstorage_path": "file://{home}/xcoms"}) as stack:
        assert not [name for name, value in stack.env.items() if str(tmp_path) in value]
        assert stack.env["AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH"] == f"file://{stack.home}/xcoms"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"components": ["webserver"]}, "unknown components"),
        ({"python": {"schedular": "python"}}, "unknown components"),
        ({"database": "oracle"}, "'postgresql' or 'mysql'"),
        ({"config": {"parallelism": 1}}, "lacks its section"),
    ],
)
def test_a_wrong_option_is_named(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        Stack(**options)
