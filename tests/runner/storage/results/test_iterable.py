import asyncio
import copy
import datetime
import decimal
import itertools
import json
import pickle
import random
from pathlib import Path
from types import SimpleNamespace

import pytest
from airflow.sdk import serde
from airflow.sdk.bases.xcom import BaseXCom
from airflow.sdk.definitions.xcom_arg import _MapResult, _ZipResult
from hypothesis import given, settings
from hypothesis import strategies as st

from taskiter_runner.core.outcome_block import OutcomeBlock
from taskiter_runner.storage import codec
from taskiter_runner.storage.keys import HANDLE_MARK, Origin
from taskiter_runner.storage.results import writer
from taskiter_runner.storage.results.format import HANDLE_FIELDS, VERSION, Handle, Link, ResultUnavailable, to_stored
from taskiter_runner.storage.results.iterable import handle_of
from taskiter_runner.storage.results.opening import opened
from taskiter_runner.storage.xcom_access import XComWriter

SAMPLES = Path(__file__).parent / "samples"
ORIGIN = Origin("dag", "producer", "return_value")


@pytest.fixture
def result_of(server, ti, monkeypatch):
    """Stores values by index, three to a segment. The pieces of the second are under ``{name}-1``."""

    def store(values, name="pages"):
        names = (f"{name}-{number}" for number in itertools.count())
        monkeypatch.setattr(writer, "secrets", SimpleNamespace(token_hex=lambda _: next(names)))
        whole, links = OutcomeBlock(list(values), values=list(map(codec.encode, values.values()))), []
        size = 3 if max(map(len, whole.values)) < 1000 else 1
        for start in range(0, len(whole), size):
            links += writer.store_block(
                XComWriter(ti), whole.cut(start, start + size), "values", inline_up_to=6000 * (len(whole) < 3)
            )
        result = opened(to_stored(Handle(VERSION, "dag", "run", "producer", max(values) + 1, links)), ORIGIN)
        server.requests.clear()
        return result

    return store


def test_a_result_reads_like_a_list(result_of):
    values = [None, *range(1, 10)]
    result = result_of(dict(enumerate(values)))
    assert (len(result), result[0], result[-1], result[8:1:-3], result[20:]) == (10, None, 9, [8, 5, 2], [])
    assert list(reversed(result)) == values[::-1]
    assert result == values != result[1:]
    assert (str(result), result.index(4), 4 in result) == (str(values), 4, True)
    assert pickle.loads(pickle.dumps(result)) == copy.deepcopy(result) == values
    for position in (10, -11):
        with pytest.raises(IndexError):
            result[position]


def test_reading_in_order_costs_one_request_a_page(result_of, server):
    async def read(result):
        return [value async for value in result]

    for reader in (list, lambda result: result[:], lambda result: asyncio.run(read(result))):
        assert reader(result_of({index: index for index in range(10)})) == list(range(10))
        assert len(server.requests) == 4


def test_a_small_result_costs_no_request(result_of, server):
    assert result_of({0: "a", 1: "b"}) == ["a", "b"]
    assert server.requests == []


def test_items_give_the_indexes_around_gaps(result_of):
    values = {index: str(index) for index in (1, 2, 5, 6, 7, 8, 20)}
    assert dict(result_of(values).items()) == values


def test_a_value_that_is_changed_reads_as_before(result_of):
    result = result_of({0: [1]})
    result[0].append(2)
    assert result[0] == [1]


@pytest.mark.parametrize("fault", ["missing", "another run", "a path", "cut short"])
def test_a_bad_page_is_an_error_that_no_wrapper_swallows(result_of, server, fault):
    result = result_of(dict.fromkeys(range(6), 1))
    result_of(dict.fromkeys(range(6), 2), "other")
    [page] = server.values["taskiter.page.pages-1.0"]
    server.values["taskiter.page.pages-1.0"] = {
        "missing": [],
        "another run": server.values["taskiter.page.other-1.0"],
        "a path": ["file:///gone"],
        "cut short": [{**page, "text": page["text"].replace('"1",', "", 1)}],
    }[fault]
    for reader in (result, _MapResult(result, [str]), _ZipResult([result], fillvalue=0)):
        with pytest.raises(ResultUnavailable, match="page 1 of the result of producer"):
            list(reader)


def test_a_class_outside_the_allow_list_is_refused_at_its_own_position(result_of, server):
    result = result_of({0: 1, 1: 2, 2: 1})
    [page] = server.values["taskiter.page.pages-0.0"]
    page["text"] = page["text"].replace(
        '"2"', json.dumps('{"__classname__":"shlex.shlex","__version__":0,"__data__":{}}')
    )
    assert result[0] == result[2] == 1
    with pytest.raises(ImportError, match="allow list"):
        result[1]


