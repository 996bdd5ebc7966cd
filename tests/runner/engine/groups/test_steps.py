"""What the steps of an iterated task group do for each item, in one try."""

import asyncio
import threading
import time
import weakref
from collections import Counter
from datetime import timedelta

import pytest
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.python import PythonOperator
from airflow.providers.standard.sensors.time_delta import TimeDeltaSensor
from airflow.sdk import DAG, BaseOperator, TaskGroup, task, task_group
from airflow.sdk.definitions.retry_policy import RetryDecision, RetryPolicy
from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from taskiter_runner import ItemPolicy, resource
from taskiter_runner.testing import run_task

WAIT = 20


@task
def double(x):
    return 2 * x


@task
def add(a, b):
    return a + b


def states(record):
    return {name: step.state for name, step in record.steps.items()}


def test_the_result_is_what_the_function_returns_for_each_item():
    @task_group
    def work(x, y):
        return add(double(x), b=add.override(task_id="plus")(x, y))

    run = run_task(work.partial(y=100), {"x": [1, 2, 3]})
    assert run.result == [103, 106, 109]
    assert states(run.records()[0]) == {"double": "success", "plus": "success", "add": "success"}


def test_rows_may_leave_out_an_argument_that_has_a_default():
    @task_group
    def work(a, b=10):
        return add(a, b)

    run = run_task(work, [{"a": 1}, {"a": 1, "b": 1}, {"b": 1}])
    assert [each.value for each in run.records()] == [11, 2, None]
    assert "the item has no 'a'" in run.records()[2].error


def test_an_item_ends_before_the_next_begins_when_one_is_in_flight():
    order = []

    @task
    def note(name, x):
        order.append(f"{name}{x}")
        return x

    @task_group(task_concurrency=1)
    def work(x):
        note("c", note("b", note("a", x)))

    assert run_task(work, {"x": [1, 2]}).state == "success"
    assert order == ["a1", "b1", "c1", "a2", "b2", "c2"]


def test_a_slow_item_holds_no_other_up_and_the_branches_of_a_fork_run_together():
    last_has_ended, both = threading.Event(), threading.Barrier(2)

    @task
    def first(x):
        assert x or last_has_ended.wait(WAIT)
        return x

    @task
    def branch(x):
        if x == 9:
            both.wait(WAIT)
        return x

    @task
    def last(a, b):
        if a == 9:
            last_has_ended.set()
        return a + b

    @task_group(task_concurrency=2)
    def work(x):
        return last(branch(x := first(x)), branch(x))

    assert run_task(work, {"x": range(10)}).result == list(range(0, 20, 2))


def test_the_group_bounds_the_items_in_flight_and_a_step_its_own_calls_and_threads():
    now, most, threads, lock = Counter(), Counter(), set(), threading.Lock()

    def count(name, change):
        with lock:
            now[name] += change
            most[name] = max(most[name], now[name])

    @task
    def begin(x):
        count("items", 1)

    @task(task_concurrency=2)
    def narrow(_):
        count("narrow", 1)
        threads.add(threading.get_ident())
        time.sleep(0.02)
        count("narrow", -1)
        count("items", -1)

    @task_group(task_concurrency=6)
    def work(x):
        narrow(begin(x))

    assert run_task(work, {"x": range(30)}).state == "success"
    assert (most, len(threads)) == ({"items": 6, "narrow": 2}, 2)


def test_sync_async_deferring_batched_and_classic_steps_mix():
    @task
    async def slowly(x):
        await asyncio.sleep(0.001)
        return x + 1

    @task(item_policy=ItemPolicy(batch_size=4))
    def together(x, factor):
        return [int(each) * factor for each in x]

    @task_group
    def work(x):
        shell = BashOperator(task_id="shell", bash_command="echo ${X}{{ ti.map_index }}", env={"X": text(slowly(x))})
        wait = TimeDeltaSensor(task_id="wait", delta=timedelta(0), deferrable=True)
        shell >> wait >> (result := together(shell.output, 2))
        return result

    text = task(lambda x: str(x), task_id="text")
    assert run_task(work, {"x": range(5)}).result == [20, 42, 64, 86, 108]


