"""What .iterate() on a task group leaves in the Dag, and what it refuses when the Dag is parsed."""

import json

import pytest
from airflow import settings
from airflow.policies import hookimpl
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.providers.standard.operators.hitl import ApprovalOperator
from airflow.sdk import DAG, Label, TaskGroup, task, task_group
from airflow.serialization.serialized_objects import DagSerialization

from taskiter_runner import ItemPolicy, iterate
from taskiter_runner.testing import run_task

pytestmark = pytest.mark.filterwarnings("ignore:.*never mapped")


@task
def same(x):
    return x


@task_group
def work(x):
    return same.override(task_id="second")(same.override(task_id="first")(x))


@pytest.fixture
def dag():
    with DAG("defined") as dag:
        yield dag


def group_of(function, **options):
    return task_group(group_id="work", **options)(function)


def empty(name):
    return EmptyOperator(task_id=name)


def edges(dag):
    """Return them, having checked that both ends agree and that they survive serializing."""
    found = {(each.task_id, child) for each in dag.tasks for child in each.downstream_task_ids}
    assert found == {(parent, each.task_id) for each in dag.tasks for parent in each.upstream_task_ids}
    stored = DagSerialization.from_dict(DagSerialization.to_dict(dag))
    assert found == {(each.task_id, child) for each in stored.tasks for child in each.downstream_task_ids}
    return found


@pytest.mark.parametrize(
    ("name", "value"), [("pool", "small"), ("queue", "gpu"), ("executor", "LocalExecutor"), ("run_as_user", "etl")]
)
def test_steps_that_would_run_in_different_places_are_refused_with_the_way_out(dag, name, value):
    group = group_of(lambda x: same.override(task_id="other", **{name: value})(same(x)))
    with pytest.raises(ValueError, match=rf"differ in {name}: .* other has '{value}'.*default_args, or move other"):
        group.iterate(x=[1])


def test_a_place_that_all_steps_share_is_the_task_instances(dag):
    node = work.override(default_args={"pool": "small", "queue": "gpu"}).iterate(x=[1]).operator
    assert (node.pool, node.queue) == ("small", "gpu")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x: same(x).as_setup(), "work.same .* a setup or a teardown. Put it around the group"),
        (lambda x: same(x) >> empty("end").as_teardown(), "work.end .* a setup or a teardown.* @resource"),
        (lambda x: ApprovalOperator(task_id="ask", subject=x), r"work.ask .* a person.* Use .expand\(\) on the group"),
        (lambda x: same.expand(x=[1]), r"work.same .* several task instances. Use .iterate\(\) on it"),
        (lambda x: same.expand(x=same(x)), r"work.same__1 .* several task instances"),
        (lambda x: same.expand(x=x), r"work.same .* several task instances"),
        (lambda x: work.expand(x=same(x)), r"work.work.first .* several task instances"),
        (lambda x: same.spread(across=2).iterate(x=x), r"several task instances.* .spread\(\) the group"),
        (lambda x: work.iterate(x=x), "work.work .* is one itself. Call that group plainly"),
        (lambda x: None, "work has no task to iterate"),
    ],
)
def test_what_cannot_be_a_step_is_refused_with_the_way_out(dag, body, message):
    with pytest.raises((TypeError, ValueError), match=message):
        group_of(body).iterate(x=[[1]])


@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: work.iterate(), "no arguments to iterate over"),
        (lambda: work.iterate(y=[1]), r"iterate\(\) got an unexpected keyword argument 'y'"),
        (lambda: work.iterate_kwargs([{"y": 1}]), r"iterate_kwargs\(\) got an unexpected keyword argument 'y'"),
        (lambda: work.iterate(x="abc"), "the argument 'x' of work, which is of type str"),
        (lambda: work.partial(x=1).iterate(x=[1]), r"'x' both in .partial\(\) and among"),
        (lambda: work.override(task_concurrency=0).iterate(x=[1]), "task_concurrency of work is 0"),
        (lambda: work.override(task_concurrency=2)(1), "work has task_concurrency, which only an iterated task group"),
        (lambda: work.override(item_policy=ItemPolicy()).expand(x=[1]), "work has item_policy, which only an iterated"),
        (lambda: group_of(lambda x: same.override(task_concurrency=2)(x))(1), "task_concurrency"),
        (lambda: work.override(item_policy=ItemPolicy(key="{y}")).iterate(x=[1]), "the key of work names 'y'"),
    ],
)
def test_a_mistake_fails_at_parse_time_by_name(dag, define, message):
    with pytest.raises((TypeError, ValueError), match=message):
        define()


@pytest.mark.parametrize("field", [{"batch_size": 2}, {"retries": 1}, {"run_in": "process"}, {"rate_limit": "1/s"}])
def test_a_policy_about_calls_is_refused_on_the_group(dag, field):
    with pytest.raises(TypeError, match=f"task group work has {min(field)}; give that to its steps"):
        work.override(item_policy=ItemPolicy(**field)).iterate(x=[1])


