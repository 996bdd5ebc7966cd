"""The tests share one cluster, and the last of them leaves it a worker short."""

import subprocess
from collections import Counter
from contextlib import suppress

import psutil
import pytest

from taskiter_conformance.stack import in_dag_file
from taskiter_runner.task.spread.dealing import in_runs

pytestmark = [pytest.mark.needs("initdb", "redis-server"), pytest.mark.timeout(600)]


def notes(stack, kind):
    """Return (index, worker) for each time that an item was started, or stored."""
    file = stack.home / kind
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [(int(index), worker) for index, worker in map(str.split, lines)]


def kill_machine(worker):
    main = psutil.Process(worker.pid)
    processes = [main, *main.children(recursive=True)]
    for end in (psutil.Process.suspend, psutil.Process.kill):  # So that none of them sees another go.
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                end(process)


@pytest.mark.parametrize("component", ["scheduler", "api-server"])
def test_the_server_lacks_the_package(stack, component):
    command = [stack.python[component], "-c", "import taskiter_runner"]
    answer = subprocess.run(command, env=stack.env, cwd=stack.home, capture_output=True, text=True)
    assert "No module named 'taskiter_runner'" in answer.stderr


if in_dag_file():
    import os
    import time
    from pathlib import Path

    from airflow.sdk import dag, get_current_context, task
    from airflow.sdk.exceptions import AirflowRuntimeError
    from airflow.sdk.execution_time import task_runner
    from pydantic import BaseModel

    ITEMS, SHARES = 2000, 4
    FOLDER = Path(os.environ["AIRFLOW_HOME"])

    def note(kind, index):
        with (FOLDER / kind).open("a") as file:
            file.write(f"{index} {os.environ['WORKER']}\n")

    class NoSuchRequest(BaseModel):
        type: str = "NoSuchRequest"

    @dag
    def supervisors():
        @task
        def ask(x):
            try:
                task_runner.SUPERVISOR_COMMS.send(NoSuchRequest())
            except AirflowRuntimeError:  # A stock supervisor never answers.
                return f"{os.environ['WORKER']} answered"

        @task
        def joined(*answers):
            return [answer for (answer,) in answers]

        joined(*(ask.override(task_id=name, queue=name).iterate(x=[1]) for name in ("first", "second")))

    supervisors()


def test_each_worker_loads_the_entry_point_and_the_patched_supervisor(workers, dags):
    assert dags.trigger("supervisors").wait().xcom("joined") == ["first answered", "second answered"]


if in_dag_file():

    @dag
    def killed_midway():
        @task
        def numbers():
            return list(range(ITEMS))

        # An item's success callback fires once its outcome is stored.
        @task(task_concurrency=1, retries=1, on_success_callback=lambda context: note("stored", context["ti"].index))
        def square(x):
            note("started", x)
            while x >= ITEMS // 2 and not (FOLDER / "go_on").exists():
                time.sleep(0.1)
            return [get_current_context()["ti"].index, x * x]

        @task
        def listed(values):
            return list(values)

        listed(square.spread(across=SHARES).iterate(x=numbers()))

    killed_midway()


def test_the_shares_of_a_killed_worker_resume_on_the_other(workers, dags):
    run = dags.trigger("killed_midway")
    dags.wait_until(lambda: len(notes(dags, "stored")) == 1000, "each share to store its first half")
    shares = [in_runs(number, 4, 2000) for number in range(4)]
    share_of = {index: number for number, own in enumerate(shares) for index in own}
    lost = {share_of[index] for index, worker in notes(dags, "stored") if worker == "first"}
    assert len(lost) == 2

    kill_machine(workers["first"])
    (dags.home / "go_on").touch()

    assert run.wait().xcom("listed") == [[x, x * x] for x in range(2000)]
    assert [run.tries[f"square__shares[{n}]"] for n in range(4)] == [2 if n in lost else 1 for n in range(4)]
    starts = Counter(index for index, _ in notes(dags, "started"))
    assert {index for index, count in starts.items() if count > 1} == {
        min(x for x in shares[n] if x >= 1000) for n in lost
    }
