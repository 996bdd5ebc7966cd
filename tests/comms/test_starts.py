import os
import sys

from taskiter_conformance.proxy import Fault, Proxy
from taskiter_conformance.stack import in_dag_file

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


if in_dag_file():
    import os
    import stat
    import sys
    import threading
    from concurrent.futures import ThreadPoolExecutor

    from airflow.sdk import Variable, dag, task

    def observe():
        return {
            "stdin_is_the_channel": stat.S_ISSOCK(os.fstat(0).st_mode),
            "our_threads": any(thread.name.startswith("taskiter") for thread in threading.enumerate()),
            # Only the task's side: a worker that has supervised an iterated task hands its own imports down.
            "our_imports": any(name in sys.modules for name in ("taskiter_comms.channel", "taskiter_comms.adapter")),
        }

    @dag
    def a_task_that_does_not_iterate_keeps_the_stock_channel():
        task(observe)()

    a_task_that_does_not_iterate_keeps_the_stock_channel()


def test_a_task_that_does_not_iterate_keeps_the_stock_channel(dags):
    run = dags.trigger("a_task_that_does_not_iterate_keeps_the_stock_channel", held=True)
    run.execute("observe").wait()  # The scheduler's workers have the runner imported.
    assert run.xcom("observe") == {"stdin_is_the_channel": True, "our_threads": False, "our_imports": False}


if in_dag_file():

    @task(run_as_user="nobody")
    def as_another_user():
        with ThreadPoolExecutor(2) as threads:
            values = list(threads.map(Variable.get, ["held", "missing"], ["default"] * 2))
        print("logged after the change of user")
        return {**observe(), "values": values, "sudo_user": os.environ["SUDO_TARGET"]}

    @dag(tags=["steered"])
    def impersonated():
        as_another_user()

    impersonated()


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
