import os
import signal
from datetime import datetime, timedelta

import pytest
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor
from airflow.sdk import DAG, Asset, BaseHook, Variable, dag, task, task_group
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy, iterate, iterate_kwargs, records, resource, source, spread
from taskiter_runner.testing import make_result, run_task


@task
def add(x, y=0):
    return x + y


@task
def numbers():
    raise AssertionError("an upstream never runs")


def test_a_function_runs_over_a_product_or_over_rows():
    assert run_task(add, {"x": [1, 2], "y": [10, 20]}).result == [11, 21, 12, 22]
    assert run_task(add.partial(y=5), [{"x": 1}, {"x": 2}]).result == [6, 7]


def test_operators_render_and_defer():
    echo = BashOperator.partial(task_id="echo", env={"DAY": "{{ ds }}"})
    commands = {"bash_command": ["echo $DAY", "echo {{ ti.index }} {{ params.name }}"]}
    for _ in range(2):
        ran = run_task(echo, commands, params={"name": "n"}, logical_date=datetime(2026, 1, 2))
        assert ran.result == ["2026-01-02", "1 n"]
    sensor = TimeDeltaSensor.partial(task_id="wait", deferrable=True)
    assert run_task(sensor, {"delta": [timedelta(0)]}).state == "success"


def test_the_policy_sources_and_resources_are_in_force():
    events = []

    @resource
    async def session():
        events.append("opened")
        yield "session"
        events.append("closed")

    @source
    async def ids(through, count):
        for number in range(count):
            yield f"{through}-{number}"

    @task(item_policy=ItemPolicy(retries=1, retry_delay=0, key="{id}", tolerated_failures=1))
    async def fetch(id, through):
        events.append(id)
        if id == "session-2" or (id == "session-0" and events.count(id) == 1):
            raise ConnectionError("reset")
        return through

    ran = run_task(fetch.partial(through=session()), {"id": ids(session(), 3)})
    assert (ran.state, ran.error, ran.result) == ("success", None, ["session", "session"])
    assert [(each.key, each.attempts) for each in ran.records()] == [
        ("session-0", 2),
        ("session-1", 1),
        ("session-2", 2),
    ]
    assert (events[0], events[-1], len(events)) == ("opened", "closed", 7)


def test_a_task_that_fails_has_records_and_no_result():
    ran = run_task(add.override(retries=3), {"x": [1, "two"]})
    assert (ran.state, type(ran.error.__cause__)) == ("failed", TypeError)
    assert [(each.state, each.value, each.input) for each in ran.records()] == [
        ("success", 1, None),
        ("failed", None, {"x": "two"}),
    ]
    with pytest.raises(AssertionError, match=r"its state is failed\n  add\[1\]: TypeError"):
        _ = ran.result


def test_no_items_or_only_skipped_ones_skip_the_task():
    @task
    def skip(x):
        raise AirflowSkipException

    for ran, count in ((run_task(add, {"x": []}), 0), (run_task(skip, {"x": [1]}), 1)):
        assert (ran.state, ran.result, len(ran.records("skipped"))) == ("skipped", [], count)


def test_a_result_of_several_pages_is_whole():
    @task
    def text(x):
        return os.urandom(200_000).hex() + str(x)

    assert [each[-1] for each in run_task(text, {"x": range(4)}).result] == list("0123")


def test_items_run_in_processes_and_call_airflow_from_there():
    @task(task_concurrency=1, item_policy=ItemPolicy(run_in="process"))
    def where(x):
        return os.getpid(), Variable.get("missing", default=x)

    [(pid, value)] = run_task(where, {"x": [7]}).result
    assert (pid != os.getpid(), value) == (True, 7)


def test_items_have_variables_connections_state_xcoms_and_assets(monkeypatch):
    monkeypatch.setenv("AIRFLOW_VAR_GIVEN", "given")
    monkeypatch.setenv("AIRFLOW_CONN_API", "http://127.0.0.1:1")

    @task(outlets=[Asset("table")])
    def use(x, ti, task_state_store):
        Variable.set("written", "written")
        written = Variable.get("written")
        Variable.delete("written")
        task_state_store.set("mark", x)
        ti.xcom_push("more", x)
        with pytest.raises(Exception, match="isn't defined"):
            BaseHook.get_connection("other")
        looked_up = [Variable.get("given"), written, Variable.get("written", default="gone")]
        return [*looked_up, BaseHook.get_connection("api").port, task_state_store.get("mark")]

    assert run_task(use, {"x": [7]}).result == [["given", "written", "gone", 1, 7]]


def test_a_request_that_needs_the_database_fails_its_item_and_says_so():
    @task
    def ask(x, ti):
        return ti.get_dr_count("other")

    [record] = run_task(ask, {"x": [1]}).records("failed")
    assert "GetDRCount needs Airflow's database" in record.error


