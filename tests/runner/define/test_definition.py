import json
import os
import subprocess
import sys
from datetime import timedelta

import pytest
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
from airflow.sdk import DAG, Asset, TaskGroup, task
from airflow.serialization.serialized_objects import DagSerialization

from taskiter_runner import ItemPolicy, iterate


@task
def add(a, b=0):
    return a + b


@pytest.fixture
def dag():
    with DAG("defined") as dag:
        yield dag


def bash(**arguments):
    return BashOperator.partial(task_id="bash", **arguments)


def serialized(define):
    with DAG("defined") as dag:
        define()
    return DagSerialization.to_dict(dag)["dag"]["tasks"][-1]["__var"]


@pytest.mark.filterwarnings("ignore:Task .* was never mapped")
@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: add.iterate(a="abc"), "the argument 'a' of add, which is of type str"),
        (lambda: add.iterate(a=[1], b={1}), "the argument 'b' of add, which is of type set; use sorted()"),
        (lambda: bash().iterate(bash_command=5), "the argument 'bash_command' of bash, which is of type int"),
        (lambda: add.iterate(c=[1]), r"iterate\(\) got an unexpected keyword argument 'c'"),
        (lambda: bash().iterate(comand=["x"]), r"BashOperator.iterate\(\) got an unexpected keyword argument 'comand'"),
        (lambda: add.iterate_kwargs([{"a": 1}, {"c": 1}]), r"iterate_kwargs\(\) got an unexpected keyword argument"),
        (lambda: add.iterate_kwargs([1]), "needs a mapping for each item"),
        (lambda: add.iterate_kwargs({"a": 1}), "needs a list of mappings"),
        (lambda: add.iterate(), "no arguments to iterate over"),
        (lambda: add.iterate(a=range(10**6), b=range(10**6)), "the limit is 10,000,000"),
        (lambda: add.iterate(a=range(10**30)), "the limit is 10,000,000"),
        (lambda: add.override(task_concurrency=0).iterate(a=[1]), "task_concurrency of add is 0"),
        (lambda: bash(task_concurrency="4").iterate(bash_command=["x"]), "task_concurrency of bash is '4'"),
        (lambda: add.override(item_policy={"retries": 1}).iterate(a=[1]), "item_policy of add is a dict"),
        (lambda: add.override(task_concurency=2).iterate(a=[1]), "task_concurency"),
        (lambda: add.override(task_concurrency=2).expand(a=[1]), "add has task_concurrency, which only an iterated"),
        (lambda: bash(item_policy=ItemPolicy()).expand(bash_command=["x"]), "bash has item_policy"),
        (lambda: add.override(task_concurrency=2)(1), "task_concurrency"),
        (lambda: BashOperator(task_id="x", bash_command="x", item_policy=ItemPolicy()), "item_policy"),
        (lambda: iterate(print, a=[1]), "needs a @task or @task_group function"),
    ],
)
def test_a_mistake_fails_at_parse_time_by_name(dag, define, message):
    with pytest.raises((TypeError, ValueError), match=message):
        define()


def test_a_policy_of_none_is_no_policy_unless_the_operator_has_such_an_argument():
    class Own(BashOperator):
        def __init__(self, item_policy, **kwargs):
            super().__init__(**kwargs)

    with DAG("none", default_args={"item_policy": ItemPolicy(retries=2)}):
        assert bash(item_policy=None).iterate(bash_command=["x"]).item_policy == ItemPolicy()
        assert add.override(item_policy=None).iterate(a=[1]).operator.item_policy == ItemPolicy()
        assert (
            Own.partial(task_id="own", item_policy=None).expand(bash_command=["x"]).partial_kwargs["item_policy"]
            is None
        )