keys = st.text("a_1", max_size=3) | st.integers(0, 2) | st.just("__type")
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.dates() | st.decimals(0, 9),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(keys, inner) | st.sets(st.integers()),
    max_leaves=8,
)


@settings(derandomize=True, max_examples=200, deadline=None)
@given(values)
def test_a_value_comes_back_as_it_does_from_an_ordinary_xcom(value):
    text = codec.encode(value)
    stock = serde.deserialize(json.loads(json.dumps(serde.serialize(value))))
    assert repr(codec.decode(text)) == repr(stock)
    assert text.isascii()
    assert not set(text) & set("\t\n\0")


@pytest.mark.parametrize("form", ["handle", "passed_on"])
@pytest.mark.parametrize("version", [1, 2])
def test_a_stored_result_of_each_format_opens(server, form, version):
    sample = json.loads((SAMPLES / f"result-{version}.json").read_text())
    server.values = sample["pages"] if form == "handle" else sample.get("copied_pages", {})
    result = opened(serde.deserialize(sample[form]), ORIGIN)
    assert list(result.items()) == [
        (0, None),
        (1, (1, "é\n")),
        (4, {"when": datetime.date(2026, 1, 2)}),
        (5, decimal.Decimal("1.5")),
    ]
    assert result.failures == [(3, "user 3", "ValueError: bad")]
    records = result.records()
    assert [each.state for each in records] == ["success", "success", "skipped", "failed", "success", "success"]
    assert [(each.key, each.value) for each in result.records("success")] == list(result.items())
    assert (records[3].label, records[3].error, result.records("skipped")[0].index) == ("user 3", "ValueError: bad", 2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({HANDLE_MARK: 5}, "format version 5; upgrade"),
        ({HANDLE_MARK: "2"}, "damaged"),
        ({"values": None}, "damaged"),
        ({"run_id": None}, "damaged"),
        ({"packed": {"name": "gone", "number": 0, "pieces": 2, "data": ""}}, "can't be read: it is missing"),
    ],
)
def test_a_damaged_or_later_handle_says_what_to_do(server, change, message):
    with pytest.raises(ResultUnavailable, match=message):
        opened({**to_stored(Handle(VERSION, "dag", "run", "producer", 0, [])), **change}, ORIGIN)


def test_a_handle_over_a_thousand_shares_and_many_pages_is_stored_in_small_values(server, ti):
    draw = random.Random(1)
    links = [Link("shares", draw.randbytes(6).hex(), draw.randrange(10_000), number) for number in range(20 * 1024)]
    handle = Handle(VERSION, "dag", "run", "producer", 10**10, links)
    stored = XComWriter(ti).shrunk(to_stored(handle), keep=HANDLE_FIELDS)
    assert len(json.dumps(stored)) <= 16_000
    assert 1 < len(server.values) < 4 and max(len(json.dumps(value)) for value in server.values.values()) < 200_000
    assert handle_of(opened(stored, ORIGIN)) == handle


@pytest.mark.parametrize("fault", ["missing", "changed"])
def test_a_bad_piece_of_a_large_value_is_an_error(result_of, server, fault):
    result = result_of({0: (value := random.Random(1).randbytes(300_000).hex())})
    [piece] = server.values["taskiter.page.pages-0.1"]
    changed = {**piece, "data": piece["data"].swapcase()}
    server.values["taskiter.page.pages-0.1"] = [] if fault == "missing" else [changed]
    with pytest.raises(ResultUnavailable, match="page 0 of the result of producer"):
        result[0]
    server.values["taskiter.page.pages-0.1"] = [piece]
    assert result == [value]


def test_a_backend_that_keeps_large_values_elsewhere_gets_them_whole(result_of, server, monkeypatch):
    objects = {}

    class Backend(BaseXCom):
        @staticmethod
        def serialize_value(value, *, key, **_):
            return key if len(json.dumps(value)) > 1_000_000 and objects.setdefault(key, value) else value

        @staticmethod
        def deserialize_value(result):
            return objects[result.value] if isinstance(result.value, str) else result.value

    monkeypatch.setattr("airflow.sdk.execution_time.xcom.XCom", Backend)
    values = [random.Random(1).randbytes(length).hex() for length in (900_000, 300_000)]
    assert result_of(dict(enumerate(values))) == values
    assert list(objects) == ["taskiter.page.pages-0.0"]
    assert max(len(json.dumps(value)) for value in server.values.values()) < 200_000
