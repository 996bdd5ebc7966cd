import bz2
import dataclasses
import datetime
import decimal
import enum
import functools
import gzip
import logging
import os
import random
import re
import sqlite3
import subprocess
import sys
import threading
from collections import OrderedDict, defaultdict
from contextlib import closing

import httpx
import numpy as np
import pytest
import sqlalchemy as sa
from airflow.sdk import DAG, task
from airflow.sdk.definitions.xcom_arg import _MapResult
from hypothesis import given, settings
from hypothesis import strategies as st

from taskiter_runner.core.canonical_text import text_of
from taskiter_runner.inputs.fingerprinter import Fingerprinter


@dataclasses.dataclass
class Point:
    x: object
    node_id: str = "the same"


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


def scaled(factor):
    return lambda x: x * factor


DATA = [
    *(1, "1", 1.0, True, b"1", None, "None", decimal.Decimal(1), Colour.RED, Colour.BLUE, Point(1), Point("1")),
    *([1], (1,), {1}, frozenset({1}), [[1]], ["1"], [1, 2], [2, 1], ["1,2"], ["1", "2"], [], (), {}, set(), range(1)),
    *({1: 0}, {"1": 0}, {"a": [1]}, {"a": (1,)}, OrderedDict(a=1), {"a": 1}, {"a": 1, "b": 2}, {"a": 2, "b": 1}),
    *(re.compile("a"), re.compile("b")),
    datetime.datetime(2020, 1, 1),
    datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
]


class Client:
    def __init__(self, url):
        self.url, self.lock, self.log = url, threading.RLock(), logging.getLogger(__name__)
        self.on_error = self.get

    def get(self):
        pass

    def __call__(self):
        pass


class Unpicklable(Client):
    def __getstate__(self):
        raise TypeError("clients can't be pickled")


def with_defaults(first, second):
    return lambda x=first, *, y=second: None


def model_of(name):
    class Model:
        table = name

    return Model


def defined(source, module="dags"):
    exec(source, names := {"__name__": module})
    return names["f"]


def rows(query):
    with closing(sqlite3.connect(":memory:")) as db:
        db.row_factory = sqlite3.Row
        return db.execute(query).fetchall()


def sqlalchemy_rows(value):
    engine = sa.create_engine("sqlite://")
    with engine.connect() as db:
        row = db.execute(sa.select(sa.func.abs(value))).one()
    engine.dispose()
    return row, row._mapping


def with_callables():
    return [
        *(min, max, gzip.open, bz2.open, str.upper, bytes.upper, int, float, random.choice, np.add, np.subtract),
        *(scaled(1), scaled(2), scaled(gzip.open), scaled(bz2.open), scaled(gzip), scaled(bz2), scaled(sys.__stderr__)),
        *(functools.partial(min, 1), functools.partial(min, 2), functools.partial(max, 1), functools.cache(scaled(1))),
        *(functools.partial(min, key=1), functools.partial(min, key=2), functools.cache(scaled(2)), "a".join, "b".join),
        *(with_defaults(1, 1), with_defaults(1, 2), with_defaults(2, 1), model_of("a"), model_of("b")),
        *(defined("class f: pass", "one"), defined("class f: pass", "other")),
        *(each for url in "ab" for each in (Client(url), Client(url).get, Unpicklable(url).get)),
        *(scaled(httpx.Client(base_url=f"http://{host}.invalid", verify=False)) for host in "ab"),
        *(scaled(sa.create_engine(f"sqlite:///{name}")) for name in "ab"),
    ]


def ordered_and_rows():
    return [
        *(OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), memoryview(b"a"), memoryview(b"b")),
        *rows("SELECT 1 AS a UNION ALL SELECT 2"),
        *rows("SELECT 1 AS b"),
        *sqlalchemy_rows(1),
        *sqlalchemy_rows(2),
    ]


DISTINCT = [*DATA, *with_callables(), *ordered_and_rows()]


@pytest.mark.parametrize("counted", ["name", "item"])
def test_different_values_have_different_texts(counted):
    assert len({Fingerprinter(counted).text(value) for value in DISTINCT}) == len(DISTINCT)


@pytest.mark.parametrize("counted", ["name", "item", "ignored"])
def test_digests_are_those_that_stored_checkpoints_hold(counted):
    assert (
        Fingerprinter(counted).digest([*DATA, defaultdict(list, b=[1], a=[])] * 2) == "f276683feb72dbc3ffcf18e4d4896902"
    )


