import asyncio
import contextvars
import copy
import dataclasses
import socket
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from types import SimpleNamespace

import pytest
import requests
from airflow.sdk import BaseHook

from taskiter_runner.items.hooks.cache import MOST_KEPT
from tests.runner.items.hooks.steps import as_items


class Client:
    closed = False

    def __init__(self, hook):
        self.region, self.options = hook.region, copy.deepcopy(hook.options)


class Ftp:
    def __init__(self):
        self.sock = socket.socket()
        self.sock.close()


class Base(BaseHook):
    def __init__(self, region="eu", options=None):
        super().__init__()
        self.region, self.options, self.calls = region, options or {}, []

    def move_to(self, region):
        self.region = region


class Cached(Base):
    @cached_property
    def client(self):
        return Client(self)


class Getter(Base):
    conn = None

    def get_conn(self):
        if self.conn is None:
            self.conn = Client(self)
        return self.conn

    def close(self):
        pass

    client = property(lambda self: self.get_conn())


class Eager(Base):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.client = Client(self)


every_kind = pytest.mark.parametrize("kind", [Cached, Getter, Eager])


def client_of(kind, *args, **kwargs):
    return lambda: kind(*args, **kwargs).client


def sharing(clients):
    """For each, the position of the first that is the same object."""
    assert not [each for each in clients if isinstance(each, Exception)]
    return [[id(each) for each in clients].index(id(client)) for client in clients]


@every_kind
def test_hooks_share_a_client_only_if_their_arguments_are_the_same(kind):
    options = [{"a": [1]}, {"a": [True]}, {"a": [1.0]}, {"a": (1,)}, {"a": ["1"]}, {"a": [1]}]
    items = [*(client_of(kind, "eu", each) for each in options), client_of(kind, "us"), client_of(kind, "us")]
    assert sharing(as_items(*items)) == [0, 1, 2, 3, 4, 0, 6, 6]


@every_kind
@pytest.mark.parametrize("reuse_hooks", [None, False])
def test_a_hook_that_we_know_nothing_of_is_reused_only_when_asked(kind, reuse_hooks):
    as_items(client_of(kind))
    assert sharing(as_items(client_of(kind), client_of(kind), reuse_hooks=reuse_hooks)) == [0, 1]


def test_a_subclass_is_another_hook():
    other = type("Other", (Cached,), {})
    assert sharing(as_items(*map(client_of, [Cached, other, Cached, other]))) == [0, 1, 0, 1]


@pytest.mark.parametrize(
    "settings", [SimpleNamespace(region=""), dataclasses.make_dataclass("Settings", ["region"])("")]
)
def test_an_argument_that_was_changed_in_place_is_another_argument(settings):
    def item(region):
        settings.region = region
        return Eager(options=settings).client

    assert [each.options.region for each in as_items(*(partial(item, each) for each in "aba"))] == list("aba")


@pytest.mark.parametrize("kind", [Cached, Getter])
@pytest.mark.parametrize(
    "change",
    [
        lambda hook: setattr(hook, "region", "us"),
        lambda hook: hook.move_to("us"),
        lambda hook: hook.options.update(a=1),
    ],
)
def test_what_an_item_sets_on_its_hook_counts_for_its_client_and_for_no_other_item(kind, change):
    def changing():
        change(hook := kind())
        return hook.client

    plain = client_of(kind)
    assert sharing(as_items(plain, changing, plain, changing)) == [0, 1, 0, 1]


@every_kind
def test_each_item_finds_its_hook_as_new(kind):
    def item():
        hook = kind()
        found = hook.client and (list(hook.calls), hook.region, hasattr(hook, "mark"))
        hook.calls.append(1)
        hook.region = hook.mark = "mine"
        return found

    assert as_items(item, item, item) == [([], "eu", False)] * 3


@every_kind
def test_two_hooks_of_one_item_have_a_client_each(kind):
    first, second = as_items(*[lambda: (kind().client, kind().client)] * 2)
    assert first[0] is not first[1]
    assert set(first) == set(second)


