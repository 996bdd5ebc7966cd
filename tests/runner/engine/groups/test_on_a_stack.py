"""What only a real Airflow shows of an iterated task group: tries, processes, other tasks, and the commands."""

import base64
import re
import sys
import zlib
from collections import Counter
from contextlib import suppress

import pytest
import sqlalchemy

from taskiter_conformance.stack import Run, in_dag_file
from taskiter_runner.cli import main
from taskiter_runner.storage import segments


def calls_in(run, group):
    """Return how often each step has begun for each item, as ``{"step item": count}``."""
    lines = (run.stack.home / f"steps-{run.run_id}").read_text().splitlines()
    return Counter(line.removeprefix(f"{group}.") for line in lines if line.startswith(f"{group}."))


def once_each(steps, items):
    return Counter(f"{step} {x}" for step in steps for x in items)


def all_text_in(stack, table):
    """Return the values of its rows, and what is compressed inside them."""
    table = "xcom_v2" if table == "xcom" and sqlalchemy.inspect(stack.engine).has_table("xcom_v2") else table
    text = " ".join(str(value) for (value,) in stack.sql(f"SELECT value FROM {table}"))
    found = [text]
    for encoded in re.findall(r"[\w+/]{16,}=*", text):
        for unpack in (bytes, zlib.decompress, segments.decompressed):
            with suppress(ValueError, zlib.error):
                found.append(unpack(base64.b64decode(encoded)).decode("latin-1"))
    return " ".join(found)


@pytest.fixture
def command(stack, monkeypatch, capsys):
    """``command(name, run, *arguments)`` is the exit code and all that it printed."""

    def command(name, run, *arguments):
        monkeypatch.setenv("AIRFLOW_CLI_TOKEN", stack.login("admin"))
        code = main([name, run.dag_id, run.run_id, *arguments, "--url", stack.url])
        return code, "".join(capsys.readouterr())

    return command


if in_dag_file("pipelines.py"):
    # Iterated task groups for a real Airflow. When this file is run, it calls dag.test().

    import os
    import signal
    import threading
    from datetime import timedelta
    from pathlib import Path

    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.providers.standard.triggers.temporal import TimeDeltaTrigger
    from airflow.sdk import DAG, Asset, BaseOperator, get_current_context, task, task_group
    from airflow.sdk.exceptions import AirflowSkipException

    from taskiter_runner import ItemPolicy, records, source

    HOME = Path(os.environ["AIRFLOW_HOME"])

    def note(x):
        """Leave a line for the test, which names the step and the item."""
        context = get_current_context()
        with (HOME / f"steps-{context['run_id']}").open("a") as file:
            file.write(f"{context['ti'].task_id} {x}\n")

    def is_first_call(x):
        note(x)
        context = get_current_context()
        return (HOME / f"steps-{context['run_id']}").read_text().splitlines().count(f"{context['ti'].task_id} {x}") == 1

    class Contents:
        """It can't be stored as an XCom."""

        def __init__(self, x):
            self.x, self.text = x, f"only-in-memory-{x}"

    @task(retries=0)
    def plain(x):
        note(x)
        return x

    @task(retries=0, do_xcom_push=False)
    def load(x):
        note(x)
        return Contents(x)

    @task(trigger_rule="all_done", multiple_outputs=False)
    def show(sequences):
        return {name: list(values or ()) for name, values in sequences.items()}

    @task(trigger_rule="all_done", multiple_outputs=False)
    def describe(all_records):
        def described(record):
            steps = {name: [each.state, each.try_number] for name, each in record.steps.items()}
            return {
                **{name: getattr(record, name) for name in ("key", "state", "value", "step", "error")},
                "steps": steps,
            }

        return {name: [described(record) for record in each] for name, each in all_records.items()}

    with DAG("retried", default_args={"retries": 1}):

        @task(retries=0)
        def measure(contents):
            note(contents.x)
            return f"{len(contents.text)} characters"

        @task(retries=0)
        def store(contents, size):
            if is_first_call(contents.x) and contents.x == 1:
                raise ConnectionError("the store is away")
            return [contents.x, size]

        @task_group
        def failing(x):
            x = plain.override(task_id="fetch")(x)
            return store(load(x), measure(load.override(task_id="peek")(x)))

        @task(retries=0)
        def last(x):
            if is_first_call(x) and x == 1:
                os.kill(os.getpid(), signal.SIGTERM)
                threading.Event().wait()
            return 10 * x

        @task_group(task_concurrency=1)
        def stopped(x):
            return last(plain.override(task_id="second")(plain.override(task_id="first")(x)))

        describe({"failing": records(failing.iterate(x=[0, 1, 2])), "stopped": records(stopped.iterate(x=[0, 1, 2]))})


