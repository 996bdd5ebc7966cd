"""A thread's resources after a connection error. This thread stands for one that runs items."""

import http.client
import smtplib
import sqlite3
from contextlib import closing
from types import SimpleNamespace

import httpx
import psycopg
import psycopg2
import pytest
import requests
import sqlalchemy

from taskiter_runner import resource
from taskiter_runner.core import thread_life
from taskiter_runner.core.connection_errors import is_connection_error
from taskiter_runner.core.stop import Stop
from taskiter_runner.items.resources import Resources
from taskiter_runner.items.task import IndexedTask


def caused_by(cause, error=None):
    (error := error or RuntimeError()).__cause__ = cause
    return error


def of_mysql(code):
    return type("OperationalError", (Exception,), {"__module__": "pymysql.err"})(code, "")


@pytest.mark.parametrize(
    "error",
    [
        BrokenPipeError(),
        OSError("Socket is closed"),
        requests.ConnectionError(),
        requests.exceptions.ChunkedEncodingError(),
        httpx.ReadError(""),
        http.client.CannotSendRequest(),
        smtplib.SMTPServerDisconnected(),
        psycopg.OperationalError(),
        psycopg.errors.AdminShutdown(),
        psycopg2.InterfaceError(),
        of_mysql(2006),
        caused_by(psycopg2.OperationalError()),
        ExceptionGroup("", [ValueError(), ConnectionResetError()]),
    ],
    ids=repr,
)
def test_a_connection_error_is_known_by_any_clients_class_and_as_a_cause(error):
    assert is_connection_error(error)


@pytest.mark.parametrize(
    "error",
    [
        FileNotFoundError(),
        requests.HTTPError("404"),
        psycopg.errors.DeadlockDetected(),
        of_mysql(1054),
        caused_by(sqlite3.OperationalError("no such table"), sqlalchemy.exc.OperationalError("", (), None)),
    ],
    ids=repr,
)
def test_an_error_of_the_request_is_none(error):
    assert not is_connection_error(error)


class Rig:
    def __init__(self, *calls):
        self.resources = resources = Resources({}, Stop())
        for call in calls:
            for each in (call, *call.inner):
                each.rendered = lambda context, each=each: each.arguments
        self._supplies = list(map(resources.supply_of, calls))

    def item(self, act=lambda value: None, error=None):
        builder = SimpleNamespace(supplies=self._supplies, parent=self)
        (task := IndexedTask(builder, SimpleNamespace(index=0, members=()))).equip()
        act(value := task._opened[self._supplies[0]])
        task.leave_resources(error)
        return value

    def end(self):
        thread_life.close_mine()
        self.resources.close()
        return self.resources.flush(), self.resources.teardown_error is not None


class Client:
    def __init__(self):
        self.is_dead, self.queued = False, []

    def die(self):
        self.is_dead = True

    def close(self):
        if self.is_dead:
            raise BrokenPipeError


class Connection(Client):
    in_transaction = False

    def write(self):
        self.in_transaction = True

    def commit(self):
        self.in_transaction = False

    rollback = commit


def rig_of(kind, **options):
    @resource(per="thread", **options)
    def opened():
        with closing(kind()) as made:
            yield made

    return Rig(opened())


def test_all_of_the_threads_are_closed_in_order_and_made_anew_and_the_tasks_is_kept():
    events = []

    def noted(name, inner=None):
        events.append(f"+{name}")
        yield object()
        events.append(f"-{name}")

    of_thread = resource(per="thread")(noted)
    rig = Rig(of_thread("client", of_thread("tunnel")), resource(noted)("model"))
    first, second, third = rig.item(error=ValueError()), rig.item(error=ConnectionResetError()), rig.item()
    assert first is second is not third is rig.item()
    assert rig.end() == ("done", False)
    closed = ["-client", "-tunnel"]
    assert events == ["+tunnel", "+client", "+model", *closed, "+tunnel", "+client", *closed, "-model"]


@pytest.mark.parametrize("is_last", [False, True])
@pytest.mark.parametrize(
    ("kind", "buffered", "work", "ending"),
    [
        (Client, None, id, ("done", False)),
        (Connection, None, id, ("done", False)),
        (Connection, False, Connection.write, ("done", False)),
        (Connection, None, Connection.write, ("failed", True)),
        (Client, True, id, ("failed", True)),
        (Client, None, lambda client: client.queued.append(1), ("failed", True)),
    ],
)
def test_a_dead_ones_teardown_may_raise_only_if_it_held_nothing(kind, buffered, work, ending, is_last):
    rig = rig_of(kind, buffered=buffered)
    rig.item(work)
    rig.item(Client.die, ConnectionResetError())
    assert is_last or not rig.item().is_dead
    assert rig.end() == ending


def test_work_that_went_with_a_dead_connection_is_missed_although_its_teardown_is_silent():
    rig = rig_of(Connection)
    rig.item(Connection.write)
    rig.item(lambda db: setattr(db, "in_transaction", False), ConnectionResetError())
    rig.item(Connection.write)
    assert rig.end() == ("missed", False)


def test_work_that_a_live_connection_commits_as_it_is_replaced_counts():
    rig = rig_of(Connection)
    assert rig.item(Connection.write) is rig.item(error=requests.ConnectionError()) is not rig.item(Connection.write)
    assert rig.end() == ("done", False)


@pytest.mark.parametrize(("calls", "flush"), [(["rollback"], "missed"), (["commit", "write", "rollback"], "done")])
def test_a_rollback_by_an_item_that_succeeds_loses_what_others_have_left_uncommitted(calls, flush):
    rig = rig_of(Connection)
    rig.item(Connection.write)
    rig.item(lambda db: [getattr(db, name)() for name in calls])
    assert rig.end() == (flush, False)
