"""From an item to an indexed task that is ready to run, with no Airflow running."""

from types import SimpleNamespace

import numpy
import pytest
from airflow.sdk import DAG, BaseOperator, task
from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance
from hypothesis import given, settings
from hypothesis import strategies as st

from taskiter_runner.core.block import Block
from taskiter_runner.core.stop import Stop
from taskiter_runner.items import previews
from taskiter_runner.items.builder import Builder
from taskiter_runner.items.factory import TaskFactory
from taskiter_runner.items.function import FunctionTask
from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk.isolation.sharing import SharedValueChanged
from taskiter_runner.sdk.lookups import Lookups


class Classic(BaseOperator):
    template_fields = ("x", "shared")

    def __init__(self, *, x, shared=None, **options):
        if x == "bad":
            raise ValueError("a bad item")
        super().__init__(**options)
        self.x, self.shared = x, shared

    def execute(self, context):
        return [self.x, self.shared]


def pair(x, shared=None):
    return [x, shared]


def only_by_position(x, /):
    return x


def generator(x):
    yield x


def factory_for(target, **partial):
    with DAG("d") as dag:
        options = {"task_id": "work"} if isinstance(target, type) else {}
        target.partial(**options, **partial).iterate(x=[0])
    node = dag.tasks[0].prepare_for_execution()
    ti = RuntimeTaskInstance.model_construct(
        task_id=node.task_id, dag_id="d", run_id="run", map_index=-1, task=node, try_number=1
    )
    context = {"ti": ti, "dag": dag, "run_id": "run", "params": {"seen": []}, "task_state_store": None}
    return TaskFactory(Builder(Parent(node, node.recipe, node._item_fields, context, Stop(), Lookups(0))))


def task_for(factory, x, index=0, *, is_literal=True):
    factory.builder.fingerprints.take(block := Block([index], [{"x": x}], [["x"] * is_literal]))
    return factory.task_for(block.single(0))


def prepared(factory, x, index=0, *, is_literal=True):
    indexed = task_for(factory, x, index, is_literal=is_literal)
    indexed.prepare()
    (indexed.fingerprint,) = indexed.slice.block.fingerprints
    return indexed


EITHER = pytest.mark.parametrize("target", [task(pair), Classic], ids=["function", "classic"])


@pytest.mark.parametrize(
    ("target", "partial", "x", "is_direct"),
    [
        (task(pair), {}, 1, True),
        (task(pair), {}, ["text"], True),
        (task(pair), {"shared": "{{ run_id }}"}, 1, True),
        (task(pair, on_success_callback=print), {}, 1, True),
        (task(pair), {}, ["{{ run_id }}"], False),
        (task(pair), {"shared": "{{ ti.index }}"}, 1, False),
        (task(pair, pre_execute=print), {}, 1, False),
        (task(pair, templates_dict={"a": 1}), {}, 1, False),
        (task(only_by_position), {}, 1, False),
        (task(generator), {}, 1, False),
        (Classic, {}, 1, False),
    ],
)
def test_a_function_is_called_directly_only_if_its_operator_would_add_nothing(target, partial, x, is_direct):
    indexed = task_for(factory_for(target, **partial), x)
    assert isinstance(indexed, FunctionTask) is is_direct


@EITHER
def test_a_literal_item_is_a_template_and_an_upstreams_value_is_not(target):
    factory = factory_for(target, shared="{{ run_id }} {{ ti.index }}")
    assert prepared(factory, "{{ ti.index }}", 7).execute() == ["7", "run 7"]
    assert prepared(factory, "{{ ti.index }}", 8, is_literal=False).execute() == ["{{ ti.index }}", "run 8"]


@EITHER
def test_each_task_has_its_own_operator_context_and_copies(target):
    factory, x = factory_for(target, shared=[]), []
    first, second = prepared(factory, x, 1), prepared(factory, x, 2)
    for value in (*first.execute(), first.context["params"]["seen"], first.operator.outlets):
        value.append("changed")
    assert [*second.execute(), second.context["params"]["seen"], second.operator.outlets, x] == [[]] * 5
    assert [(each.context["ti"].index, each.context["ti"].task is each.operator) for each in (first, second)] == [
        (1, True),
        (2, True),
    ]


@EITHER
def test_a_large_value_is_shared_and_its_change_stops_the_task(target):
    factory = factory_for(target, shared=list(range(1000)))
    (_, first), (_, second) = (prepared(factory, x).execute() for x in (1, 2))
    assert first is second
    with pytest.raises(SharedValueChanged, match=r"change the argument 'shared', .* @resource"):
        first.append(0)
    assert isinstance(factory.builder.parent.stop.cause, SharedValueChanged)
    assert second == list(range(1000))


@pytest.mark.parametrize(
    "value",
    [list(range(1000)), {"a": [[n] for n in range(300)]}, numpy.arange(50_000), SimpleNamespace(a=list(range(300)))],
    ids=lambda value: type(value).__name__,
)
def test_a_fingerprint_of_rendered_fields_is_of_what_was_given_and_not_of_its_twin(value):
    factory = factory_for(task(pair), shared=value)
    value = factory.builder.function_arguments.values["shared"]
    as_given = factory.builder.fingerprints.of({"x": "{{ ti.index }}"}, 3, [{"shared": value, "x": "3"}])
    assert prepared(factory, "{{ ti.index }}", 3).fingerprint == as_given


@EITHER
def test_a_fingerprint_follows_the_item_and_what_is_rendered_for_it(target):
    plain, templated = factory_for(target), factory_for(target, shared="{{ ti.index }}")
    assert prepared(plain, 1, 0).fingerprint == prepared(plain, 1, 1).fingerprint != prepared(plain, 2, 0).fingerprint
    assert prepared(templated, 1, 0).fingerprint != prepared(templated, 1, 1).fingerprint


def test_an_item_whose_operator_cannot_be_made_still_has_a_context_for_its_callbacks():
    factory = factory_for(Classic, on_failure_callback=print)
    indexed = task_for(factory, "bad", 4)
    with pytest.raises(ValueError, match="a bad item"):
        indexed.prepare()
    assert (indexed.name, indexed.context["ti"].index, indexed.operator.on_failure_callback) == ("work[4]", 4, [print])
    assert prepared(factory, "good").execute() == ["good", None]


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=60) | st.binary(max_size=3)
FLAT = SCALARS | st.lists(SCALARS, max_size=4) | st.lists(SCALARS, max_size=4).map(tuple)
NAMES = st.lists(st.sampled_from(["x", "x1", "x:", "é", "%s", "password"]), min_size=1, max_size=3, unique=True)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(NAMES, st.data())
def test_a_column_at_a_time_gives_the_fingerprints_and_previews_of_an_item_at_a_time(names, data):
    kinds = {
        name: data.draw(st.sampled_from([st.integers(), SCALARS, st.tuples(st.integers(), st.text("a' ")), FLAT]))
        for name in names
    }
    arguments = data.draw(st.lists(st.fixed_dictionaries(kinds), min_size=1, max_size=3))
    fingerprints = factory_for(task(pair)).builder.fingerprints
    fingerprints.take(block := Block([*range(len(arguments))], arguments))
    assert block.fingerprints == block.of_arguments == [fingerprints.of(each, 0) for each in arguments]
    assert block.previews in ([], previews.previews(arguments))


def test_items_of_plain_rows_take_that_short_cut():
    factory_for(task(pair)).builder.fingerprints.take(block := Block([0], [{"x": (1, "a"), "y": 0.5}]))
    assert block.previews == ["{'x': (1, 'a'), 'y': 0.5}"]