def test_values_are_data_and_templates_beside_them_are_rendered():
    @task_group
    def work(x):
        same = task(lambda x: x, task_id="same")(x)
        arguments = {"pair": [same, "{{ ti.map_index }}"], "plain": {"x": x}, "upper": listed(x).map(str.upper)}
        return PythonOperator(
            task_id="show", python_callable=lambda pair, plain, upper: [pair, plain, list(upper)], op_kwargs=arguments
        )

    listed = task(lambda x: [x], task_id="listed")
    assert run_task(work, {"x": ["{{ a }}"]}).result == [[["{{ a }}", "0"], {"x": "{{ a }}"}, ["{{ A }}"]]]


def test_a_function_may_take_any_number_of_values():
    @task
    def total(*numbers, start):
        return sum(numbers, start)

    @task_group
    def work(x):
        return total(x, double(x), 1, start=10)

    assert run_task(work, {"x": [1, 2]}).result == [14, 17]


def test_a_step_pulls_its_own_items_xcoms():
    @task(multiple_outputs=True)
    def first(x, ti):
        ti.xcom_push("pushed", -x)
        return {"twice": 2 * x}

    @task
    def pull(twice, text, ti):
        own = ti.xcom_pull("work.first", key="pushed", map_indexes=ti.map_index)
        both = ti.xcom_pull(each for each in ["work.first", "work.double"])
        return ti.task_id, twice, text, own, both, ti.xcom_pull("work.first", key="none", default=0)

    @task_group
    def work(x):
        made = first(x)
        double(x) >> (pulled := pull(made["twice"], f"{made['pushed']}!"))
        return pulled

    assert run_task(work, {"x": [1, 2]}).result == [
        ("work.pull", 2 * x, f"-{x}!", -x, [{"twice": 2 * x}, 2 * x], 0) for x in (1, 2)
    ]


@pytest.mark.parametrize(("options", "said"), [({"map_indexes": 1}, "only its own item's"), ({}, "do_xcom_push=False")])
def test_a_pull_that_has_no_answer_is_an_error(options, said):
    @task_group
    def work(x):
        double.override(do_xcom_push=False)(x) >> task(lambda ti: ti.xcom_pull("work.double", **options), task_id="b")()

    assert said in run_task(work, {"x": [1]}).records()[0].error


def test_branches_and_short_circuits_choose_for_each_item():
    @task.branch
    def choose(x):
        return "work.even" if x % 2 == 0 else "work.odd"

    @task.short_circuit
    def small(x):
        return x < 2

    @task_group
    def work(x):
        with TaskGroup("odd") as odd:
            EmptyOperator(task_id="a") >> EmptyOperator(task_id="b")
        join = double.override(task_id="join", trigger_rule="none_failed_min_one_success")(x)
        small(x) >> choose(x) >> [EmptyOperator(task_id="even"), odd]
        [odd, join.operator.dag.get_task("work.even")] >> join
        return join

    run = run_task(work, {"x": [0, 1, 2]})
    assert not [each.error for each in run.records("failed")]
    ran = [{name for name, state in states(each).items() if state == "success"} for each in run.records()]
    assert ran == [{"small", "choose", "even", "join"}, {"small", "choose", "odd.a", "odd.b", "join"}, {"small"}]
    assert run.result == [0, 2] and run.records()[2].state == "skipped"


def test_a_failure_names_the_item_and_the_step_and_spares_the_other_items():
    @task
    def check(x):
        if x == 2:
            raise ValueError("bad")
        if x == 4:
            raise AirflowSkipException
        return x

    @task_group(item_policy=ItemPolicy(label="number {x}"))
    def work(x):
        return double.override(task_id="last")(check(double(x)))

    run = run_task(work, {"x": [0, 1, 2]})
    assert "work[1] (number 1, step check): ValueError: bad" in str(run.error)
    assert [(each.state, each.step) for each in run.records()] == [
        ("success", None),
        ("failed", "check"),
        ("skipped", None),
    ]
    failed = run.records()[1]
    assert states(failed) == {"double": "success", "check": "failed", "last": "upstream_failed"}
    assert (failed.input, failed.steps["check"].error) == ({"x": 1}, "ValueError: bad")


