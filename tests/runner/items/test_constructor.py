"""Operators that share one run of the base constructor, against those that Airflow makes by itself."""

import datetime

import pytest
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.sensors.filesystem import FileSensor
from airflow.sdk import DAG, Asset, BaseOperator, TaskGroup
from airflow.sdk.bases import operator as stock

from taskiter_runner.sdk.constructor import IN_USE, BaseConstructor


class Plain(BaseOperator):
    template_fields = ("x",)

    def __init__(self, *, x, **options):
        super().__init__(**options)
        self.x = x


class Inheriting(Plain):
    pass


class AddsOutlet(Plain):
    def __init__(self, *, x, **options):
        super().__init__(x=x, **options)
        self.outlets.append(Asset(x))
        self.params[x] = x
        self.executor_config[x] = x


class ChoosesQueue(Plain):
    def __init__(self, *, x, **options):
        super().__init__(x=x, **{**options, "queue": x})


class ReusesList(Plain):
    kept = []  # noqa: RUF012

    def __init__(self, *, x, **options):
        self.kept[:] = [Asset(x)]
        super().__init__(x=x, **{**options, "outlets": self.kept})


class StartsEarly(Plain):
    def __init__(self, *, x, **options):
        self.early = x
        super().__init__(x=x, **options)


class Converts(Plain):
    def _convert_owner(self, value):
        return self.__class__.current


class Mixin:
    def __init__(self):
        self.seen = [type(self).current]


class Mixed(Plain, Mixin):
    pass


def callback(context):
    pass


FULL = {
    "retries": "2",
    "retry_delay": 3,
    "on_success_callback": [callback],
    "outlets": [Asset("out")],
    "start_date": datetime.datetime(2026, 1, 1),
    "trigger_rule": "all_done",
}

# The class, the argument that differs, the other arguments, and whether the later operators are copies.
CASES = {
    "plain": (Plain, "x", {}, True),
    "many arguments": (Plain, "x", FULL, True),
    "default_args": (Plain, "x", {"default_args": {"owner": "me", "other": 1}}, True),
    "no constructor": (Inheriting, "x", {}, True),
    "changed afterwards": (AddsOutlet, "x", {"outlets": [Asset("out")]}, True),
    "bash": (BashOperator, "bash_command", {}, True),
    "sensor": (FileSensor, "filepath", {}, True),
    "base argument differs": (Plain, "doc_md", {"x": 1}, False),
    "subclass passes its own": (ChoosesQueue, "x", {}, False),
    "list changed in place": (ReusesList, "x", {}, False),
    "attribute before": (StartsEarly, "x", {}, False),
    "converter": (Converts, "x", {}, False),
    "mixin": (Mixed, "x", {}, False),
    "params": (Plain, "x", {"params": {"p": [1]}}, False),
    "resources": (Plain, "x", {"resources": {"cpus": 2}}, False),
}


def make_three(cls, name, arguments, constructor):
    token = IN_USE.set(constructor)
    try:
        made = []
        for value in "abc":
            Plain.current = value
            made.append(cls(task_id="t", _airflow_from_mapped=True, **{name: value}, **arguments))
        return made
    finally:
        IN_USE.reset(token)


def sharing(first, second):
    return {name for name, value in vars(first).items() if value is vars(second)[name] and is_mutable(value)}


def is_mutable(value):
    return isinstance(value, list | dict | set) or type(value).__name__ in ("ParamsDict", "Resources")


@pytest.mark.parametrize("case", CASES)
def test_operators_are_the_same_as_airflows_and_as_separate(case, monkeypatch):
    cls, name, arguments, is_copied = CASES[case]
    dag = DAG("d", default_args={"pool": "small"})
    arguments = {**arguments, "dag": dag, "task_group": TaskGroup("group", dag=dag)}
    expected = make_three(cls, name, arguments, None)
    runs = []
    monkeypatch.setattr(stock, "validate_key", runs.append)
    made = make_three(cls, name, arguments, BaseConstructor(cls))
    assert [vars(each) for each in made] == [vars(each) for each in expected]
    assert [sharing(made[0], made[1]), sharing(made[1], made[2])] == [sharing(*expected[:2])] * 2
    assert len(runs) == (1 if is_copied else 3)


def test_a_bad_argument_is_refused_after_good_ones():
    token = IN_USE.set(BaseConstructor(Plain))
    try:
        Plain(task_id="t", x=1, pool_slots=1, _airflow_from_mapped=True)
        with pytest.raises(ValueError, match="cannot be less than 1"):
            Plain(task_id="t", x=1, pool_slots=0, _airflow_from_mapped=True)
    finally:
        IN_USE.reset(token)


def test_a_dag_defined_afterwards_is_wired_as_usual():
    class Before(BaseOperator):
        template_fields = ("doc",)

    BaseConstructor(Plain)

    class After(BaseOperator):
        template_fields = ("doc",)

    with DAG("d"):
        first = BaseOperator(task_id="first")
        Before(task_id="before", doc="").doc = first.output
        After(task_id="after", doc="").doc = first.output
        Plain(task_id="plain", x=first.output)
    assert first.downstream_task_ids == {"before", "after", "plain"}
