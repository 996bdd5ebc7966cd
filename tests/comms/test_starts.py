import os
import sys

from taskiter_conformance.proxy import Fault, Proxy

DAGS = "dags/starts.py"

# What sudo does that matters here, without its privileges: a child with only the first three descriptors.
SUDO = f"""#!{sys.executable}
import os, subprocess, sys
sys.exit(subprocess.call(sys.argv[5:], env={{**os.environ, "SUDO_TARGET": sys.argv[4]}}))
"""

# The start that Airflow uses on macOS, and with [core] execute_tasks_new_python_interpreter.
FORK_AND_EXEC = """
import sys
from airflow.sdk.execution_time import execute_workload, supervisor
supervisor._FORK_EXEC_PLATFORMS = {sys.platform}
execute_workload.main()
"""


def test_a_task_that_does_not_iterate_keeps_the_stock_channel(dags):
    run = dags.trigger("a_task_that_does_not_iterate_keeps_the_stock_channel", held=True)
    run.execute("observe").wait()  # The scheduler's workers have the runner imported.
    assert run.xcom("observe") == {"stdin_is_the_channel": True, "our_threads": False, "our_imports": False}


def test_channel_all_holds_through_fork_and_exec_and_a_change_of_user(dags, tmp_path):
    (tmp_path / "sudo").write_text(SUDO)
    (tmp_path / "sudo").chmod(0o755)
    run = dags.trigger("impersonated", held=True)
    with Proxy(dags.url) as proxy:
        other = proxy.add(Fault("GET */variables/missing"))
        held = proxy.add(Fault("GET */variables/held", hold=other.hit))  # Only concurrent serving gets past these two.
        other.hold = held.hit
        env = {
            "AIRFLOW__CORE__EXECUTION_API_SERVER_URL": f"{proxy.url}/execution/",
            "AIRFLOW__TASKITER__CHANNEL": "all",
            "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
        }
        command = [sys.executable, "-c", FORK_AND_EXEC, "--json-string", run.workload("as_another_user")]
        assert dags.spawn("supervisor", *command, env=env).wait(120) == 0
    assert run.xcom("as_another_user") == {
        "stdin_is_the_channel": False,
        "our_threads": True,
        "our_imports": True,
        "values": ["default", "default"],
        "sudo_user": "nobody",
    }
    assert "logged after the change of user" in run.log("as_another_user")