@pytest.mark.parametrize("field", [{"key": "{x}"}, {"tolerated_failures": 1}, {"fail_fast": True}])
def test_a_policy_about_whole_items_is_refused_on_a_step(dag, field):
    with pytest.raises(TypeError, match=f"step work.same has {min(field)}, .* give it to the group"):
        group_of(lambda x: same.override(item_policy=ItemPolicy(**field))(x)).iterate(x=[1])


def test_an_outside_task_that_a_step_takes_or_follows_is_an_edge_of_the_whole(dag):
    items, taken, before, after = same.override(task_id="items")([1]), same(1), empty("before"), empty("after")

    def body(x):
        before >> same(x) >> same([taken]) >> after

    group_of(body).iterate(x=items)
    assert edges(dag) == {("items", "work"), ("same", "work"), ("before", "work"), ("work", "after")}


@pytest.mark.parametrize(
    "body",
    [
        lambda x: same(same(x)),
        lambda x: BashOperator(task_id="shell", bash_command=x),
        lambda x: [same(x), empty("other")],
        lambda x: same(x) and None,
    ],
    ids=["value", "operator", "list", "nothing"],
)
def test_edges_of_what_is_returned_are_those_of_the_whole(dag, body):
    empty("before") >> group_of(body).iterate(x=["true"]) >> empty("after")
    assert edges(dag) == {("before", "work"), ("work", "after")}


def test_an_operator_that_has_left_the_function_has_edges_and_an_output_but_takes_no_changes(dag):
    kept = []
    group_of(lambda x: kept.append(BashOperator(task_id="shell", bash_command=x))).iterate(x=["true"])
    empty("before") >> kept[0] >> empty("after")
    same(kept[0].output)
    assert edges(dag) == {("before", "work"), ("work", "after"), ("work", "same")}
    with pytest.raises(AttributeError, match="only be set inside the function of work"):
        kept[0].cwd = "/srv"


def test_labels_outside_stay_and_those_between_steps_go(dag):
    def body(x):
        same(x) >> Label("inside") >> (last := same(x))
        return last

    empty("before") >> Label("in") >> group_of(body).iterate(x=[1]) >> Label("out") >> empty("after")
    assert edges(dag) == {("before", "work"), ("work", "after")}
    assert dag.edge_info == {"before": {"work": {"label": "in"}}, "work": {"after": {"label": "out"}}}


@pytest.mark.parametrize("is_a_block", [False, True])
def test_a_setup_and_a_teardown_go_around_the_group(dag, is_a_block):
    setup = empty("setup")
    teardown = empty("teardown").as_teardown(setups=setup)
    if is_a_block:
        with teardown:
            work.iterate(x=[1])
    else:
        setup >> work.iterate(x=[1]) >> teardown
    assert edges(dag) == {("setup", "work"), ("work", "teardown"), ("setup", "teardown")}


def test_ids_follow_the_enclosing_group_and_do_not_collide(dag):
    with TaskGroup("outer"):
        work.iterate(x=work.iterate(x=[1]))
    work(1)
    work.iterate(x=[1])
    assert edges(dag) == {("outer.work", "outer.work__1"), ("work.first", "work.second")}
    assert "work__1" in dag.task_ids


def test_a_cluster_policy_sees_each_step_and_its_changes_count(dag):
    seen = []

    class Plugin:
        @hookimpl
        def task_policy(self, task):
            seen.append((task.task_id, isinstance(task, BashOperator)))
            if isinstance(task, BashOperator):
                task.env = {"SITE": "ours"}

    node = group_of(lambda x: BashOperator(task_id="shell", bash_command=same(x))).iterate(x=["echo $SITE"])
    manager, plugin = settings.get_policy_plugin_manager(), Plugin()
    manager.register(plugin)
    try:
        settings.task_policy(node)
    finally:
        manager.unregister(plugin)
    assert seen == [("work.same", False), ("work.shell", True), ("work", False)]
    assert run_task(node).result == ["ours"]


def serialized(size):
    with DAG("defined") as dag:
        iterate(work.override(task_concurrency=2), x=[f"item {number}" for number in range(size)])
    return DagSerialization.to_dict(dag)


def test_the_serialized_dag_has_one_task_and_survives_a_round_trip():
    stored = json.loads(json.dumps(serialized(3)))
    DagSerialization.validate_schema(stored)
    loaded = DagSerialization.from_dict(stored)
    assert (loaded.task_ids, list(loaded.task_group.children)) == (["work"], ["work"])
    assert loaded.get_task("work").operator_name == "@task_group"


def test_the_serialized_dag_is_the_same_at_each_parse_and_does_not_grow_with_the_input():
    assert serialized(1_000) == serialized(1_000)
    assert len(json.dumps(serialized(50_000))) - len(json.dumps(serialized(1_000))) < 10