def test_a_value_has_one_text_whether_its_equal_parts_are_one_object_or_several():
    def large():
        return [list(range(100)), *DISTINCT]

    assert Fingerprinter("name").text([large()] * 2) == Fingerprinter("name").text([large(), large()])


json_like = st.recursive(
    st.none() | st.integers(0, 2) | st.text("1',:[]{}", max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.integers(0, 1) | st.text("1:,", max_size=2), inner),
    max_leaves=6,
)


@settings(derandomize=True, max_examples=300, deadline=None)
@given(json_like, json_like)
def test_texts_are_equal_exactly_when_values_are(one, other):
    assert (Fingerprinter("name").text(one) == Fingerprinter("name").text(other)) == (one == other)


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=3) | st.text(max_size=90)
_ROWS = st.lists(_SCALARS) | st.lists(_SCALARS).map(tuple) | st.dictionaries(_SCALARS, _SCALARS | st.just([1]))


@settings(derandomize=True, deadline=None, max_examples=100)
@given(_ROWS)
def test_the_short_cut_for_rows_gives_the_text_of_the_long_way(row):
    fingerprinter, arguments = Fingerprinter("name"), {"row": row, "again": row, "n": 1}
    assert fingerprinter.text(arguments) == text_of(arguments, fingerprinter._outline)


def test_a_digest_is_the_same_in_another_process_and_dict_order():
    script = (
        "import runpy, sys; from taskiter_runner.inputs.fingerprinter import Fingerprinter\n"
        "module = f'unusual_prefix_{sys.argv[1] * 40}_dag'\n"
        f"values = runpy.run_path({__file__!r}, run_name=module)['DISTINCT']\n"
        "keys = sorted('abcdefgh', reverse=sys.argv[1] == '1')\n"
        "print(Fingerprinter('item').digest([values, set(keys), {key: frozenset([key, 'z']) for key in keys}]))"
    )
    runs = [
        subprocess.Popen([sys.executable, "-c", script, seed], env={**os.environ, "PYTHONHASHSEED": seed}, stdout=-1)
        for seed in "12"
    ]
    one, other = (run.communicate()[0].split()[-1] for run in runs)
    assert one == other
    assert len(one) == 32


def test_code_counts_only_where_it_is_asked_for():
    first, second = {"f": lambda x: x + 1}, {"f": lambda x: x + 2}
    assert Fingerprinter("name").digest(first) == Fingerprinter("name").digest(second)
    assert Fingerprinter("item").digest(first) != Fingerprinter("item").digest(second)
    assert Fingerprinter("code").digest(first) != Fingerprinter("code").digest(second)
    assert Fingerprinter("code").digest(functools.partial(min, 1)) != Fingerprinter("code").digest(
        functools.partial(min, 2)
    )


def test_a_value_with_no_description_raises_unless_the_canon_is_lenient():
    with pytest.raises(TypeError):
        Fingerprinter("name").text([threading.Lock()])
    assert "lock" in Fingerprinter("name", lenient=True).text([threading.Lock()])


def test_a_callable_that_carries_what_has_no_description_has_none():
    with pytest.raises(TypeError):
        Fingerprinter("name").text(scaled(each for each in "ab"))


def test_a_shared_callable_counts_as_it_was_before_the_items_used_it():
    fingerprinter, function = Fingerprinter("name"), scaled(cache := {})
    with fingerprinter.remembering():
        before = fingerprinter.text({"function": function})
    cache["filled"] = "by an item"
    assert fingerprinter.text({"function": function}) == before


def test_a_reference_counts_with_the_callables_that_map_it():
    with DAG("maps"):
        names = task(scaled, task_id="names")(1)
    references = [names.map(opener).zip(names) for opener in (gzip.open, bz2.open)]
    assert len(set(map(Fingerprinter("name").text, references))) == 2
    assert len({Fingerprinter("item").text(names.map(each)) for each in (lambda x: 1, lambda x: 2)}) == 1


def test_a_lazy_sequence_counts_by_its_values_and_is_read_once():
    reads, fingerprinter = [], Fingerprinter("name")
    lazy = _MapResult([1, 0, 2], [reads.append])
    with fingerprinter.remembering():
        assert fingerprinter.text([lazy]) == fingerprinter.text([lazy])
    assert reads == [1, 0, 2]
    assert fingerprinter.text(_MapResult([1, 0], [str])) != fingerprinter.text(_MapResult([1, 2], [str]))


def test_a_lazy_sequence_that_cannot_be_read_has_no_description():
    with pytest.raises(ZeroDivisionError):
        Fingerprinter("name").text(_MapResult([1, 0], [lambda x: 2 // x]))
