import dataclasses
import datetime
import decimal
import enum
import functools
import os
import re
import subprocess
import sys
import threading
from collections import OrderedDict

import pytest
from airflow.sdk.definitions.xcom_arg import _MapResult
from hypothesis import given, settings
from hypothesis import strategies as st

from taskiter_runner.core.outlines import text_of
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


DISTINCT = [
    *(1, "1", 1.0, True, b"1", None, "None", decimal.Decimal(1), Colour.RED, Colour.BLUE, Point(1), Point("1")),
    *([1], (1,), {1}, frozenset({1}), [[1]], ["1"], [1, 2], [2, 1], ["1,2"], ["1", "2"], [], (), {}, set(), range(1)),
    *({1: 0}, {"1": 0}, {"a": [1]}, {"a": (1,)}, OrderedDict(a=1), {"a": 1}, {"a": 1, "b": 2}, {"a": 2, "b": 1}),
    *(re.compile("a"), re.compile("b")),
    datetime.datetime(2020, 1, 1),
    datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC),
    *(min, max, scaled(1), scaled(2), functools.partial(min, 1), functools.partial(min, 2)),
]


def test_different_items_have_different_texts():
    assert len({Fingerprinter("name").text(value) for value in DISTINCT}) == len(DISTINCT)


def test_digests_are_those_that_stored_checkpoints_hold():
    assert Fingerprinter("name").digest(DISTINCT * 2) == "929d9c13e62627c832506746e646052f"
    assert Fingerprinter("ignored").digest(DISTINCT * 2) == "22173400de5767e87f34b34c89e8b16a"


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


def test_a_digest_is_the_same_under_another_hash_seed_and_dict_order():
    script = (
        "import sys; from taskiter_runner.inputs.fingerprinter import Fingerprinter\n"
        "keys = sorted('abcdefgh', reverse=sys.argv[1] == '1')\n"
        "print(Fingerprinter('name').digest([set(keys), {key: frozenset([key, 'z']) for key in keys}]))"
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
    assert Fingerprinter("ignored").digest(first) == Fingerprinter("ignored").digest(second)
    assert Fingerprinter("code").digest(first) != Fingerprinter("code").digest(second)
    assert Fingerprinter("code").digest(functools.partial(min, 1)) != Fingerprinter("code").digest(
        functools.partial(min, 2)
    )


def test_a_value_with_no_description_raises_unless_the_canon_is_lenient():
    with pytest.raises(TypeError):
        Fingerprinter("name").text([threading.Lock()])
    assert "lock" in Fingerprinter("name", lenient=True).text([threading.Lock()])


def test_a_lazy_sequence_counts_by_its_values_is_read_once_and_survives_an_unreadable_one():
    reads, problems = [], []
    fingerprinter = Fingerprinter("ignored", on_unreadable=problems.append)
    lazy = _MapResult([1, 0, 2], [lambda x: reads.append(x) or 2 // x])

    with fingerprinter.remembering():
        assert fingerprinter.text([lazy]) == fingerprinter.text([lazy])
    assert reads == [1, 0, 2]
    assert [type(problem) for problem in problems] == [ZeroDivisionError]
    assert fingerprinter.text(lazy) != fingerprinter.text(_MapResult([1, 0, 1], [lambda x: 2 // x]))