def test_a_retry_runs_only_the_steps_left_and_those_that_hand_them_a_value_in_memory(runs):
    run = runs("retried")
    assert (run.states["failing"], run.tries["failing"]) == ("success", 2)
    first_try = once_each(["fetch", "peek", "measure", "load", "store"], range(3))
    assert calls_in(run, "failing") == first_try + once_each(["load", "store"], [1])
    found = run.xcom("describe")["failing"]
    assert [each["value"] for each in found] == [[x, "16 characters"] for x in range(3)]
    assert [found[1]["steps"][name] for name in ("measure", "store")] == [["success", 1], ["success", 2]]
    assert "failing[1] (step store)" in run.log("failing", 1)


def test_a_stop_in_the_middle_of_an_item_keeps_its_finished_steps(runs):
    run = runs("retried")
    assert (run.states["stopped"], run.tries["stopped"]) == ("success", 2)
    assert calls_in(run, "stopped") == once_each(["first", "second", "last"], range(3)) + once_each(["last"], [1])
    assert [each["value"] for each in run.xcom("describe")["stopped"]] == [0, 10, 20]


if in_dag_file("pipelines.py"):

    class Defers(BaseOperator):
        template_fields = ("x",)

        def __init__(self, x, **kwargs):
            super().__init__(**kwargs)
            self.x = x

        def execute(self, context):
            self.defer(trigger=TimeDeltaTrigger(timedelta(0)), method_name="resume", kwargs={"x": self.x})

        def resume(self, context, event, x):
            return f"resumed {x}"

    with DAG("mixed"):

        @source
        def listed():
            yield from range(3)

        @task(do_xcom_push=False, task_concurrency=1, item_policy=ItemPolicy(run_in="process"))
        def parse(contents):
            if contents.x == 1:
                os._exit(3)
            return {"x": contents.x, "text": contents.text.upper(), "parser": os.getpid()}

        @task(outlets=[Asset("checked")])
        def check(parsed):
            assert parsed["text"].startswith("ONLY") and parsed["parser"] != os.getpid()
            return parsed["x"]

        @task(outlets=[Asset("never")])
        def never(x):
            raise AirflowSkipException

        @task_group(item_policy=ItemPolicy(key="k{x}", tolerated_failures=1))
        def work(x):
            never(checked := check(parse(load(x))))
            return Defers(task_id="wait", x=checked).output

        @task
        def hand_on(failed):
            return list(failed)

        result = work.iterate(x=listed())
        describe({"work": records(result)})
        describe.override(task_id="receive")({"failed": hand_on(records(result, "failed"))})
        failing.iterate(x=[0, 1])  # With no retry, it leaves its checkpoint.


def test_items_of_a_source_go_through_a_process_and_a_deferral(runs):
    found = runs("mixed").xcom("describe")["work"]
    assert [(each["key"], each["value"]) for each in found] == [("k0", "resumed 0"), ("k1", None), ("k2", "resumed 2")]


