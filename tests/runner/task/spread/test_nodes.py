import copy
import json
from datetime import UTC, datetime

import pytest
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
from airflow.sdk import DAG, Asset, Label, TaskGroup, chain, task, task_group, teardown
from airflow.serialization.serialized_objects import DagSerialization

from taskiter_runner import ItemPolicy


def echo(x):
    return x


def alarm(context):
    pass


def spread(across=2, **options):
    return task(echo, task_id="t", **options).spread(across=across).iterate(x=[1, 2])


def empty(name):
    return EmptyOperator(task_id=name)


def edges(dag):
    forwards = {(each.task_id, child) for each in dag.tasks for child in each.downstream_task_ids}
    assert forwards == {(parent, each.task_id) for each in dag.tasks for parent in each.upstream_task_ids}
    return {f"{parent} {child}" for parent, child in forwards}


def as_scheduled(dag):
    return DagSerialization.from_dict(DagSerialization.to_dict(dag)).task_dict


@pytest.fixture
def dag():
    with DAG("defined") as dag:
        yield dag


@pytest.mark.parametrize("across", [0, -1, 1025, 2.5, True, None, "many", [2], float("nan"), "1e999"])
def test_a_bad_number_of_shares_is_refused(dag, across):
    with pytest.raises(ValueError, match=r"t can't be spread across .* a whole number from 1 to 1,024"):
        spread(across)
    assert not dag.tasks


@pytest.mark.parametrize("across", [3, 3.0, "3"])
def test_a_whole_number_may_be_spelt_in_any_ordinary_way(dag, across):
    spread(across)
    assert dag.get_task("t__shares").expand_input.value == {"share": [0, 1, 2]}


def test_spreading_is_refused_inside_a_mapped_group(dag):
    with pytest.raises(TypeError, match="t can't be spread inside the mapped task group group"):
        task_group(group_id="group")(lambda x: spread()).expand(x=[1])


def test_an_id_with_no_room_for_the_suffix_is_refused(dag):
    with pytest.raises(ValueError, match="less than 250 characters"):
        task(echo, task_id="t" * 245).spread(across=2).iterate(x=[1])


def test_spreading_is_refused_outside_a_dag():
    with pytest.raises(ValueError, match="t can't be spread outside a Dag"):
        spread()


@pytest.mark.parametrize(
    "connect",
    [
        lambda a, t, b: a >> t >> b,
        lambda a, t, b: b << t << a,
        lambda a, t, b: [a] >> t.operator >> [b],
        lambda a, t, b: (a >> [t], t.operator.set_downstream(b)),
        lambda a, t, b: (a >> t.map(str), t >> b),
        lambda a, t, b: chain(a, t, b),
    ],
)
def test_what_comes_before_leads_to_the_shares_and_what_comes_after_follows_the_collector(dag, connect):
    connect(empty("a"), spread(), empty("b"))
    assert edges(dag) == {"a t__shares", "t__shares t", "t b"}


def test_labels_and_groups_lead_to_the_shares(dag):
    with TaskGroup("group") as group:
        empty("inner")
    result = spread()
    empty("a") >> Label("why") >> result
    group >> result
    assert edges(dag) == {"a t__shares", "group.inner t__shares", "t__shares t"}
    assert (dag.get_edge_info("a", "t__shares"), dag.get_edge_info("a", "t")) == ({"label": "why"}, {})
    assert group.downstream_task_ids == {"t__shares"}


def test_the_shares_wait_for_the_input_the_partial_arguments_and_the_number(dag):
    items, other, number = (empty(name).output for name in ("items", "other", "number"))
    BashOperator.partial(task_id="t", env=other).spread(across=number).iterate(bash_command=items)
    into_shares = {f"{name} t__shares" for name in ("items", "other", "t__across")}
    assert edges(dag) == {"number t__across", *into_shares, "t__shares t"}
    assert [each.task_id for each in dag.get_task("t__shares").iter_mapped_dependencies()] == ["t__across"]


def test_a_function_can_be_spread_twice(dag):
    assert [spread().operator.task_id for _ in range(3)] == ["t", "t__1", "t__2"]
    assert "t__2__shares t__2" in edges(dag)


def test_a_setup_context_encloses_the_shares(dag):
    with empty("down").as_teardown(setups=empty("up")):
        empty("beside")
        spread()
    assert edges(dag) == {"up down", "up beside", "beside down", "up t__shares", "t__shares t", "t down"}


