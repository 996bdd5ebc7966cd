"""Operators whose arguments are worked out once, against those that Airflow unmaps one by one."""

import pytest
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.sensors.filesystem import FileSensor
from airflow.sdk import DAG, Asset, BaseOperator, TaskGroup
from airflow.sdk.bases.operator import BaseOperatorMeta
from airflow.sdk.definitions.mappedoperator import MappedOperator

from taskiter_runner.sdk.pattern import OperatorFactory


class Noting(BaseOperator):
    def __init__(self, *, x, y=None, **options):
        given = {"x": x, "y": y, **options, "default_args": dict(options["default_args"])}
        options["default_args"]["changed_by"] = x
        super().__init__(**options)
        self.given = given


class Derived(Noting):
    def __init__(self, *, x, **options):
        super().__init__(x=[x], y="inner", **options)
        self.is_setup = True  # Unmapping takes it back.


class Picky(Noting):
    def __init__(self, *, x, **options):
        if x == "b":
            raise ValueError("not b")
        super().__init__(x=x, **options)


class Watching(Noting):
    def __setattr__(self, name, value):
        vars(self).setdefault("seen", []).append(name)
        super().__setattr__(name, value)


class Allocating(Noting):
    def __new__(cls, **options):
        vars(made := super().__new__(cls))["early"] = options["x"]
        return made


class Stamping(BaseOperatorMeta):
    def __call__(cls, **options):
        vars(made := super().__call__(**options))["stamp"] = options["x"]
        return made


class Stamped(Noting, metaclass=Stamping):
    pass


def each(name):
    return [{name: value} for value in "abc"]


FULL = {"retries": 2, "outlets": [Asset("out")], "on_success_callback": print, "y": [1]}

# The class, the items, the partial arguments, the Dag's options, and how many items Airflow has to unmap.
CASES = {
    "plain": (Noting, each("x"), {}, {}, 1),
    "many arguments": (Noting, each("x"), FULL, {}, 1),
    "the Dag's defaults": (Noting, each("x"), {}, {"default_args": {"owner": "me", "other": 1}}, 1),
    "two constructors": (Derived, each("x"), {}, {}, 1),
    "a constructor that raises": (Picky, each("x"), {}, {}, 1),
    "bash": (BashOperator, each("bash_command"), {"env": {"A": "a"}}, {}, 1),
    "sensor": (FileSensor, each("filepath"), {"poke_interval": 3}, {}, 1),
    "two sets of names": (Noting, [{"x": 1, "y": 1}, {"x": 2}, {"x": 3, "y": 3}, {"x": 4}], {}, {}, 2),
    "a missing argument": (Noting, [{"x": 1}, {"y": 2}, {"y": 3}], {}, {}, 3),
    "an argument given twice": (Noting, [{"x": 1}, {"x": 2, "y": 2}, {"x": 3, "y": 3}], {"y": 0}, {}, 3),
    "a default for its own argument": (Noting, each("x"), {}, {"default_args": {"y": [1]}}, 3),
    "params": (Noting, each("x"), {}, {"params": {"p": [1]}}, 3),
    "a base argument differs": (Noting, each("doc_md"), {"x": 1}, {}, 3),
    "__setattr__": (Watching, each("x"), {}, {}, 3),
    "__new__": (Allocating, each("x"), {}, {}, 3),
    "metaclass": (Stamped, each("x"), {}, {}, 3),
}


def states(node, items, *, shares):
    pattern = node.recipe.pattern
    factory, made = OperatorFactory(pattern, node, {}, shares_constructor=shares), []
    for item in items:
        defaults = {"default_args": dict(pattern.defaults)} if pattern.defaults else {}
        try:
            made.append(vars(factory.make(pattern.operator_arguments | defaults, {}, dict(item))))
        except (TypeError, ValueError) as error:
            made.append(repr(error))
    return made


@pytest.mark.parametrize("case", CASES)
def test_a_constructor_gets_and_leaves_what_it_would_under_airflow(case, monkeypatch):
    cls, items, arguments, dag_options, unmapped = CASES[case]
    with DAG("d", **dag_options), TaskGroup("group", default_args={"pool": "small"}):
        node = cls.partial(task_id="t", **arguments).iterate_kwargs(items[:1])
        BaseOperator(task_id="before") >> node
    expected = states(node, items, shares=False)
    calls, unmap = [], MappedOperator.unmap
    monkeypatch.setattr(MappedOperator, "unmap", lambda self, item: calls.append(item) or unmap(self, item))
    assert states(node, items, shares=True) == expected
    assert expected[0]["upstream_task_ids"] == {"group.before"}
    assert len(calls) == unmapped
