import array
import copy
import dataclasses
import functools
import hashlib
import heapq
import json
import pickle
import random
import sqlite3
import threading
import xmlrpc.client
from collections import Counter, OrderedDict, UserDict, defaultdict, deque, namedtuple
from contextlib import suppress
from types import SimpleNamespace
from unittest.mock import Mock
from xml.etree.ElementTree import Element

import attrs
import msgspec
import numpy
import pandas
import pydantic
import pytest
import requests
import yaml
from airflow.providers.http.hooks.http import HttpHook
from airflow.sdk import DAG, BaseOperator, serde, task
from jinja2.sandbox import SandboxedEnvironment

from taskiter_runner import ItemPolicy
from taskiter_runner.items.shared import SharedArguments
from taskiter_runner.items.templates import Templates
from taskiter_runner.sdk.isolation import own_copy
from taskiter_runner.sdk.isolation.sharing import MOST_COPIED, SharedValueChanged, Sharing
from taskiter_runner.testing import run_task

MANY = range(MOST_COPIED + 1)


@attrs.define
class Reading:
    value: object


@dataclasses.dataclass
class Row:
    value: object


class Model(pydantic.BaseModel):
    value: object


class Plain:
    def __init__(self, value):
        self.value = value

    def get(self):
        return self.value

    @functools.cached_property
    def text(self):
        return str(self.value)


class Slotted:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Table(Plain):
    """Like one of polars, it copies itself, and holds something that nothing else can."""

    def __array__(self): ...

    def __deepcopy__(self, memo):
        return Table(self.value[:])

    def __init__(self, value):
        self.value, self.native = value, (each for each in ())


class Frozen(dict):
    def __setitem__(self, key, value):
        raise TypeError


def closure(value):
    return lambda: value


def shared(value, templated=()):
    """Return a function that gives the value as the next item gets it."""
    sharing, templates = Sharing("work", lambda error: None), Templates(BaseOperator(task_id="t", dag=DAG("d")))
    arguments = SharedArguments({"x": value}, templated, templates, (), {}, None, sharing)

    def fresh():
        return arguments.fresh()["x"]

    fresh.check = sharing.check
    return fresh


def itself(value):
    return value


def its_value(value):
    return value.value


def called(value):
    return value()


OWN = {
    "UserDict": (UserDict(a=[0]), lambda value: value["a"]),
    "defaultdict": (defaultdict(list, a=[0]), lambda value: value["a"]),
    "namedtuple": (namedtuple("Pair", "value b")([0], 1), its_value),
    "attrs": (Reading([0]), its_value),
    "pydantic": (Model(value=[0]), its_value),
    "plain": (Plain([0]), its_value),
    "slots": (Slotted([0]), its_value),
    "namespace": (SimpleNamespace(value=[0]), its_value),
    "in a set": ({Plain([0])}, lambda value: next(iter(value)).value),
    "as a key": ({Plain([0]): 1}, lambda value: next(iter(value)).value),
    "method": (Plain([0]).get, called),
    "partial": (functools.partial(itself, value=[0]), called),
    "closure": (closure([0]), called),
    "dict view": ({"a": [0]}.values(), lambda value: next(iter(value))),
    "list": ([0] * MOST_COPIED, itself),
    "beside a large part": ({"small": [0], "large": list(MANY)}, lambda value: value["small"]),
    "in an object with a large part": (Plain([[0], list(MANY)]), lambda value: value.value[0]),
    "unguardable in a large part": ([bytearray(1), *MANY], lambda value: value[0]),
    "array": (numpy.zeros(10), itself),
    "large array": (numpy.zeros(100_000), itself),
    "large array of columns": (numpy.zeros((1000, 100), order="F"), lambda value: value[5]),
    "array in an object": (Plain(numpy.zeros(100_000)), its_value),
    "cell of an array": (numpy.array([[0], None], dtype=object), lambda value: value[0]),
    "array.array": (array.array("i", [0] * 1000), itself),
    "large series": (pandas.Series(numpy.zeros(100_000)), itself),
    "large frame": (pandas.DataFrame({"a": numpy.zeros(100_000)}), lambda value: _Column(value)),
    "cell of a frame": (pandas.DataFrame({"n": [1], "a": [[0]]}), lambda value: value["a"][0]),
    "cell of a series": (pandas.Series([[0], [1]]), lambda value: value[0]),
    "table": (Table([0]), its_value),
    "in a frozen dict": (Frozen(a=[0]), lambda value: value["a"]),
    "element": (Element("a", {0: 0}), lambda value: value.attrib),
}


