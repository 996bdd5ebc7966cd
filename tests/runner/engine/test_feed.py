import itertools
import threading

import pytest

from taskiter_runner.core.backpressure import Backpressure
from taskiter_runner.core.block import Block
from taskiter_runner.core.stop import Stop
from taskiter_runner.engine.feed import Feed
from taskiter_runner.engine.gathering import Gatherer, Slicer
from taskiter_runner.inputs.blocks import BlockReader
from taskiter_runner.inputs.columns import InputError
from taskiter_runner.inputs.items import Product


class Upstream(BlockReader):
    has_kept = False

    def next_block(self, ahead, most):
        if self.is_spent:
            return None
        self.wait(ahead)
        return self.take(most)


def take(feed, count, woken):
    taken = []
    while len(taken) < count:
        woken.clear()
        if (item := feed.take()) is not None:
            taken.append(item.arguments["x"])
        elif feed.is_spent:
            break
        else:
            assert woken.wait(30)
    return taken


def started(items, stop, pressure=None, batch_size=None):
    (upstream := Upstream((({"x": x}, (), None) for x in items), itertools.count(), stop)).start()
    feed = Feed(upstream, Gatherer(batch_size), stop, pressure or Backpressure(), may_be_slow=True)
    woken = threading.Event()
    feed.start(woken.set)
    return feed, woken


def test_every_item_comes_once_and_in_order():
    feed, woken = started(iter(range(20_000)), Stop())
    assert take(feed, 30_000, woken) == list(range(20_000))


def test_reading_stays_a_bounded_way_ahead_and_ends_at_a_stop():
    read, stop = itertools.count(), Stop()
    feed, woken = started(read, stop)
    assert len(take(feed, 50_000, woken)) == 50_000
    stop.set(RuntimeError())
    assert feed.take() is None
    assert next(read) <= 50_000 + 4097


def test_an_input_that_fails_stops_the_run():
    class Noticed(Stop):
        def set(self, cause):
            super().set(cause)
            stopped.set()

    def items():
        yield 1
        raise InputError("gone")

    stopped, stop = threading.Event(), Noticed()
    started(items(), stop)
    assert stopped.wait(30)
    assert isinstance(stop.cause, InputError)


@pytest.mark.parametrize("window", [range(24), range(5, 6), range(3, 17), range(8, 8)])
def test_a_product_has_the_last_argument_fastest_in_any_window(window):
    inputs = {"a": [0, 1], "b": ("x", "y", "z"), "c": range(4)}
    expected = [dict(zip(inputs, values, strict=True)) for values in itertools.product(*inputs.values())]
    items = Product(inputs).open({}, lambda: None)
    assert items.total == 24
    assert [arguments for arguments, *_ in items.read(window)] == [expected[i] for i in window]


@pytest.mark.parametrize(("batch_size", "first"), [(None, [0]), (10, [[0, 1]])])
def test_items_start_while_their_input_blocks(batch_size, first):
    go_on = threading.Event()

    def items():
        yield from (0, 1)
        go_on.wait()

    feed, woken = started(items(), Stop(), batch_size=batch_size)
    assert take(feed, 1, woken) == first
    go_on.set()


def test_nothing_is_given_under_backpressure_and_its_end_wakes_the_taker():
    feed, woken = started(iter(range(100)), Stop(), pressure := Backpressure())
    assert take(feed, 1, woken) == [0]
    pressure.apply()
    assert feed.take() is None and not feed.is_spent
    woken.clear()
    pressure.release()
    assert woken.is_set() and take(feed, 200, woken) == list(range(1, 100))


def block_of(*items, **columns):
    """Each is an index and the name of its argument. A capital one is a literal."""
    literals = [(name.lower(),) * name.isupper() for _, name in items]
    return Block([index for index, _ in items], [{name.lower(): index} for index, name in items], literals, **columns)


def test_a_batch_spans_blocks_and_ends_at_its_size_or_at_an_item_of_another_shape():
    slicer = Slicer(2)
    assert slicer.add(block_of((0, "x")), 50) == [] and slicer.waiting_since == 50
    slices = slicer.add(block_of((1, "x"), (2, "x"), (3, "y"), (4, "Y")), 51) + slicer.rest()
    assert [each.arguments for each in slices] == [{"x": [0, 1]}, {"x": [2]}, {"y": [3]}, {"y": [4]}]


def test_an_item_that_would_fail_its_batch_is_in_one_of_its_own():
    block = block_of(*((index, "x") for index in range(4)), errors=[None, OSError(), None, None])
    block.runs_alone = [None, None, True, None]
    assert [each.arguments["x"] for each in Slicer(2).add(block, 0)] == [[1], [2], [0, 3]]