def test_a_step_that_crashes_its_process_fails_only_its_item_and_is_named(runs):
    run = runs("mixed")
    found = run.xcom("describe")["work"]
    assert [(each["state"], each["step"]) for each in found] == [
        ("success", None),
        ("failed", "parse"),
        ("success", None),
    ]
    assert re.search(r"work\[1\] \(.*step parse\).* 3\b", run.log("work"))


def test_a_record_keeps_its_steps_through_an_xcom(runs):
    run = runs("mixed")
    [received] = run.xcom("receive")["failed"]
    assert received == run.xcom("describe")["work"][1]
    states = {name: state for name, (state, _) in received["steps"].items()}
    assert states == {"load": "success", "parse": "failed"} | dict.fromkeys(
        ["check", "never", "wait"], "upstream_failed"
    )


def test_a_steps_outlet_has_events_only_if_that_step_succeeded(runs):
    run = runs("mixed")
    events = run.stack.api("GET", "/assets/events", params={"source_run_id": run.run_id})["asset_events"]
    assert {each["name"] for each in events} == {"checked"}


@pytest.mark.parametrize("table", ["xcom", "task_state_store"])
def test_a_value_in_memory_never_reaches_the_database(runs, table):
    text = all_text_in(runs("mixed").stack, table)
    assert "16 characters" in text and "only-in-memory" not in text.lower()


if in_dag_file("pipelines.py"):
    with DAG("outside"):
        leaked = {}

        @task
        def add(a, b):
            return a + b

        @task
        def odd(x):
            if x % 2 == 0:
                raise AirflowSkipException
            return x

        @task
        def pull(ti):
            return [list(ti.xcom_pull(f"pair.{name}")) for name in ("shifted", "doubled", "negated")]

        offset = plain.override(task_id="offset")(100)

        @task_group
        def pair(x):
            leaked.update(
                odd=odd(x), none=odd.override(task_id="none")(0), negated=task(lambda x: -x, task_id="negated")(x)
            )
            return (shifted := add.override(task_id="shifted")(x, offset)), add.override(task_id="doubled")(
                shifted, shifted
            )

        shifted, doubled = pair.iterate(x=[1, 2, 3])
        again = add.override(task_id="again").partial(b=1).iterate(a=shifted)
        show({"shifted": shifted, "doubled": doubled, "again": again, **leaked})
        again >> pull()
        for name, output in {"shifted": shifted, "odd": leaked["odd"], "none": leaked["none"]}.items():
            output >> EmptyOperator(task_id=f"after_{name}")


def test_other_steps_outputs_are_read_outside_and_an_outside_task_inside(runs):
    run = runs("outside")
    shifted, doubled, negated = [101, 102, 103], [202, 204, 206], [-1, -2, -3]
    of_every_item = {"shifted": shifted, "doubled": doubled, "negated": negated, "again": [102, 103, 104]}
    assert run.xcom("show") == of_every_item | {"odd": [1, 3], "none": []}
    assert run.xcom("pull") == [shifted, doubled, negated]


def test_a_task_is_skipped_only_by_the_step_that_it_follows(runs):
    states = runs("outside").states
    assert [states[f"after_{name}"] for name in ("shifted", "odd", "none")] == ["success", "skipped", "skipped"]


if in_dag_file("pipelines.py"):

    @task_group
    def two_steps(x):
        leaked["first"] = first = add.override(task_id="first")(x, 1)
        return add.override(task_id="second")(first, first)

    with DAG("spread"):
        result = two_steps.spread(across=2).iterate(x=range(4))
        show({"result": result, "first": leaked["first"]})
        describe({"two_steps": records(result)})


def test_a_spread_group_gives_its_steps_outputs_and_records_in_order(runs, command):
    run = runs("spread")
    assert {"two_steps__shares[0]", "two_steps__shares[1]"} < run.states.keys()
    assert run.xcom("show") == {"result": [2, 4, 6, 8], "first": [1, 2, 3, 4]}
    steps = {"first": ["success", 1], "second": ["success", 1]}
    assert [each["steps"] for each in run.xcom("describe")["two_steps"]] == [steps] * 4
    assert re.search(r"first +4 succeeded", command("report", run, "two_steps")[1])