def test_a_task_of_a_dag_runs_over_its_own_inputs_or_over_others():
    with DAG("own", default_args={"item_policy": ItemPolicy(tolerated_failures=1)}) as dag:
        output = iterate(add, x=[1, "two"], y=[10])
        rows = iterate_kwargs(add.override(task_id="rows"), numbers())
        shared = spread(add.override(task_id="shared"), across=2).iterate(x=[1, 2, 3])
    assert run_task(dag.get_task("add"), {"y": [20]}).result == [21]
    assert run_task(output).result == [11]
    assert run_task(rows, [{"x": 1, "y": 1}]).result == [2]
    assert run_task(shared).result == [1, 2, 3]


def test_upstreams_of_every_kind_are_given_as_values():
    @task(multiple_outputs=True)
    def settings(): ...

    @task
    def key_of(record):
        return record.key

    with DAG("chain"):
        first = add.partial(y=settings()["y"]).iterate(x=numbers())
        second = add.override(task_id="second").iterate(x=first)
        third = add.override(task_id="third").iterate(x=add.override(task_id="mapped").expand(x=[0]))
        letters = key_of.iterate(record=records(first, state="failed"))
    ran = run_task(first, upstream={"numbers": [1, 2], "settings": {"y": 10}})
    assert run_task(second, upstream={"add": ran.result}).result == [11, 12]
    assert run_task(second, upstream={"add": [3]}).result == [3]
    assert run_task(third, upstream={"mapped": [4, 5]}).result == [4, 5]
    made = make_result([ValueError(), 6], keys=["a", "b"])
    assert [(each.key, each.value) for each in run_task(second, upstream={"add": made}).records()] == [("b", 6)]
    assert run_task(letters, upstream={"add": made}).result == ["a"]


def test_what_cannot_run_is_refused_with_the_way_out():
    @task_group
    def group(x):
        add.override(task_id="inner").iterate(x=[1])

    with DAG("refused") as dag:
        output = add.iterate(x=(plain := numbers()))
        group.expand(x=[1])
    for arguments, options, message in [
        ((output,), {}, r"takes the XCom 'return_value' of numbers.*upstream=\{'numbers'"),
        ((output,), {"upstream": {"numbres": []}}, "'numbres', which is no other task"),
        ((output, {"z": [1]}), {}, "iterates over x, so"),
        ((output, {"x": "text"}), {}, "of type str"),
        ((add,), {}, "needs the inputs"),
        ((plain,), {}, "a task that iterates, and got numbers"),
        ((add.function, {"x": [1]}), {}, "and got a function"),
        ((dag.get_task("group.inner"),), {}, "in a mapped task group"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            run_task(*arguments, **options)


def test_the_process_is_left_as_it_was():
    def state():
        return dict(os.environ), signal.getsignal(signal.SIGTERM)

    before = state()
    assert run_task(add, {"x": [1]}).result == [1]
    assert state() == before


def test_a_task_shows_its_policy_and_width():
    policy = ItemPolicy(retries=2)
    with DAG("shown", default_args={"task_concurrency": 4}) as dag:
        add.override(item_policy=policy).iterate(x=[1])
        add.override(task_id="spread", item_policy=policy, task_concurrency=8).spread(2).iterate(x=[1])
        add.override(task_id="plain").iterate(x=[1])
    shown = [
        (dag.get_task(name).item_policy, dag.get_task(name).task_concurrency) for name in ("add", "spread", "plain")
    ]
    assert shown == [(policy, 4), (policy, 8), (ItemPolicy(), 4)]


def test_records_can_be_mapped_zipped_and_joined_as_an_input_but_not_expanded_over():
    with DAG("mapped_records"):
        first = add.iterate(x=[1])
        failed, others = records(first, "failed"), records(first, "success")
        again = add.override(task_id="again").iterate_kwargs(failed.map(lambda record: record.input))
        joined = add.override(task_id="joined").iterate(x=failed.concat(others).map(lambda record: record.index))
        zipped = add.override(task_id="zipped").iterate(x=failed.zip(others).map(len))
        with pytest.raises(ValueError, match="custom key"):
            add.expand(x=failed.map(str))
    upstream = {"add": make_result([1, ValueError()], keys=["a", "b"], inputs=[{"x": 1}, {"x": 7}])}
    assert [(each.key, each.value) for each in run_task(again, upstream=upstream).records()] == [("b", 7)]
    assert [run_task(each, upstream=upstream).result for each in (joined, zipped)] == [[1, 0], [2]]


def test_callbacks_run_and_the_arguments_of_a_dag_take_params():
    ended = []

    def note(context):
        ended.append((context["ti"].index, type(context.get("exception"))))

    @dag
    def with_argument(y=1):
        add.override(on_success_callback=note, on_failure_callback=note).partial(y=y).iterate(x=[1, "two"])

    ran = run_task(with_argument().get_task("add"), params={"y": 10})
    assert [each.value for each in ran.records("success")] == [11]
    assert ended == [(0, type(None)), (1, TypeError)]
