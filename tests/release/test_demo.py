import re
import signal
import subprocess
import sys

import httpx
import pytest

from taskiter_runner.cli import main

TASKITER = [sys.executable, "-c", "import sys, taskiter_runner.cli; sys.exit(taskiter_runner.cli.main())"]


@pytest.mark.e2e
def test_the_demo_runs_a_whole_job_and_then_what_has_changed_and_keeps_the_ui_up_until_interrupted():
    def hear_ctrl_c():  # A background job of a shell inherits the order to ignore it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    command = [*TASKITER, "demo", "--items", "150", "--keep"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, preexec_fn=hear_ctrl_c) as demo:
        try:
            output = ""
            while "Ctrl-C" not in output and (line := demo.stdout.readline()):
                output += line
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


@pytest.mark.parametrize("items", ["0", "-5", "many", "2.5", "1000001"])
def test_a_wrong_number_of_items_is_refused(items, capsys):
    with pytest.raises(SystemExit):
        main(["demo", "--items", items])
    assert "is not a whole number from 1 to 1,000,000" in capsys.readouterr().err