class _Column:
    def __init__(self, frame):
        self.frame = frame

    def __getitem__(self, at):
        return self.frame.loc[at, "a"]

    def __setitem__(self, at, value):
        self.frame.loc[at, "a"] = value


@pytest.mark.parametrize("is_partial", [True, False], ids=["partial", "item"])
@pytest.mark.parametrize(("value", "inner"), OWN.values(), ids=OWN)
def test_an_item_has_its_own_copy_all_the_way_down(value, inner, is_partial):
    fresh = shared(value) if is_partial else lambda: own_copy(value)
    one, other = fresh(), fresh()
    inner(one)[0] = 1
    assert type(one) is type(value)
    assert [inner(each)[0] for each in (one, other, fresh(), value)] == [1, 0, 0, 0]


def test_a_closure_that_counts_starts_anew_for_each_item():
    count = 0

    def counter():
        nonlocal count
        count += 1
        return count

    fresh = shared(counter)
    assert [(one := fresh())(), one(), fresh()(), count] == [1, 2, 1, 0]


@pytest.mark.parametrize("order", "CF")
def test_a_large_array_is_not_copied_until_it_is_written_to(order):
    given = numpy.arange(100_000).astype("datetime64[s]").reshape((1000, 100), order=order)
    got = shared(given)()
    assert not got.flags.owndata and got.flags.writeable and (got == given).all()


def test_a_large_frame_is_not_copied_until_it_is_written_to():
    fresh = shared(pandas.DataFrame({"a": numpy.zeros(100_000)}))
    assert numpy.shares_memory(fresh()["a"].to_numpy(), fresh()["a"].to_numpy())


CHANGES = {
    "append": (list(MANY), lambda value: value.append(1)),
    "in place": (list(MANY), lambda value: value.__iadd__([1])),
    "shuffle": (list(MANY), random.shuffle),
    "row": ([{"n": n} for n in MANY], lambda value: value[0].update(n=1)),
    "row of a shallow copy": ([{"n": n} for n in MANY], lambda value: value.copy()[0].clear()),
    "in a tuple": (tuple([n] for n in MANY), lambda value: value[0].pop()),
    "setdefault": (dict.fromkeys(MANY), lambda value: value.setdefault("new")),
    "set": (set(MANY), lambda value: value.add(-1)),
    "deque": (deque(MANY), lambda value: value.rotate()),
    "Counter": (Counter(MANY), lambda value: value.update([1])),
    "OrderedDict": (OrderedDict.fromkeys(MANY), lambda value: value.move_to_end(0)),
    "default": (defaultdict(list, {n: [] for n in MANY}), lambda value: value["new"].append(1)),
    "dataclass": ([Row(n) for n in MANY], lambda value: setattr(value[0], "value", 1)),
    "pydantic": ([Model(value=n) for n in MANY], lambda value: setattr(value[0], "value", 1)),
    "slots": ([Slotted(n) for n in MANY], lambda value: delattr(value[0], "value")),
    "in an object": (Plain(list(MANY)), lambda value: value.value.reverse()),
    "array": ([numpy.zeros(2) for _ in MANY], lambda value: value[0][:1].fill(1)),
    "cell": (pandas.DataFrame({"a": [[n] for n in MANY]}), lambda value: value["a"][0].append(1)),
    "generator": ((n for n in MANY), next),
}


@pytest.mark.parametrize(("value", "change"), CHANGES.values(), ids=CHANGES)
def test_a_change_to_what_is_shared_is_refused(value, change):
    with pytest.raises(SharedValueChanged, match=r"the argument 'x', .* @resource"):
        change(shared(value)())


LARGE = [
    [{"n": n, "tags": [n], "pair": (n, [n])} for n in MANY],
    {str(n): [n] for n in MANY},
    set(MANY),
    deque(MANY, 500),
    Counter(map(str, MANY)),
    OrderedDict((str(n), [n]) for n in MANY),
    defaultdict(list, {str(n): [n] for n in MANY}),
    [Row([n]) for n in MANY],
    [Model(value=[n]) for n in MANY],
]
READERS = [
    lambda value: xmlrpc.client.dumps((value,)),
    lambda value: [type(value) in (list, dict), type(value) != set],  # noqa: E721
    *(repr, len, list, json.dumps, pickle.dumps, serde.serialize, yaml.safe_dump, msgspec.json.encode),
    lambda value: pandas.DataFrame(value).to_json(),
    lambda value: pandas.Series(value).to_json(),
    lambda value: numpy.array(value).shape,
    lambda value: dataclasses.asdict(Row(value)),
    lambda value: Model(value=value).model_dump_json(),
    lambda value: SandboxedEnvironment().from_string("{{ x }} {{ x | first }}").render(x=value),
]