def test_a_failure_that_a_trigger_rule_handles_does_not_fail_the_item():
    @task_group
    def work(x):
        tried = task(lambda x: 1 // x, task_id="invert")(x)
        return task(lambda value: "none" if value is None else value, task_id="or_else", trigger_rule="all_done")(tried)

    run = run_task(work, {"x": [0, 1]})
    assert run.result == ["none", 1] and states(run.records()[0]) == {"invert": "failed", "or_else": "success"}


def test_a_steps_retries_and_callbacks_are_for_each_item():
    seen, calls = [], Counter()

    def note(kind):
        return lambda context: seen.append((kind, context["ti"].map_index, context["ti"].try_number))

    callbacks = {f"on_{kind}_callback": note(kind) for kind in ("success", "retry", "failure", "skipped")}

    @task(retries=2, retry_delay=0, **callbacks)
    def flaky(x, ti):
        if x == 9:
            raise AirflowSkipException
        if x == 8:
            raise AirflowFailException
        assert ti.try_number > x
        return x

    @task_group
    def work(x):
        return flaky(task(lambda x: calls.update([x]) or x, task_id="before")(x))

    run = run_task(work, {"x": [0, 2, 3, 9, 8]})
    assert [each.steps["flaky"].attempts for each in run.records()] == [1, 3, 3, 1, 1] and set(calls.values()) == {1}
    assert sorted(seen) == [
        *[("failure", 2, 3), ("failure", 4, 1)],
        *[("retry", 1, 1), ("retry", 1, 2), ("retry", 2, 1), ("retry", 2, 2)],
        *[("skipped", 3, 1), ("success", 0, 1), ("success", 1, 3)],
    ]


def test_a_steps_retry_policy_decides_in_place():
    class OnlyKeyErrors(RetryPolicy):
        def evaluate(self, exception, try_number, max_tries, context=None):
            return RetryDecision.retry(timedelta(0)) if isinstance(exception, KeyError) else RetryDecision.fail()

    @task_group
    def work(x):
        task(lambda x: {}[1 / x], task_id="fails", retries=2, retry_delay=3600, retry_policy=OnlyKeyErrors())(x)

    assert [each.attempts for each in run_task(work, {"x": [0, 1]}).records()] == [1, 3]


def test_a_steps_execution_timeout_is_for_each_item_and_not_for_the_whole():
    @task
    async def nap(seconds):
        await asyncio.sleep(seconds)

    with DAG("timeouts", default_args={"execution_timeout": timedelta(seconds=0.5)}):
        node = task_group(group_id="work", task_concurrency=1)(lambda x: nap(x)).iterate(x=[0.2, 0.2, 0.2, 60])

    records = run_task(node).records()
    assert [each.state for each in records] == ["success"] * 3 + ["failed"]
    assert "work[3] (step nap) timed out after 0.5 s, the step's execution_timeout" in records[3].error


def test_what_a_constructor_or_the_function_sets_on_an_operator_counts():
    class Patient(BaseOperator):
        template_fields = ("x",)
        suffix = ""

        def __init__(self, x, **kwargs):
            super().__init__(retries=1, retry_delay=0, **kwargs)
            self.x = x

        def execute(self, context):
            assert context["ti"].try_number == 2
            return self.x + self.suffix

    @task_group
    def work(x):
        operator = Patient(task_id="patient", x=x)
        operator.suffix = "!"
        return operator

    assert run_task(work, {"x": ["a", "b"]}).result == ["a!", "b!"]


class Blob:
    def __init__(self, x):
        self.parts = [x]


def test_a_value_in_memory_need_not_be_serializable_is_each_readers_own_and_is_freed():
    alive, shared = weakref.WeakSet(), Blob(None)

    @task(do_xcom_push=False)
    def make(x):
        shared.parts[0] = x  # As a buffer that is filled again.
        return {"blob": Blob(x), "buffer": shared.parts, "lazy": (each for each in [x])}

    @task
    def read(value):
        alive.add(value["blob"])
        value["blob"].parts.append("changed")
        return value["blob"].parts, value["buffer"], list(value["lazy"])

    @task
    def last(a, b):
        return a, b, len(alive)

    @task_group(task_concurrency=1)
    def work(x):
        return last(read(made := make(x)), read(made))

    assert run_task(work, {"x": [1, 2]}).result == [(*[([x, "changed"], [x], [x])] * 2, 0) for x in (1, 2)]


def test_steps_share_one_resource():
    opened = []

    @resource
    def client():
        opened.append(1)
        yield 10

    @task_group
    def work(x):
        return add(add(x, client()), b=client())

    assert (run_task(work, {"x": [1, 2]}).result, opened) == ([21, 22], [1])


def test_a_step_has_its_own_params_and_its_own_state():
    @task
    def remember(params, task_state_store):
        found = task_state_store.get("job")
        task_state_store.set("job", 1)
        return found, params.get("own")

    @task_group
    def work(x):
        (first := remember.override(params={"own": "yes"})()) >> (second := remember())
        return add(first, second)

    assert run_task(work, {"x": [1, 2]}).result == [(None, "yes", None, None)] * 2


def test_fail_fast_begins_no_more_items():
    @task_group(task_concurrency=1, item_policy=ItemPolicy(fail_fast=True))
    def work(x):
        return double(task(lambda x: 1 / x, task_id="invert")(x))

    assert [each.state for each in run_task(work, {"x": [1, 0, 1]}).records()] == ["success", "failed", "unfinished"]


@pytest.mark.parametrize("retries", [0, 1])
def test_the_only_reader_of_a_value_gets_it_as_returned_in_every_attempt(retries):
    @task(retries=retries, retry_delay=0)
    def read(blob, ti):
        blob.parts.append("changed")
        assert ti.try_number > retries
        return blob.parts

    @task_group
    def work(x):
        return read(task(lambda x: Blob(x), task_id="make", do_xcom_push=False)(x))

    assert run_task(work, {"x": [1]}).result == [[1, "changed"]]


def test_an_outside_value_is_each_items_own_wherever_it_stands():
    @task
    def append(given):
        given["list"].append(given["x"])
        return given["list"]

    with DAG("outside"):
        outside = double.override(task_id="outside")(0)
        node = task_group(group_id="work")(lambda x: append({"x": x, "list": outside, "day": "{{ ds }}"})).iterate(
            x=[1, 2]
        )

    assert run_task(node, upstream={"outside": []}).result == [[1], [2]]


def test_a_step_has_its_own_name_and_all_its_upstreams_in_its_context():
    @task
    def look(task, task_instance_key_str):
        return sorted(task.upstream_task_ids), task_instance_key_str.split("__")[1]

    with DAG("names"):
        outside = EmptyOperator(task_id="outside")
        node = task_group(group_id="work")(lambda x: [outside, double(x)] >> look()).iterate(x=[1])

    assert run_task(node).result == [(["outside", "work.double"], "work.look")]


class Settings:
    template_fields = ("value",)

    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    ("use", "said"),
    [
        (lambda read, file: [read(file), read(file)], "can be read only once"),
        (lambda read, file: read.override(retries=1)(file), "can be read only once"),
        (lambda read, file: file >> read(Settings(file)), "only as an argument"),
    ],
)
def test_a_value_in_memory_that_a_step_would_not_get_whole_is_refused(use, said, tmp_path):
    (path := tmp_path / "rows").write_text("a\nb\n")

    @task_group
    def work(x):
        use(
            task(lambda rows: len(list(rows)), task_id="read"), task(lambda: file, task_id="open", do_xcom_push=False)()
        )

    with path.open() as file:
        assert said in run_task(work, {"x": [1]}).records()[0].error


