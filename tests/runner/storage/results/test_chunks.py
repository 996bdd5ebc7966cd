import asyncio
import gc
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import AirflowRuntimeError, ErrorType
from airflow.sdk.execution_time import comms
from airflow.sdk.execution_time.lazy_sequence import LazyXComSequence

from taskiter_runner.inputs import chunks
from taskiter_runner.sdk import xcoms

VALUES = list(range(100))


@pytest.fixture
def lazy(server, ti):
    server.values["return_value"] = VALUES
    return lambda **options: LazyXComSequence(SimpleNamespace(operator=ti, key="return_value"), ti, **options)


def fetched(server):
    slices = [slice(each.start, each.stop) for each in server.requests if hasattr(each, "start")]
    return [each.indices(len(server.values["return_value"]))[:2] for each in slices]


def test_an_index_outside_the_chunk_fetches_a_chunk_from_there(lazy, server):
    sequence = lazy()
    assert [sequence[index] for index in (5, 6, 8, 36, 51, 52, 5)] == [5, 6, 8, 36, 51, 52, 5]
    assert fetched(server) == [(5, 6), (5, 9), (36, 52), (52, 84), (5, 37)]


def test_one_value_costs_one_request(lazy, server):
    assert lazy()[0] == 0
    assert server.kinds() == ["GetXComSequenceSlice"]
    assert fetched(server) == [(0, 1)]


@pytest.mark.parametrize(
    ("sizes", "chunks"),
    [
        ([2_700_000] * 3, [1, 1, 1, 1]),
        ([300_000] * 9, [1, 3, 3, 3]),
        ([1] + [1_500_000] * 5, [1, 4, 1, 1]),
        ([600_000] + [1] * 52, [1, 1, 1, 4, 16, 31]),
    ],
)
def test_chunks_grow_only_while_replies_are_small(lazy, server, sizes, chunks):
    server.values["return_value"] = ["x" * size for size in sizes]
    assert [len(value) for value in lazy()] == sizes
    assert [stop - start for start, stop in fetched(server)] == chunks


def test_a_chunk_that_times_out_is_asked_for_in_smaller_parts(lazy, server):
    def time_out(request):
        if hasattr(request, "start") and len(VALUES[request.start : request.stop]) > 10:
            detail = {"status_code": None, "message": "timed out", "exception_type": "ReadTimeout"}
            raise AirflowRuntimeError(comms.ErrorResponse(error=ErrorType.API_SERVER_ERROR, detail=detail))

    server.before = time_out
    assert list(lazy()) == VALUES
    assert [stop - start for start, stop in fetched(server)][:7] == [1, 4, 16, 1, 4, 8, 8]


def test_a_thousand_small_values_take_few_requests(lazy, server):
    server.values["return_value"] = list(range(1000))
    assert list(lazy()) == list(range(1000))
    assert Counter(server.kinds()) == {"GetXComSequenceSlice": 34, "GetXComCount": 32}


def test_the_chunk_size_is_an_argument_or_else_an_option(lazy, server, monkeypatch):
    monkeypatch.setenv("AIRFLOW__CORE__XCOM_SEQUENCE_CHUNK_SIZE", "60")
    for sequence, most in ((lazy(), 60), (lazy(chunk_size=7), 7)):
        server.requests.clear()
        assert list(sequence) == VALUES
        assert max(stop - start for start, stop in fetched(server)) == most
    with pytest.raises(ValueError, match="chunk_size is 0"):
        lazy(chunk_size=0)


def test_iterating_forwards_backwards_and_asynchronously_is_chunked(lazy, server):
    async def read(sequence):
        return [value async for value in sequence], await sequence.aget(-1)

    forwards = [(0, 1), (0, 4), (4, 20), (20, 52), (52, 84), (84, 100)]
    assert list(lazy()) == VALUES
    assert fetched(server) == forwards
    server.requests.clear()
    assert list(reversed(lazy())) == VALUES[::-1]
    assert fetched(server) == [(100 - stop, 100 - start) for start, stop in forwards]
    assert server.kinds().count("GetXComCount") == 4  # The length, and one after each chunk in the middle.
    server.requests.clear()
    assert asyncio.run(read(lazy())) == (VALUES, 99)
    assert fetched(server) == forwards
    assert server.kinds().count("GetXComCount") == 4


def test_indexes_and_slices_answer_as_a_list_does(lazy, server):
    sequence = lazy()
    assert [sequence[index] for index in (-1, -100, True)] == [99, 0, 1]
    assert server.kinds().count("GetXComCount") == 1
    for part in (slice(10, 40, 7), slice(-5, None), slice(None, None, -3), slice(90, 200), slice(7, 3)):
        assert sequence[part] == lazy()[part] == VALUES[part]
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
    assert key not in chunks._chunks
