import os
import signal
from contextlib import suppress

import psutil
import pytest

from taskiter_conformance.stack import in_dag_file

DAGS = ["dags/kit.py", "dags/clock.py", "dags/parsed_once.py"]


def is_alive(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def contexts(runs):
    return runs("items_in_processes_have_their_context")


def values(run, name):
    return [value for _, value in run.xcom("seen")[name]["values"]]


def test_items_run_in_as_many_processes_as_the_concurrency_and_none_is_left(contexts, notes):
    pids = {each["pid"] for each in notes(contexts, "work", "start")}
    assert len(pids) == 2
    assert contexts.instances["work"]["pid"] not in pids
    assert not any(map(is_alive, pids))


def test_workers_are_forked_from_a_task_that_has_no_other_threads(contexts):
    assert contexts.log("work").count("Filling up the DagBag") == 1


def test_an_item_has_its_index_params_state_store_and_variables(contexts):
    assert values(contexts, "work") == [[index, "kg", x, "asked"] for index, x in enumerate([2, 4, 6])]


def test_pushed_xcoms_and_asset_events_come_back(contexts):
    assert values(contexts, "half") == [1, 2, 3]
    events = contexts.stack.api("GET", "/assets/events", params={"source_run_id": contexts.run_id})["asset_events"]
    assert sorted(event["extra"]["x"] for event in events) == [2, 4, 6]


def test_callbacks_see_the_arguments_and_what_was_pushed(contexts, notes):
    assert sorted((each["x"], each["pushed"]) for each in notes(contexts, "work", "callback")) == [
        (2, 1),
        (4, 2),
        (6, 3),
    ]


def test_logs_and_prints_carry_the_index_and_label(contexts):
    lines = contexts.log("work").splitlines()
    for index, x in enumerate([2, 4, 6]):
        assert lines.count(f"work[{index}] (x={x}): printed") == 1
        assert lines.count(f"work[{index}] (x={x}): logged") == 1


def test_an_operator_from_the_dag_file_is_rendered_and_its_long_lines_stay_whole(contexts):
    assert values(contexts, "greet") == [f"{index} kg {name}" for index, name in enumerate("abcdefgh")]
    logged = {record["event"] for record in contexts.log_records("greet")}
    assert all(f"greet[{index}]: greeting {name * 100_000}" in logged for index, name in enumerate("abcdefgh"))


def test_async_items_run_on_their_workers_one_loop(contexts):
    (first, *where), (second, *where_too) = values(contexts, "awaited")
    assert (first, second) == (0, 1)
    assert where == where_too
    assert where[0] != contexts.instances["awaited"]["pid"]


def test_a_deferring_item_waits_and_resumes_in_its_worker(contexts, notes):
    assert values(contexts, "deferring") == [each["pid"] for each in notes(contexts, "deferring", "waiting")]
    assert values(contexts, "deferring") != [contexts.instances["deferring"]["pid"]]


if in_dag_file("processes.py"):
    import asyncio
    import ctypes
    import itertools
    import logging
    import os
    import subprocess
    import threading
    import time

    from airflow.sdk import Asset, BaseOperator, Variable, dag, get_current_context, get_parsing_context, task
    from airflow.sdk.definitions.retry_policy import RetryDecision, RetryPolicy
    from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
    from airflow.sdk.log import mask_secret
    from clock import LONG, skip_ahead, skip_ahead_and_hold_the_gil
    from kit import Deferring, attempt, note, noted, seen

    from taskiter_runner import ItemPolicy

    MADE = Asset("made_in_a_process")

    def in_processes(width=2, **policy):
        return {"task_concurrency": width, "item_policy": ItemPolicy(run_in="process", **policy)}

    class Greet(BaseOperator):
        template_fields = ("greeting",)

        def __init__(self, *, greeting, name, **kwargs):
            super().__init__(**kwargs)
            self.greeting, self.name = greeting, name

        def execute(self, context):
            self.log.info("greeting %s", self.name * 100_000)
            return f"{self.greeting} {self.name}"

    class Stuck(BaseOperator):
        """An item that is not "quick" starts a program in a session of its own, and never ends."""

        def __init__(self, *, x, **kwargs):
            super().__init__(**kwargs)
            self.x, self.child = x, None

        def execute(self, context):
            note("start")
            if self.x == "quick" or attempt() > 1:
                return self.x
            self.child = subprocess.Popen(["sleep", "600"], start_new_session=True)
            note("stuck", child=self.child.pid)
            if self.x == "holds the GIL":
                skip_ahead_and_hold_the_gil()
            if self.x == "times out":
                skip_ahead()
            threading.Event().wait()

        def on_kill(self):
            note("on_kill", child=self.child.pid, variable=Variable.get("absent", default="answered"))

    @dag(params={"unit": "kg"})
    def items_in_processes_have_their_context():
        def succeeded(context):
            note("callback", x=context["x"], pushed=context["ti"].xcom_pull(key="half"))

        @task(outlets=[MADE], on_success_callback=succeeded, **in_processes(label="x={x}"))
        def work(x, lock, ti=None, params=None, outlet_events=None, task_state_store=None):
            note("start")
            while len({each["pid"] for each in noted("start")}) < 2:
                time.sleep(0.01)
            print("printed", end="")
            logging.getLogger(__name__).warning("logged")
            ti.xcom_push("half", x / 2)
            outlet_events[MADE].extra = {"x": x}
            task_state_store.set("mine", x)
            with lock:
                return [ti.index, params["unit"], task_state_store.get("mine"), Variable.get("absent", default="asked")]

        @task(**in_processes(1))
        async def awaited(x):
            await asyncio.sleep(0)
            return [get_current_context()["ti"].index, os.getpid(), id(asyncio.get_running_loop())]

        worked = work.partial(lock=threading.Lock()).iterate(x=[2, 4, 6])
        greet = Greet.partial(task_id="greet", greeting="{{ ti.index }} {{ params.unit }}", **in_processes(4))
        deferring = Deferring.partial(
            task_id="deferring", work=lambda x: os.getpid(), takes=lambda x: 0, **in_processes()
        )
        seen(
            {
                "work": worked,
                "half": worked["half"],
                "awaited": awaited.iterate(x=[0, 1]),
                "greet": greet.iterate(name=list("abcdefgh")).output,
                "deferring": deferring.iterate(x=[0]).output,
            }
        )

    items_in_processes_have_their_context()

    @dag
    def a_variable_that_one_process_writes_is_seen_by_the_next_item_of_another():
        @task(**in_processes())
        def work(x, run_id=None):
            def after(what):
                while not noted(what):
                    time.sleep(0.01)

            if x == "reads":
                Variable.get(run_id, default=None)
                note("read")
                after("written")
            elif x == "writes":
                after("read")
                Variable.set(run_id, "new")
                note("written")
                after("read again")
            else:
                note("read again", value=Variable.get(run_id, default=None))

        work.iterate(x=["reads", "writes", "reads again"])

    a_variable_that_one_process_writes_is_seen_by_the_next_item_of_another()


def test_a_variable_that_one_process_writes_is_seen_by_the_next_item_of_another(run, notes):
    ((before,), (after,)) = (notes(run, "work", what) for what in ("read", "read again"))
    assert (after["pid"], after["value"]) == (before["pid"], "new")


if in_dag_file("processes.py"):

    @dag
    def failures_in_processes():
        class Flaky(Exception):
            def __init__(self, *, code):
                super().__init__(f"code {code}")

        @task(
            map_index_template="{{ mine }}",
            **in_processes(tolerated_failures=9, retries=1, retry_delay=0, retry_on=Flaky),
        )
        def work(x):
            note("start")
            get_current_context()["mine"] = f"is {x}"
            if x == "segfault":
                ctypes.string_at(0)
            if x == "exit":
                if (child := os.fork()) == 0:  # It holds the worker's connections open.
                    time.sleep(600)
                note("forked", child=child)
                os._exit(7)
            if x == "skip":
                raise AirflowSkipException
            if x == "flaky" and attempt() == 1:
                raise Flaky(code=1)
            if x == "secret":
                mask_secret(secret := "-".join(["hunter", "two.three"]))
                raise ValueError(f"the password is {secret}")
            return x

        seen({"work": work.iterate(x=["a", "segfault", "exit", "skip", "flaky", "secret", threading.Lock(), "z"])})

    failures_in_processes()


def test_a_crashed_process_fails_its_item_only(runs, notes):
    run = runs("failures_in_processes")
    result = run.xcom("seen")["work"]
    assert result["values"] == [[0, "a"], [4, "flaky"], [7, "z"]]
    errors = {index: error for index, _, error in result["failures"]}
    assert errors.keys() == {1, 2, 5, 6}
    assert errors[1].startswith("WorkerDied: the worker process was ended by signal 11")
    assert "in string_at" in run.log("work")
    assert errors[2] == "WorkerDied: the worker process exited with code 7"
    assert not is_alive(notes(run, "work", "forked")[0]["child"])


def test_retry_on_knows_a_class_that_is_defined_inside_the_dag(runs, notes):
    starts = [each["index"] for each in notes(runs("failures_in_processes"), "work", "start")]
    assert sorted(starts) == [0, 1, 2, 3, 4, 4, 5, 7]


def test_a_failure_has_the_label_and_the_masks_that_the_worker_made(runs):
    failures = runs("failures_in_processes").xcom("seen")["work"]["failures"]
    assert [5, "is secret", "ValueError: the password is ***"] in failures


def test_an_item_that_cannot_be_pickled_fails_with_the_way_out(runs):
    index, _, error = runs("failures_in_processes").xcom("seen")["work"]["failures"][-1]
    assert index == 6
    assert "_thread.lock" in error
    assert "partial()" in error


if in_dag_file("processes.py"):

    class Noting(RetryPolicy):
        def evaluate(self, exception, **_):
            note("policy", error=repr(exception))
            return RetryDecision.default()

    @dag
    def an_error_from_a_process_keeps_its_meaning():
        def failed(context):
            note("callback", error=repr(context["exception"]), cause=repr(context["exception"].__cause__))

        @task(retries=1, retry_policy=Noting(), on_failure_callback=failed, **in_processes(retries=3))
        def work(x):
            note("start")
            raise AirflowFailException("for good") from KeyError(x)

        work.iterate(x=["k"])

    an_error_from_a_process_keeps_its_meaning()


def test_an_error_from_a_process_keeps_its_meaning(run, notes):
    assert (run.states, run.tries) == ({"work": "failed"}, {"work": 1})
    assert len(notes(run, "work", "start")) == 1
    assert [each["error"] for each in notes(run, "work", "policy")] == ["AirflowFailException('for good')"]
    assert [(each["error"], each["cause"]) for each in notes(run, "work", "callback")] == [
        ("AirflowFailException('for good')", "KeyError('k')")
    ]
    assert any("processes.py" in line and line.endswith("in work") for line in run.log("work").splitlines())


if in_dag_file("processes.py"):

    @dag
    def a_timeout_kills_the_process_and_its_children():
        stuck = Stuck.partial(task_id="work", **in_processes(1, timeout=LONG, retries=1, retry_delay=0))
        seen({"work": stuck.iterate(x=["times out", "holds the GIL", "quick"]).output})

    a_timeout_kills_the_process_and_its_children()


def test_a_timeout_kills_the_process_and_its_children(run, notes):
    assert values(run, "work") == ["times out", "holds the GIL", "quick"]
    stuck = notes(run, "work", "stuck")
    assert len(stuck) == 2
    assert not any(is_alive(each["pid"]) or is_alive(each["child"]) for each in stuck)
    assert [each["index"] for each in notes(run, "work", "on_kill")] == [0]


if in_dag_file("processes.py"):

    def as_each_worker_starts(dag_id, action):
        if get_parsing_context().dag_id == dag_id:
            depth = itertools.count(1)  # The task forks the fork server, and that forks the workers.
            os.register_at_fork(after_in_child=lambda: next(depth) == 2 and action())

    @dag
    def an_attempt_begins_only_once_its_worker_is_up():
        as_each_worker_starts("an_attempt_begins_only_once_its_worker_is_up", skip_ahead)
        seen({"work": task(lambda x: x, task_id="work", **in_processes(1, timeout=LONG)).iterate(x=["a", "b"])})

    an_attempt_begins_only_once_its_worker_is_up()


def test_an_attempt_begins_only_once_its_worker_is_up(run):
    assert run.states["work"] == "success"
    assert values(run, "work") == ["a", "b"]


if in_dag_file("processes.py"):

    @dag
    def a_worker_that_dies_as_it_starts_fails_its_item_only():
        as_each_worker_starts("a_worker_that_dies_as_it_starts_fails_its_item_only", lambda: os._exit(7))
        seen({"work": task(lambda x: x, task_id="work", **in_processes(tolerated_failures=2)).iterate(x=["a", "b"])})

    a_worker_that_dies_as_it_starts_fails_its_item_only()


def test_a_worker_that_dies_as_it_starts_fails_its_item_only(run):
    errors = [error for _, _, error in run.xcom("seen")["work"]["failures"]]
    assert errors == ["WorkerDied: the worker process exited with code 7"] * 2


if in_dag_file("processes.py"):

    @dag
    def a_shared_value_that_a_process_changes_fails_the_task():
        @task(**in_processes(1))
        def work(x, table):
            if x == 2:
                table.append(x)

        work.partial(table=list(range(100_000))).iterate(x=range(3))

    a_shared_value_that_a_process_changes_fails_the_task()


def test_a_shared_value_that_a_process_changes_fails_the_task(run):
    assert run.states == {"work": "failed"}
    assert "an item of work tried to change the argument 'table'" in run.log("work")


def stuck_run(dags, notes):
    run = dags.trigger("stopped_processes")
    dags.wait_until(lambda: len(notes(run, "work", "stuck")) == 2)
    process = run.process("work")
    return run, process, [each.pid for each in process.children(recursive=True)]


@pytest.mark.parametrize("signalled", ["the task", "every process"])
def test_a_stop_calls_on_kill_once_where_the_operator_lives_and_keeps_finished_work(dags, notes, signalled):
    run, process, family = stuck_run(dags, notes)
    for pid in [process.pid, *(family if signalled == "every process" else [])]:
        with suppress(ProcessLookupError):
            os.kill(pid, signal.SIGTERM)
    assert run.wait().tries == {"work": 2}
    assert run.states == {"work": "success"}
    killed, stuck = (notes(run, "work", what) for what in ("on_kill", "stuck"))
    assert sorted((each["pid"], each["child"], each["variable"]) for each in killed) == sorted(
        (each["pid"], each["child"], "answered") for each in stuck
    )
    starts = sorted((each["try"], each["index"]) for each in notes(run, "work", "start"))
    assert starts == [(1, 0), (1, 1), (1, 2), (2, 1), (2, 2), (2, 3)]
    assert not any(map(is_alive, family))


@pytest.mark.parametrize("killed", ["the task", "the task and the fork server"])
def test_no_process_outlives_a_task_that_is_killed_outright(dags, notes, killed):
    run, process, family = stuck_run(dags, notes)
    assert len(family) == 5
    if killed == "the task and the fork server":  # The workers are then on their own, as when they notice first.
        process.suspend()
        process.children()[0].kill()
    process.kill()
    dags.wait_until(lambda: not any(map(is_alive, family)), timeout=30)
    assert run.wait().states == {"work": "success"}
    assert not notes(run, "work", "on_kill")


def test_a_worker_that_alone_is_told_to_stop_takes_its_children_with_it(dags, notes):
    run, process, _ = stuck_run(dags, notes)
    stuck = notes(run, "work", "stuck")[0]
    os.kill(stuck["pid"], signal.SIGTERM)
    dags.wait_until(lambda: not is_alive(stuck["child"]), timeout=30)
    assert [each["child"] for each in notes(run, "work", "on_kill")] == [stuck["child"]]
    process.terminate()
    assert run.wait().states == {"work": "success"}


def test_the_loss_of_the_fork_server_fails_the_try_and_leaves_no_process(dags, notes):
    run, process, family = stuck_run(dags, notes)
    process.children()[0].kill()
    assert run.wait().tries == {"work": 2}
    assert "the process that starts the worker processes has died" in run.log("work", 1)
    assert not any(map(is_alive, family))


if in_dag_file("processes.py"):

    @dag(tags=["steered"])
    def stopped_processes():
        Stuck.partial(task_id="work", retries=1, **in_processes()).iterate(x=["quick", "blocked", "blocked", "quick"])

    stopped_processes()

    @dag(tags=["steered"])
    def stopped_deferral():
        Deferring.partial(task_id="work", work=str, takes=lambda x: 600, **in_processes()).iterate(x=[0])

    stopped_deferral()


def test_a_stop_cancels_the_trigger_in_a_worker(dags, notes):
    run = dags.trigger("stopped_deferral")
    dags.wait_until(lambda: notes(run, "work", "waiting"))
    run.process("work").terminate()
    assert run.wait().states == {"work": "failed"}
    assert len(notes(run, "work", "trigger killed")) == 1


def test_a_dag_file_that_a_worker_cannot_parse_fails_the_task_with_the_cause(run):
    assert run.states == {"work": "failed"}
    assert "has to parse the Dag file again, as the task has threads (listener)" in run.log("work")


if in_dag_file("gil.py"):
    import ctypes
    import os
    import re
    import signal
    import subprocess
    import time
    from datetime import timedelta

    from airflow.sdk import dag, get_parsing_context, task
    from kit import note

    from taskiter_runner import ItemPolicy
    from taskiter_runner.engine.attempt import Attempt

    RUNNING = get_parsing_context().dag_id

    def hold_the_gil():
        ctypes.PyDLL(None).sleep(600)

    @dag
    def an_item_that_holds_the_gil_past_its_timeout_ends_the_try():
        stored = []
        if RUNNING == "an_item_that_holds_the_gil_past_its_timeout_ends_the_try":
            os.environ["AIRFLOW__TASKITER__CHECKPOINT_SECONDS"] = "0.1"
            Attempt.time_left = lambda *_: 600  # No item times out just because the machine is slow.

        @task(retries=1, task_concurrency=1, item_policy=ItemPolicy(timeout=0.5), on_success_callback=stored.append)
        def work(x, ti=None):
            note("start")
            if x == "stuck" and ti.try_number == 1:
                while not stored:
                    time.sleep(0.01)
                note("stuck", child=subprocess.Popen(["sleep", "600"], start_new_session=True).pid)
                hold_the_gil()

        work.iterate(x=["quick", "stuck"])

    an_item_that_holds_the_gil_past_its_timeout_ends_the_try()


def test_an_item_that_holds_the_gil_past_its_timeout_ends_the_try(run, notes):
    assert (run.states, run.tries) == ({"work": "success"}, {"work": 2})
    assert [(each["try"], each["index"]) for each in notes(run, "work", "start")] == [(1, 0), (1, 1), (2, 1)]
    complaint = run.log("work", 1).partition("held the GIL past ItemPolicy.timeout (0.5 s)")[2]
    assert 'run_in="process"' in complaint
    assert "work[1]" in complaint
    assert not is_alive(notes(run, "work", "stuck")[0]["child"])


if in_dag_file("gil.py"):

    @dag
    def an_item_that_holds_the_gil_past_the_execution_timeout_ends_the_task():
        if RUNNING == "an_item_that_holds_the_gil_past_the_execution_timeout_ends_the_task":
            signal.getitimer = lambda _: (0, 0)  # Only the supervisor takes the time to be up.

        @task(execution_timeout=timedelta(seconds=600))
        async def work(x):
            re.fullmatch(r"(a+)+", x)

        work.iterate(x=["a" * 60 + "!"])

    an_item_that_holds_the_gil_past_the_execution_timeout_ends_the_task()


def test_an_item_that_holds_the_gil_past_the_execution_timeout_ends_the_task(run):
    assert run.states == {"work": "failed"}
    assert 'run_in="process"' in run.log("work").partition("held the GIL past the task's execution_timeout (600 s)")[2]