def test_a_list_that_the_hook_is_to_fill_stays_the_items_own():
    class Filling(BaseHook):
        def __init__(self, direct=None, nested=None):
            self.direct, self.parts = direct, {"nested": nested}

    def item():
        Filling(direct=(direct := [])).direct.append(1)
        Filling(nested=(nested := [])).parts["nested"].append(2)
        return direct, nested

    assert as_items(item, item) == [([1], [2])] * 2


def test_a_helper_that_refers_to_its_hook_is_not_given_to_another():
    class Helped(Base):
        @cached_property
        def helper(self):
            return lambda: self.calls

    def item(number):
        (hook := Helped()).helper().append(number)
        return hook.calls

    assert as_items(partial(item, 1), partial(item, 2)) == [[1], [2]]


@pytest.mark.parametrize(
    "spoil",
    [Getter.close, lambda hook: setattr(hook, "conn", None), lambda hook: setattr(hook.conn, "closed", True)],
    ids=["close", "forget", "close_client"],
)
def test_a_closed_client_is_not_reused(spoil):
    def closing():
        client = (hook := Getter()).get_conn()
        hook.close() if spoil.__name__ == "close" else spoil(hook)
        return client

    assert sharing(as_items(closing, client_of(Getter), client_of(Getter))) == [0, 1, 1]


def test_a_failed_items_client_is_not_reused():
    def failing():
        raise OSError(Cached().client)

    before, error, after = as_items(client_of(Cached), failing, client_of(Cached))
    assert sharing([before, error.args[0], after]) == [0, 0, 2]


def test_a_header_that_an_item_sets_on_a_kept_session_is_not_passed_on():
    class Web(BaseHook):
        session = cached_property(lambda self: requests.Session())

    def logging_in():
        Web().session.headers["Authorization"] = "mine"

    first, second, _, last = as_items(*[lambda: Web().session] * 2, logging_in, lambda: Web().session)
    assert first is second
    assert "Authorization" not in last.headers


@pytest.mark.parametrize("connect", [lambda: sqlite3.connect(":memory:"), Ftp])
def test_a_session_with_a_server_is_not_passed_on(connect):
    class Store(BaseHook):
        client = cached_property(lambda self: connect())

    assert sharing(as_items(client_of(Store), client_of(Store))) == [0, 1]


@pytest.mark.parametrize(
    "change",
    [
        lambda client: setattr(client, "_folder", "/mine"),
        lambda client: client.options.update(project="mine"),
        lambda client: client.session.cookies.set("login", "mine"),
        lambda client: client.session.headers.update(Authorization="mine"),
    ],
)
def test_a_client_whose_own_data_has_changed_is_not_passed_on(change):
    class Web(Base):
        @cached_property
        def client(self):
            (made := Client(self)).session = requests.Session()
            return made

    def changing():
        change(client := Web().client)
        return client

    assert sharing(as_items(client_of(Web), changing, client_of(Web), client_of(Web))) == [0, 0, 2, 2]


def test_a_coroutine_or_a_thread_that_the_item_starts_gets_a_client_of_its_own():
    plain = client_of(Cached)

    async def awaited():
        return plain()

    def in_thread():
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(contextvars.copy_context().run, plain).result()

    assert sharing(as_items(plain, lambda: asyncio.run(awaited()), in_thread, in_thread, plain)) == [0, 1, 2, 3, 0]


def test_a_thread_keeps_only_so_much():
    regions = [0, *range(1, MOST_KEPT + 1), 0]
    assert sharing(as_items(*(client_of(Eager, each) for each in regions))) == list(range(len(regions)))


def test_an_argument_that_holds_itself_only_costs_the_reuse():
    (circle := []).append(circle)
    assert sharing(as_items(*[client_of(Eager, options=circle)] * 2)) == [0, 1]