def test_the_shares_of_a_setup_are_setups_with_the_same_teardown(dag):
    result = spread()
    result >> empty("work") >> empty("down").as_teardown(setups=result)
    dag.validate()
    assert {each.task_id for each in dag.get_task("work").get_upstreams_only_setups()} == {"t", "t__shares"}
    assert "t__shares down" in edges(dag)


@pytest.mark.parametrize("define", [lambda: spread().as_teardown(), lambda: teardown(echo).spread(2).iterate(x=[1])])
def test_the_shares_of_a_teardown_are_teardowns(dag, define):
    name = define().operator.task_id
    shares, collector = as_scheduled(dag)[f"{name}__shares"], as_scheduled(dag)[name]
    assert (shares.is_teardown, shares.trigger_rule) == (True, "all_done_setup_success")
    assert (collector.is_teardown, collector.trigger_rule) == (True, "all_done_min_one_success")


@pytest.mark.parametrize("through", ["arguments", "default_args", "attributes"])
def test_each_option_is_on_the_task_that_it_concerns(through):
    of_shares = {"pool": "api", "pool_slots": 2, "trigger_rule": "all_done", "max_active_tis_per_dag": 3}
    of_all = {"queue": "big", "retries": 4, "on_failure_callback": [alarm]}
    options = {**of_shares, **of_all, "outlets": [Asset("rows")]}
    with DAG("defined", default_args=options if through == "default_args" else {}) as dag:
        number = empty("n").output
        node = spread(number, **(options if through == "arguments" else {})).operator
        for name, value in options.items() if through == "attributes" else ():
            setattr(node, name, value)
    tasks = as_scheduled(dag)
    assert {name: getattr(tasks["t__shares"], name) for name in of_shares} == of_shares
    for name, rule in (("t", "all_done_min_one_success"), ("t__across", "all_success")):
        assert [getattr(tasks[name], option) for option in of_shares] == ["default_pool", 1, rule, None]
    for name in ("t", "t__shares", "t__across"):
        assert (tasks[name].queue, tasks[name].retries, tasks[name].has_on_failure_callback) == ("big", 4, True)
        assert bool(tasks[name].outlets) == (name == "t")


def test_a_cluster_policy_changes_each_task_once_and_never_the_collectors_rule(dag):
    spread(retries=1)
    dag.last_loaded = datetime.now(UTC)  # As the Dag bag does before it applies policies.
    for each in dag.tasks:
        each.retries += 1
        each.pool, each.trigger_rule = "policed", "none_failed"
    assert {name: (each.retries, each.pool, each.trigger_rule) for name, each in as_scheduled(dag).items()} == {
        "t": (2, "policed", "all_done_min_one_success"),
        "t__shares": (2, "policed", "none_failed"),
    }


def test_a_fail_fast_dag_takes_a_spread_task():
    with DAG("defined", fail_fast=True) as dag:
        spread()
    assert as_scheduled(dag)["t"].trigger_rule == "all_success"


def test_shares_that_depend_on_the_past_wait_for_the_last_collector(dag):
    spread(depends_on_past=True)
    shares = as_scheduled(dag)["t__shares"]
    assert shares.depends_on_past and shares.wait_for_downstream


def test_the_serialized_dag_holds_no_items_no_code_and_nothing_of_the_package():
    def serialized(items):
        with DAG("defined") as dag:
            options = {"item_policy": ItemPolicy(retries=1), "pre_execute": alarm, "on_success_callback": alarm}
            task(echo, **options).spread(across=2).iterate(x=items)
        return json.dumps(DagSerialization.to_dict(dag)["dag"]["tasks"])

    few, many = serialized(["an item"]), serialized(["an item"] * 10_000)
    assert len(few) == len(many) and few != many
    assert not [word for word in ("an item", "taskiter", "ItemPolicy", "alarm") if word in few]


def test_the_scheduler_has_no_way_around_the_worker(dag):
    sensor = DateTimeSensorAsync.partial(task_id="sensor", start_from_trigger=True)
    sensor.spread(across=2).iterate(target_time=["2020-01-01"])
    EmptyOperator.partial(task_id="empty").spread(across=2).iterate(params=[{}])
    tasks = as_scheduled(dag)
    assert not any(each.start_from_trigger or each.inherits_from_empty_operator for each in tasks.values())
    assert tasks["sensor__shares"].operator_name == "DateTimeSensorAsync"


def test_a_copy_of_the_dag_is_independent(dag):
    spread()
    copy.deepcopy(dag).get_task("t").pool = "other"
    assert dag.get_task("t__shares").pool == "default_pool"
