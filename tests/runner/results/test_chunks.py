import asyncio
import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from airflow.sdk.execution_time.lazy_sequence import LazyXComSequence

from taskiter_runner.patches import chunking
from taskiter_runner.sdk import xcoms

VALUES = list(range(100))


@pytest.fixture
def lazy(server, ti):
    server.values["return_value"] = VALUES
    return lambda **options: LazyXComSequence(SimpleNamespace(operator=ti, key="return_value"), ti, **options)


def fetched(server):
    return [(request.start, request.stop) for request in server.requests if hasattr(request, "start")]


def test_an_index_outside_the_chunk_fetches_a_chunk_from_there(lazy, server):
    sequence = lazy()
    assert [sequence[index] for index in (5, 36, 37, 5)] == [5, 36, 37, 5]
    assert fetched(server) == [(5, 37), (37, 69), (5, 37)]


def test_the_chunk_size_is_an_argument_or_else_an_option(lazy, server, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__XCOM_SEQUENCE_CHUNK_SIZE", "60")
    assert lazy()[0] == lazy(chunk_size=7)[0] == 0
    assert fetched(server) == [(0, 60), (0, 7)]
    with pytest.raises(ValueError, match="chunk_size is 0"):
        lazy(chunk_size=0)


def test_iterating_forwards_backwards_and_asynchronously_is_chunked(lazy, server):
    async def read(sequence):
        return [value async for value in sequence], await sequence.aget(-1)

    assert [value for value in lazy()] == VALUES  # noqa: C416 - list() would also ask for the length.
    assert server.kinds() == ["GetXComSequenceSlice"] * 4
    server.requests.clear()
    assert list(reversed(lazy())) == VALUES[::-1]
    assert server.kinds() == ["GetXComCount"] + ["GetXComSequenceSlice"] * 5
    server.requests.clear()
    assert asyncio.run(read(lazy())) == (VALUES, 99)
    assert server.kinds() == ["GetXComSequenceSlice"] * 4 + ["GetXComCount"]


def test_indexes_and_slices_answer_as_a_list_does(lazy, server):
    sequence = lazy()
    assert [sequence[index] for index in (-1, -100, True)] == [99, 0, 1]
    assert server.kinds().count("GetXComCount") == 1
    assert sequence[10:40:7] == VALUES[10:40:7]
    for index in (100, 1000, -101):
        with pytest.raises(IndexError):
            sequence[index]
    with pytest.raises(TypeError, match="integers or slices"):
        sequence["1"]


def test_threads_share_a_sequence(lazy):
    sequence, indexes = lazy(chunk_size=3), [index * 37 % 100 for index in range(2000)]
    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(sequence.__getitem__, indexes)) == indexes


def test_the_backend_sees_only_the_values_that_are_read(lazy, monkeypatch):
    loaded = []
    monkeypatch.setattr(xcoms, "load", lambda stored: loaded.append(stored) or stored)
    assert lazy()[3] == 3
    assert loaded == [3]


def test_a_mapped_task_instance_fetches_its_one_value(lazy, server):
    from airflow.sdk import XComArg
    from airflow.sdk.definitions._internal.expandinput import ListOfDictsExpandInput

    class Upstream(XComArg):
        def resolve(self, context):
            return lazy()

    server.values["return_value"] = [{"x": value} for value in VALUES]
    assert ListOfDictsExpandInput(Upstream()).resolve({"ti": SimpleNamespace(map_index=40)})[0] == {"x": 40}
    assert fetched(server) == [(40, 41)]


def test_a_chunk_goes_when_its_sequence_does(lazy):
    sequence = lazy()
    assert sequence[0] == 0
    key = id(sequence)
    del sequence
    gc.collect()
    assert key not in chunking._chunks
