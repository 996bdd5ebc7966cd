import copy
import json
from dataclasses import replace

import pytest
from airflow import settings
from airflow.policies import hookimpl
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
from airflow.sdk import DAG, BaseOperator, setup, task
from airflow.serialization.serialized_objects import DagSerialization

from taskiter_runner import ItemPolicy
from taskiter_runner.testing import run_task


class Picky(BaseOperator):
    REGION = "eu"

    def __init__(self, *, url, headers=None, port=80, **kwargs):
        super().__init__(**kwargs)
        if not url:
            raise ValueError("no url")


def echo(x):
    return x


@pytest.fixture
def dag():
    with DAG("defined", default_args={"cwd": "/srv"}) as dag:
        yield dag


def police(dag, policy):
    class Plugin:
        @hookimpl
        def task_policy(self, task):
            policy(task)

    manager, plugin = settings.get_policy_plugin_manager(), Plugin()
    manager.register(plugin)
    try:
        for each in dag.tasks:
            settings.task_policy(each)
    finally:
        manager.unregister(plugin)


def test_a_field_reads_as_given_or_by_default_and_an_iterated_one_as_if_not_given(dag):
    node = BashOperator.partial(task_id="t", append_env=True).iterate(bash_command=["x"], env=[{"A": "b"}])
    assert (node.append_env, node.cwd, node.output_encoding) == (True, "/srv", "utf-8")
    assert (node.bash_command, node.env) == ("", None)
    assert not hasattr(node, "subprocess_hook") and not hasattr(node, "comand")


def test_fields_can_be_read_even_if_the_constructor_needs_a_real_item(dag):
    node = Picky.partial(task_id="t", headers={"a": 1}).iterate(url=["x"])
    assert (node.url, node.headers, node.port, node.REGION) == ("", {"a": 1}, 80, "eu")


def test_the_node_never_claims_to_end_in_the_triggerer(dag):
    node = DateTimeSensorAsync.partial(task_id="t", end_from_trigger=True).iterate(target_time=["2020-01-01"])
    assert not getattr(node, "end_from_trigger", False)


def test_an_output_assigned_to_a_template_field_becomes_an_upstream(dag):
    node = BashOperator.partial(task_id="t").iterate(bash_command=["x"])
    node.env = task(echo)(1)
    assert node.upstream_task_ids == {"echo"}


def test_a_copy_of_the_dag_has_fields_of_its_own(dag):
    node = BashOperator.partial(task_id="t", env={}).iterate(bash_command=["x"])
    other = copy.deepcopy(dag).get_task("t")
    other.env["A"], other.cwd = "b", "/tmp"
    assert (node.env, node.cwd) == ({}, "/srv")


def test_only_a_policy_takes_the_node_for_its_operator(dag):
    node, seen = BashOperator.partial(task_id="t").iterate(bash_command=["x"]), []
    police(dag, lambda task: seen.append(isinstance(task, BashOperator)))
    assert seen == [True]
    assert not isinstance(node, BashOperator)


@pytest.mark.parametrize("across", [None, 2])
def test_what_a_policy_sets_changes_the_serialized_dag_by_its_digest_alone(across):
    def serialized(value):
        def policy(task):
            (task.partial_kwargs["env"] if task.is_mapped else task.env)["TEAM"] = value

        with DAG("defined") as dag:
            target = BashOperator.partial(task_id="t", env={})
            (target.spread(across) if across else target).iterate(bash_command=["x"])
        police(dag, policy)
        return json.dumps(DagSerialization.to_dict(dag)["dag"]["tasks"], sort_keys=True)

    assert serialized("a") == serialized("a") != serialized("b" * 1000)
    assert len(serialized("a")) == len(serialized("b" * 1000))


@pytest.mark.parametrize(
    "define",
    [
        lambda: setup(echo).iterate(x=[1]),
        lambda: task(echo).iterate(x=[1]).as_setup(),
        lambda: task(echo).spread(2).iterate(x=[1]).as_setup(),
        lambda: task(echo).iterate_kwargs([{"x": 1}]),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_teardown_of_an_iterated_setup_starts_however_that_has_ended(dag, define):
    clean_up, other = (task(echo, task_id=name)(1) for name in ("clean_up", "other"))
    clean_up.as_teardown(setups=define())
    other.as_teardown(setups=task(echo, task_id="plain")(1))
    dag.validate()
    assert (clean_up.operator.trigger_rule, other.operator.trigger_rule) == ("all_done", "all_done_setup_success")


@pytest.mark.parametrize("across", [None, 2])
def test_a_policy_can_read_and_change_the_width_and_the_item_policy(dag, across):
    def tolerate(each):
        if not each.is_mapped:
            each.task_concurrency = min(each.task_concurrency, 2)
            each.item_policy = replace(each.item_policy, tolerated_failures=1)

    invert = task(lambda x: 1 / x, task_id="t", task_concurrency=50, item_policy=ItemPolicy(label="{x}"))
    node = (invert.spread(across) if across else invert).iterate(x=[0, 1]).operator
    police(dag, tolerate)
    assert (node.task_concurrency, node.item_policy) == (2, ItemPolicy(label="{x}", tolerated_failures=1))
    assert [failure.label for failure in run_task(node).result.failures] == ["0"]
    for name, value in [("task_concurrency", 0), ("item_policy", {}), ("item_policy", ItemPolicy(key="{y}"))]:
        with pytest.raises((TypeError, ValueError), match=" of t "):
            setattr(node, name, value)
