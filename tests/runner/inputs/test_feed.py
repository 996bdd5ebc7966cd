import itertools
import threading

import pytest
from taskiter_runner.inputs.feed import Feed

from taskiter_runner.core.stop import Stop
from taskiter_runner.inputs.columns import InputError
from taskiter_runner.inputs.items import Product


def take(feed, count, woken):
    taken = []
    while len(taken) < count:
        woken.clear()
        if (item := feed.take()) is not None:
            taken.append(item)
        elif feed.is_spent:
            break
        else:
            assert woken.wait(30)
    return taken


def started(items, stop):
    feed, woken = Feed(items, stop, lambda: False), threading.Event()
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
    assert [(item.index, item.arguments) for item in items.read(window)] == [(i, expected[i]) for i in window]