if in_dag_file("pipelines.py"):
    with DAG("nested"):

        @task_group
        def outer(numbers):
            result = two_steps.iterate(x=numbers)
            show({"result": result, "first": leaked["first"]})

        outer.expand(numbers=[[1, 2], [10]])


def test_in_a_mapped_task_group_each_instance_has_its_own_items(runs):
    run = runs("nested")
    assert run.xcom("outer.show[0]") == {"result": [4, 6], "first": [2, 3]}
    assert run.xcom("outer.show[1]") == {"result": [22], "first": [11]}


if in_dag_file("pipelines.py"):
    with DAG("rerun", tags=["steered"]):

        @task
        def send(x):
            print(f"sending {x}")
            if is_first_call(x) and x == 1:
                raise ConnectionError("nobody answers")
            return x

        @task(item_policy=ItemPolicy(rate_limit="10/s"))
        def render(x):
            note(x)
            print(f"rendering {x}")
            return x

        @task_group(group_id="work", item_policy=ItemPolicy(tolerated_failures=1))
        def letters(x):
            return send(render(plain.override(task_id="fetch")(x)))

        letters.iterate(x=[0, 1, 2])


def test_the_commands_show_the_steps_and_rerun_from_one(dags, command):
    run = dags.trigger("rerun").wait()
    for text in (run.log("work"), command("report", run, "work")[1]):
        assert re.search(r"render +3 succeeded; \d+ wide; .*the bottleneck", text)
        assert re.search(r"send +2 succeeded, 1 failed", text)

    shown = command("item", run, "work", "1")[1]
    assert re.search(r"fetch: success in try 1, 1 attempt.*\n  render: success.*\n  send: failed", shown)
    assert "Error in the step send:" in shown and "ConnectionError: nobody answers" in shown
    assert re.findall(r"(?m)(?:rendering|sending) \d$", shown) == ["rendering 1", "sending 1"]

    code, said = command("rerun", run, "work", "--failed", "--step", "post")
    assert code == 2 and "work has no step 'post'; its steps are fetch, render, send" in said

    for options, again in [
        (["--failed", "--step"], ["send 1"]),
        (["--index", "2", "--step", "render"], ["render 2", "send 2"]),
        (["--index", "0"], ["fetch 0", "render 0", "send 0"]),
    ]:
        before = calls_in(run, "work")
        assert command("rerun", run, "work", *options)[0] == 0
        assert calls_in(run.wait(), "work") - before == Counter(again)
        assert run.states["work"] == "success"
    assert re.findall(r"success in try (\d)", command("item", run, "work", "2")[1]) == ["1", "3", "3"]


if in_dag_file("pipelines.py"):
    with DAG("tested", tags=["steered"], default_args={"retries": 1, "retry_delay": 0}) as tested:
        show({"result": failing.iterate(x=[0, 1])})

    if __name__ == "__main__":
        tested.test()


def test_dag_test_runs_and_resumes_a_group(dags):
    dags.sql("UPDATE dag SET is_paused = :paused WHERE dag_id = 'tested'", paused=True)  # Against the scheduler.
    process = dags.spawn("dag-test", sys.executable, dags.home / "dags" / "pipelines.py")
    assert process.wait(240) == 0, dags.output("dag-test")[-6000:]
    [(run_id,)] = dags.sql("SELECT run_id FROM dag_run WHERE dag_id = 'tested'")
    run = Run(dags, "tested", run_id)
    assert run.xcom("show") == {"result": [[x, "16 characters"] for x in (0, 1)]}, dags.output("dag-test")[-6000:]
    assert {call for call, count in calls_in(run, "failing").items() if count > 1} == {"load 1", "store 1"}