@pytest.mark.filterwarnings("ignore::pydantic.PydanticDeprecatedSince211")  # pandas reads every attribute.
@pytest.mark.parametrize("value", LARGE, ids=lambda value: type(value).__name__)
def test_a_large_value_is_shared_and_reads_like_the_original(value):
    fresh = shared(value)
    twin = fresh()
    assert twin is fresh() and twin == value and isinstance(twin, type(value))
    for read in READERS:
        try:
            expected = read(value)
        except Exception:
            continue
        assert pickle.loads(read(twin)) == value if read is pickle.dumps else read(twin) == expected
    for own in (twin.copy(), copy.copy(twin), copy.deepcopy(twin), pickle.loads(pickle.dumps(twin))):
        assert type(own) is type(value) and own == value
        own.clear()
    fresh.check()


def test_what_only_seems_to_write_is_allowed():
    groups = shared(defaultdict(list, {n: [n] for n in MANY}))()
    assert (groups["absent"], groups.setdefault(1), len(groups)) == ([], [1], len(MANY))
    objects = shared([Plain([n]) for n in MANY])
    assert objects()[1].text == "[1]"
    objects.check()
    (own := copy.deepcopy(objects()[1])).value.append(2)
    own.value = Plain(0).value = None


def test_what_is_computed_from_a_shared_array_is_an_ordinary_one():
    vector = shared([numpy.ones(2) for _ in MANY])()[0]
    for own in (vector * 1, vector.copy(), copy.deepcopy(vector), vector[[0, 1]], pickle.loads(pickle.dumps(vector))):
        own += 1
        assert own.tolist() == [2, 2]
    assert type(vector @ vector) is type(vector.sum()) is numpy.float64


@pytest.mark.parametrize(
    "change", [lambda rows: heapq.heappush(rows[0].value, 1), lambda rows: vars(rows[0]).update(other=1)]
)
def test_a_change_that_goes_round_the_guard_is_noticed_afterwards(change):
    fresh = shared([Plain([float("nan")]) for _ in MANY])
    fresh.check()
    change(fresh())
    with pytest.raises(SharedValueChanged, match="changed the argument 'x'"):
        fresh.check()


def test_a_large_value_beside_a_template_is_still_shared():
    fresh = shared({"rows": list(MANY), "name": "{{ ti.index }}"}, ["x"])
    one, other = fresh(), fresh()
    assert one is not other
    assert one["rows"] is other["rows"]


def test_a_copy_of_a_value_that_contains_itself_does_too():
    root = Plain(None)
    root.value = Plain(root)
    own = shared(root)()
    assert own.value.value is own is not root


@pytest.mark.parametrize(
    "make",
    [
        *(threading.Lock, requests.Session, random.Random, Mock, object),
        lambda: Plain({"deep": [sqlite3.connect(":memory:")]}),
        lambda: Row(threading.Lock()),
        lambda: closure(threading.Event()),
        lambda: random.choice,
    ],
)
def test_a_client_is_shared_and_the_container_that_holds_it_is_not(make):
    given = [client := make()]
    for own in (shared(given)(), own_copy(given)):
        assert own is not given and own[0] is client


def test_a_hook_is_copied_around_the_clients_in_it():
    own = shared(hook := HttpHook(adapter=requests.adapters.HTTPAdapter()))()
    assert own is not hook and own.adapter is hook.adapter


EUROPE, ASIA = Plain([]), Plain([])


def test_an_object_that_the_code_knows_by_name_is_still_that_object():
    @task
    def is_europe(region, home):
        return [region == EUROPE, home is EUROPE]

    assert list(run_task(is_europe.partial(home=EUROPE), {"region": [EUROPE, ASIA]}).result) == [
        [True, True],
        [False, True],
    ]


def test_a_change_to_an_object_that_the_code_knows_by_name_fails_the_task():
    known = Plain([])

    @task
    def work(x, region):
        region.value.append(region is known)

    assert isinstance(run_task(work.partial(region=known), {"x": [1]}).error, SharedValueChanged)


@pytest.mark.parametrize("count", [2, len(MANY)])
def test_an_item_that_is_also_in_a_partial_argument_is_found_there(count):
    @task
    def weight(node, weights):
        return weights[node]

    weights = {Plain(n): n for n in range(count)}
    assert list(run_task(weight.partial(weights=weights), {"node": list(weights)[:2]}).result) == [0, 1]


