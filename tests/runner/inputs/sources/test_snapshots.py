import array
import io
import itertools
import sqlite3
import threading
from xml.etree.ElementTree import iterparse

import numpy
import pytest
from airflow.sdk import task

from taskiter_runner import source
from taskiter_runner.inputs import snapshots
from taskiter_runner.inputs.snapshots import Snapshots
from taskiter_runner.testing import run_task


class XComOwner:
    def __init__(self):
        self.values = [0]


def refilled(buffer, view=lambda buffer: buffer):
    for n in (1, 2, 3):
        getattr(buffer, "values", buffer)[0] = n
        yield view(buffer)


def rewritten():
    file = io.BytesIO()
    for n in (1, 2, 3):
        file.write(bytes([n]))
        file.seek(0)
        yield file


def elements():
    for _, element in iterparse(io.StringIO("<a><b><n>1</n></b><b><n>2</n></b><b><n>3</n></b></a>")):
        if element.tag == "b":
            yield element
            element.clear()


def chunks():
    rest = iter([1, 0, 2, 0, 3, 0])
    for first in rest:
        yield itertools.chain([first], itertools.islice(rest, 1))


def late_binding():
    for n in (1, 2, 3):
        yield (n for _ in "x"), lambda: n  # noqa: B023


def first(value):
    return value[0]


CASES = {
    "object": (lambda: refilled(XComOwner()), lambda value: value.values[0]),
    "bytearray": (lambda: refilled(bytearray(1)), first),
    "array": (lambda: refilled(array.array("i", [0])), first),
    "memoryview": (lambda: refilled(array.array("i", [0]), memoryview), first),
    "read-only view": (lambda: refilled(bytearray(2), lambda buffer: memoryview(buffer).toreadonly()[:1]), first),
    "numpy": (lambda: refilled(numpy.zeros(100_000)), first),
    "BytesIO": (rewritten, lambda value: value.read()[0]),
    "elements": (elements, lambda value: int(value.findtext("n"))),
    "groups": (lambda: itertools.groupby("abbccc"), lambda value: len(list(value[1]))),
    "chunks": (chunks, sum),
    "generator": (late_binding, lambda value: next(value[0])),
    "closure": (lambda: (lambda: row[0] for row in refilled([0])), lambda value: value()),  # noqa: B023
}


@pytest.mark.parametrize(("values", "read"), CASES.values(), ids=CASES)
def test_a_value_stays_as_it_was_when_it_was_yielded(values, read):
    kept = list(map(Snapshots("the source").of, values()))
    assert list(map(read, kept)) == [1, 2, 3]


@source
def groups():
    for key, group in itertools.groupby("abbccc"):
        yield {"key": key, "group": group}


@source
async def async_groups():
    for key, group in itertools.groupby("abbccc"):
        yield {"key": key, "group": group}


@task
def size(group, key=None):
    return len(list(group))


@pytest.mark.parametrize("rows", [groups, async_groups])
def test_groups_reach_their_items_as_keyword_arguments(rows):
    assert list(run_task(size, rows()).result) == [1, 2, 3]


def test_each_item_of_a_cross_product_reads_the_whole_group():
    run = run_task(size, {"group": groups().map(lambda row: row["group"]), "key": [0, 1]})
    assert list(run.result) == [1, 1, 2, 2, 3, 3]


def test_what_map_refills_is_copied_too():
    buffer = []

    def refill(row):
        buffer[:] = row["group"]
        return buffer

    assert list(run_task(size, {"group": groups().map(refill)}).result) == [1, 2, 3]


def test_a_cursor_that_is_yielded_again_is_refused_and_a_connection_is_not():
    connection, snapshot = sqlite3.connect(":memory:"), Snapshots("the source").of
    assert snapshot([connection])[0] is snapshot([connection])[0] is connection
    snapshot(cursor := connection.execute("SELECT 1"))
    with pytest.raises(TypeError, match="the source gave an object of type Cursor a second time"):
        snapshot(cursor.execute("SELECT 2"))


def test_a_refilled_object_that_cannot_be_copied_is_refused():
    (holder := XComOwner()).lock = threading.Lock()
    with pytest.raises(TypeError, match="type XComOwner a second time"):
        list(map(Snapshots("the source").of, refilled(holder)))


def test_an_endless_iterator_is_refused(monkeypatch):
    monkeypatch.setattr(snapshots, "MOST_READ_AHEAD", 10)
    with pytest.raises(TypeError, match="type count with more than 10 values"):
        Snapshots("the source").of(itertools.count())
