import asyncio
import itertools
from contextlib import closing
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import AirflowFailException

from taskiter_runner import source
from taskiter_runner.core.extent import MOST_ITEMS
from taskiter_runner.core.stop import Stop
from taskiter_runner.inputs.blocks import CutShort
from taskiter_runner.inputs.items import Product
from taskiter_runner.inputs.reader import SourceReader

CONTEXT = {"ti": SimpleNamespace(task=None)}


@source
def endless():
    yield from itertools.count()


def test_a_source_that_never_ends_fails_at_the_limit_by_name():
    reader, given = SourceReader(endless(), most=3), []
    reader.connect(CONTEXT, Stop(), None, None)
    # Until it is closed, this thread works for the source, and so would every task that a later test runs.
    with closing(reader), pytest.raises(CutShort) as cut:
        given.extend(value for value, _ in reader.values())
    assert given == [0, 1, 2]
    assert isinstance(cut.value.__cause__, AirflowFailException)
    assert "the source endless gives more than 10,000,000 items" in str(cut.value.__cause__)


def test_a_product_counts_towards_the_limit_and_an_empty_one_runs_no_source():
    assert Product({"x": endless(), "y": range(1000)}).open({}, lambda: None).reader._most == MOST_ITEMS // 1000
    assert Product({"x": endless(), "y": []}).open({}, lambda: None).total == 0


def test_an_async_source_stays_a_bounded_way_ahead():
    counter = itertools.count()

    @source
    async def eager():
        for number in counter:
            yield number

    async def read():
        reader = SourceReader(eager(), most=MOST_ITEMS)
        reader.connect(CONTEXT, Stop(), None, asyncio.get_running_loop())
        values = reader.values()
        taken = await asyncio.to_thread(lambda: [value for value, _ in itertools.islice(values, 1000)])
        await reader.aclose(30)
        return taken

    assert asyncio.run(read()) == list(range(1000))
    assert next(counter) <= 1000 + 128