@pytest.mark.parametrize("batch_size", [None, 2])
def test_a_refusal_fails_the_task_whatever_is_caught_or_tolerated(batch_size):
    @task(item_policy=ItemPolicy(tolerated_failures="100%", batch_size=batch_size))
    def work(x, rows):
        with suppress(BaseException):
            rows.append(x)

    run = run_task(work.partial(rows=list(MANY)), {"x": [1, 2]})
    assert run.state == "failed" and isinstance(run.error, SharedValueChanged)


def test_code_that_asks_for_the_exact_type_gets_it():
    @task
    def kinds(x, rows):
        return [type(rows) is list, all(type(row) is dict for row in rows)]

    assert list(run_task(kinds.partial(rows=[{"n": n} for n in MANY]), {"x": [1]}).result) == [[True, True]]


def test_a_large_heap_is_each_items_own_and_a_list_beside_it_is_not():
    @task(task_concurrency=1)
    def least(x, heap, rows):
        heapq.heappush(heap, -x)
        return [heap[0], len(heap), rows.__class__.__base__.__name__]

    run = run_task(least.partial(heap=list(MANY), rows=list(MANY)), {"x": [2, 1]})
    assert list(run.result) == [[-2, len(MANY) + 1, "list"], [-1, len(MANY) + 1, "list"]]


def test_a_write_that_changes_nothing_is_allowed():
    table, rows, members = (shared(make(MANY))() for make in (dict.fromkeys, list, set))
    table[0] = table.pop("absent", None)
    table.update({1: None})
    rows.sort()
    members.add(1)
    members.discard(-1)
    for change in (lambda: table.pop(0), lambda: table.update({0: 1}), lambda: rows.sort(reverse=True)):
        with pytest.raises(SharedValueChanged):
            change()


def test_an_operator_may_fill_in_a_large_configuration():
    class Submit(BaseOperator):
        template_fields = ("job",)

        def __init__(self, job, name, **options):
            super().__init__(**options)
            self.job, self.name = job, name

        def execute(self, context):
            self.job["labels"].append(self.name)
            return self.job["labels"]

    with DAG("d"):
        submit = Submit.partial(task_id="submit", job={"labels": [], **{str(n): [n] for n in MANY}})
    assert list(run_task(submit, {"name": ["a", "b"]}).result) == [["a"], ["b"]]


def test_each_of_many_hooks_may_write_to_itself():
    fresh = shared({n: HttpHook(http_conn_id=str(n)) for n in range(50)})
    hook = fresh()[0]
    hook.base_url = hook.retry_args = "changed"
    hook.merged_extra["key"] = 1
    assert (fresh()[0].base_url, fresh()[0].merged_extra) == ("", {})


API = HttpHook()


def test_a_hook_that_the_code_knows_by_name_is_copied_all_the_same():
    @task
    def call(x, hook):
        hook.method += x
        return [hook.method, API.method]

    assert list(run_task(call.partial(hook=API), {"x": ["a", "b"]}).result) == [["POSTa", "POST"], ["POSTb", "POST"]]


GENERATORS = [random.Random, numpy.random.default_rng, numpy.random.RandomState]


@pytest.mark.parametrize(("make", "seed"), [*((make, 42) for make in GENERATORS), (random.Random, "a text")])
def test_each_item_draws_the_same_numbers_from_a_generator_with_a_seed(make, seed):
    fresh = shared(Plain(make(seed)))
    assert fresh().value.random() == fresh().value.random() == make(seed).random()


@pytest.mark.parametrize("make", [*GENERATORS, random.SystemRandom])
def test_a_generator_without_a_seed_is_shared_and_its_holder_is_not(make):
    fresh = shared(Plain([make()]))
    one, other = fresh(), fresh()
    assert one.value is not other.value and one.value[0].random() != other.value[0].random()


def test_each_item_adds_to_its_own_hash():
    fresh = shared(hashlib.sha256(b"salt"))
    fresh().update(b"one item's")
    assert fresh().digest() == hashlib.sha256(b"salt").digest()


@pytest.mark.parametrize("value", [pydantic.HttpUrl("http://127.0.0.1"), pandas.Period("2025-01")], ids=repr)
def test_a_large_table_of_values_that_never_change_is_shared(value):
    fresh = shared([{"value": value} for _ in MANY])
    assert fresh() is fresh()