def test_options_in_default_args_reach_iterated_tasks_and_no_others():
    policy = ItemPolicy(retries=2)
    with DAG("defaults", default_args={"task_concurrency": 3, "item_policy": policy}) as dag:
        add(1)
        add.expand(a=[1])
        BashOperator(task_id="plain", bash_command="x")
        from_dag = add.iterate(a=[1]).operator
        with TaskGroup("group", default_args={"task_concurrency": 4}):
            from_group = add.iterate(a=[1]).operator
            from_task = bash(default_args={"task_concurrency": 5}).iterate(bash_command=["x"])
            given = add.override(task_concurrency=6).iterate(a=[1]).operator
    nodes = [from_dag, from_group, from_task, given]
    assert [(node.task_id, node.recipe.concurrency) for node in nodes] == [
        ("add__2", 3),
        ("group.add", 4),
        ("group.bash", 5),
        ("group.add__1", 6),
    ]
    assert all(node.recipe.policy is policy for node in nodes)
    assert "ItemPolicy(retries=2)" in json.dumps(DagSerialization.to_dict(dag))


def test_inputs_and_partial_arguments_become_upstream_tasks(dag):
    one, two, three = (add.override(task_id=name)(1) for name in ("one", "two", "three"))
    assert add.partial(b=one).iterate(a=two.zip(three)).operator.upstream_task_ids == {"one", "two", "three"}
    assert bash(env={"X": one}).iterate_kwargs([{"bash_command": two}]).upstream_task_ids == {"one", "two"}


def test_the_serialized_task_keeps_the_operators_name_and_its_scheduling():
    scheduling = {"pool": "p", "queue": "q", "retries": 3, "trigger_rule": "all_done", "priority_weight": 7}
    others = {"outlets": [Asset("out")], "executor_config": {"k": 1}, "retry_delay": timedelta(seconds=9)}
    iterated = serialized(lambda: bash(**scheduling, **others).iterate(bash_command=["x"]))
    plain = serialized(lambda: BashOperator(task_id="bash", bash_command="x", **scheduling, **others))
    for field in (*scheduling, *others, "task_type", "_task_module", "ui_color"):
        assert iterated[field] == plain[field]
    assert serialized(lambda: add.iterate(a=[1]))["_operator_name"] == "@task"


def test_the_serialized_task_gives_the_scheduler_no_way_around_the_worker():
    sensor = DateTimeSensorAsync.partial(task_id="wait", start_from_trigger=True)
    for stored in (
        serialized(lambda: sensor.iterate(target_time=["2020-01-01"])),
        serialized(lambda: EmptyOperator.partial(task_id="empty").iterate(params=[{}])),
    ):
        assert not {"start_from_trigger", "start_trigger_args", "_is_empty", "_is_mapped"} & stored.keys()


def test_the_serialized_task_is_small_and_changes_with_its_literals():
    def on_failure(context):
        return "callback source"

    def stored(items, method="iterate", **partial):
        decorated = add.override(on_failure_callback=on_failure).partial(**partial)
        return json.dumps(serialized(lambda: getattr(decorated, method)(a=items)))

    assert len(stored([1])) == len(stored(list(range(10_000)))) <= len(stored([1], "expand"))
    assert len({stored([1]), stored([2]), stored(["1"]), stored([1], b=1), stored([1], b=2)}) == 5
    assert stored({"x": 1, "y": 2}) != stored({"y": 2, "x": 1})
    assert "callback source" not in stored([1])


def test_two_processes_serialize_the_same():
    script = """
import json
from airflow.sdk import DAG, task
from airflow.serialization.serialized_objects import DagSerialization, LazyDeserializedDAG
from taskiter_runner import ItemPolicy
with DAG("same", default_args={"item_policy": ItemPolicy(retry_on=lambda error: True)}) as dag:
    echo = task(lambda a, b, c: a, task_id="echo")
    echo.partial(c=(object(), lambda: 1)).iterate(a=[set("abcdef")], b=echo(1, 2, 3).map(lambda x: x))
print(LazyDeserializedDAG.from_dag(dag).hash)
"""
    runs = [
        subprocess.Popen([sys.executable, "-c", script], env={**os.environ, "PYTHONHASHSEED": seed}, stdout=-1)
        for seed in "12"
    ]
    one, other = (run.communicate()[0].split()[-1] for run in runs)
    assert [run.returncode for run in runs] == [0, 0]
    assert one == other