def test_an_operator_is_made_again_as_the_function_has_left_it():
    class Built(BaseOperator):
        def __init__(self, settings, **kwargs):
            super().__init__(**kwargs)
            self.settings, self.nested, self._extras = dict(settings), {"a": {"n": 0}}, []

        def execute(self, context):
            return self.settings["n"], self.nested["a"]["n"], self._extras

    @task_group
    def work(x):
        settings, outputs = {}, []
        for number in (1, 2):
            settings["n"] = number
            built = Built(task_id=f"built_{number}", settings=settings)
            built.nested["a"]["n"] = -number
            built._extras.append(number)
            outputs.append([built.output])
        return add(*outputs)

    assert run_task(work, {"x": [0]}).result == [[(1, -1, [1]), (2, -2, [2])]]


@pytest.mark.parametrize("case", ["first steps", "later step"])
def test_rules_towards_the_outside_that_one_task_instance_can_not_have_are_refused(case):
    @task_group
    def work(x):
        if case == "first steps":
            a >> EmptyOperator(task_id="undo_a", trigger_rule="one_failed")
            b >> EmptyOperator(task_id="undo_b", trigger_rule="one_failed")
        else:
            a >> double.override(trigger_rule="none_failed")(double(x))

    with DAG("rules"), pytest.raises(ValueError, match="one task instance with one rule"):
        a, b = EmptyOperator(task_id="a"), EmptyOperator(task_id="b")
        work.iterate(x=[1])
