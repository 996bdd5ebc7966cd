import dataclasses
from collections import UserDict, defaultdict, namedtuple

import attrs
import numpy
import pytest
from airflow.sdk import DAG, BaseOperator

from taskiter_runner.items.shared import SharedArguments
from taskiter_runner.items.templates import Templates
from taskiter_runner.sdk.isolation import MOST_COPIED


@attrs.define
class Reading:
    value: object


@dataclasses.dataclass(eq=False)
class Branch:
    parent: object


def shared(value):
    return SharedArguments({"x": value}, ["x"], Templates(BaseOperator(task_id="t", dag=DAG("d"))), (), {}, None)


@pytest.mark.parametrize(
    ("value", "inner"),
    [
        (UserDict(a=[0]), lambda value: value["a"]),
        (defaultdict(list, a=[0]), lambda value: value["a"]),
        (namedtuple("Pair", "a b")([0], 1), lambda value: value.a),
        (Reading([0]), lambda value: value.value),
        (numpy.zeros(MOST_COPIED), lambda value: value),
        ([0] * MOST_COPIED, lambda value: value),
    ],
)
def test_a_small_value_is_copied_all_the_way_down(value, inner):
    copy = shared(value).fresh()["x"]
    inner(copy)[0] = 1
    assert type(copy) is type(value)
    assert inner(value)[0] == 0


def test_a_large_value_is_shared_and_only_a_real_change_is_noticed():
    arguments = shared([each for _ in range(MOST_COPIED) for each in (Reading(float("nan")), Branch(numpy.zeros(2)))])
    [guard] = arguments.guards
    assert arguments.fresh()["x"] is arguments.fresh()["x"]
    assert not guard.has_changed()
    arguments.fresh()["x"][-1].parent = None
    assert guard.has_changed()


def test_a_large_value_beside_a_template_is_still_shared():
    arguments = shared({"rows": list(range(MOST_COPIED + 1)), "name": "{{ ti.index }}"})
    one, other = arguments.fresh()["x"], arguments.fresh()["x"]
    assert one is not other
    assert one["rows"] is other["rows"]


def test_a_value_that_contains_itself_is_shared():
    root = Branch(None)
    root.parent = Branch(root)
    assert shared(root).fresh()["x"] is root
