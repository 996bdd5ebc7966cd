"""An item that changes the environment, the working directory or another setting of the process."""

import asyncio
import contextlib
import copy
import ctypes
import functools
import importlib
import io
import itertools
import locale
import multiprocessing
import os
import queue
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from os import chdir
from unittest import mock

import pytest
from airflow.sdk import BaseOperator, task
from airflow.sdk.exceptions import AirflowTaskTimeout
from airflow.triggers.base import BaseTrigger, TriggerEvent

from taskiter_runner import ItemPolicy, resource, source
from taskiter_runner.core.ambient import turns
from taskiter_runner.testing import run_task

NAME = "DEPLOY_PROFILE"
GETENV = ctypes.CDLL(None).getenv
GETENV.restype = ctypes.c_char_p


def in_c(name=NAME):
    return (GETENV(name.encode()) or b"").decode()


def in_child(name=NAME):
    return subprocess.run(["printenv", name], capture_output=True, text=True).stdout.strip()


def seen():
    """The variable, if Python, C and a child process agree on it."""
    [value] = {os.environ.get(NAME, ""), os.environ.copy().get(NAME, ""), in_c(), in_child()}
    return value


def until(check):
    deadline = time.monotonic() + 20
    while not check():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def one_waits():
    until(lambda: turns._queue or turns._parked)


def is_refused(ran, cause):
    return ran.state == "failed" and cause in str(ran.error) and 'run_in="process"' in str(ran.error)


@pytest.fixture(autouse=True)
def unchanged_afterwards():
    before = os.getcwd()
    yield
    assert (seen(), os.getcwd()) == ("", before)


def test_each_item_has_its_own_variable_and_one_that_sets_none_sees_none():
    together = threading.Barrier(3, timeout=20)

    @task(task_concurrency=3)
    def deploy(profile):
        together.wait()
        if profile:
            os.environ[NAME] = profile
        else:
            until(lambda: len(turns._queue) == 2)
        return [seen(), ThreadPoolExecutor(1).submit(seen).result()]

    assert run_task(deploy, {"profile": ["test", "", "live"]}).result == [["test"] * 2, [""] * 2, ["live"] * 2]


def umask():
    return int(subprocess.check_output("umask", shell=True), 8)


def set_zone(zone):
    os.environ["TZ"] = zone
    time.tzset()


@pytest.mark.parametrize(
    ("write", "read", "value"),
    [
        (lambda path: chdir(path), os.getcwd, "/usr"),
        (lambda path: contextlib.chdir(path).__enter__(), os.getcwd, "/usr"),
        (lambda value: os.putenv(NAME, value), in_c, "live"),
        (lambda value: os.environb.update({NAME.encode(): value.encode()}), seen, "live"),
        (lambda _: os.environ.pop("PYTEST_VERSION"), lambda: in_c("PYTEST_VERSION"), ""),
        (lambda mask: os.umask(mask), umask, 0o057),
        (
            lambda name: locale.setlocale(locale.LC_NUMERIC, name),
            lambda: locale.setlocale(locale.LC_NUMERIC),
            "C.UTF-8",
        ),
        (set_zone, lambda: time.tzname[0] + "-3", "XYZ-3"),
        (lambda seconds: socket.setdefaulttimeout(seconds), socket.getdefaulttimeout, 77.0),
    ],
)
@pytest.mark.parametrize("run_in", ["thread", "process"])
def test_a_later_item_does_not_see_a_change(write, read, value, run_in):
    @task(task_concurrency=1, item_policy=ItemPolicy(run_in=run_in))
    def work(changes):
        if changes:
            write(value)
        return read()

    before = read()
    assert run_task(work, {"changes": [True, False]}).result == [value, before]


def test_redirected_output_holds_only_the_items_own_lines():
    together = threading.Barrier(2, timeout=20)

    @task(task_concurrency=2)
    def capture(word):
        together.wait()
        if word == "loud":
            one_waits()
            return print(word)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            print(word)
        return output.getvalue()

    assert run_task(capture, {"word": ["quiet", "loud"]}).result == ["quiet\n", None]


def test_items_run_side_by_side_again_once_they_have_undone_their_changes():
    together = threading.Barrier(2, timeout=20)

    @task(task_concurrency=2)
    def work(profile):
        together.wait()
        os.environ[NAME] = profile
        found = seen()
        del os.environ[NAME]
        together.wait()
        return found

    assert run_task(work, {"profile": ["a", "b"]}).result == ["a", "b"]


def test_airflows_variables_and_what_changes_nothing_keep_items_side_by_side():
    together = threading.Barrier(2, timeout=20)

    @task(task_concurrency=2)
    def work(value):
        together.wait()
        os.environ.update(PATH=os.environ["PATH"], AIRFLOW_CONN_MINE=value)
        os.chdir(os.getcwd())
        locale.getpreferredencoding()
        together.wait()
        return [os.environ["AIRFLOW_CONN_MINE"], in_child("AIRFLOW_CONN_MINE")]

    assert run_task(work, {"value": ["a", "b"]}).result == [["a", "a"], ["b", "b"]]
    assert "AIRFLOW_CONN_MINE" not in os.environ


def test_a_fork_and_a_shell_get_an_items_airflow_variable():
    @task
    def work(value):
        os.environ["AIRFLOW_VAR_MINE"] = value
        with multiprocessing.get_context("fork").Pool(1) as pool:
            forked = pool.apply(in_c, ["AIRFLOW_VAR_MINE"])
        return [forked, os.system(f"test $AIRFLOW_VAR_MINE = {value}")]

    assert run_task(work, {"value": ["a"]}).result == [["a", 0]]


def test_what_a_module_or_a_resource_sets_is_for_all_items(tmp_path, monkeypatch):
    (tmp_path / "sets_a_variable.py").write_text("import os\nos.environ['FROM_MODULE'] = 'module'")
    monkeypatch.syspath_prepend(tmp_path)

    @resource
    def profile():
        os.environ[NAME] = "resource"
        yield
        del os.environ[NAME], os.environ["FROM_MODULE"], sys.modules["sets_a_variable"]

    @task(task_concurrency=1)
    def work(x, given):
        importlib.import_module("sets_a_variable")
        return [in_c("FROM_MODULE"), seen()]

    assert run_task(work.partial(given=profile()), {"x": [1, 2]}).result == [["module", "resource"]] * 2


@pytest.mark.parametrize("is_async", [False, True])
def test_a_source_keeps_its_changes_to_itself(is_async):
    def profiles():
        os.environ[NAME] = "source"
        yield seen()
        yield seen()

    async def aprofiles():
        for each in profiles():
            yield each

    work = task(lambda x: [x, seen()], task_id="work")
    assert run_task(work, {"x": source(aprofiles if is_async else profiles)()}).result == [["source", ""]] * 2


def test_a_callback_sees_what_its_item_has_changed():
    found = []

    @task(on_success_callback=lambda _: found.append((seen(), os.getcwd())))
    def work(folder):
        os.environ[NAME] = folder
        os.chdir(folder)

    run_task(work, {"folder": ["/usr", "/etc"]})
    assert sorted(found) == [("/etc", "/etc"), ("/usr", "/usr")]


class Looks(BaseTrigger):
    """Says what it sees while another item is alone."""

    has_looked = threading.Event()

    def serialize(self):
        return f"{__name__}.Looks", {}

    async def run(self):
        await asyncio.to_thread(until, lambda: in_c() == "stays")
        found = [os.environ.get(NAME), in_child(), subprocess.check_output("pwd", text=True).strip()]
        self.has_looked.set()
        yield TriggerEvent(found)


class Deploys(BaseOperator):
    has_set = threading.Event()

    def __init__(self, *, profile, **kwargs):
        super().__init__(**kwargs)
        self.profile = profile

    def execute(self, context):
        if self.profile == "defers":
            os.environ["AIRFLOW_VAR_MINE"] = "before"
            self.has_set.set()
            self.defer(trigger=Looks(), method_name="resumed")
        self.has_set.wait(20)
        os.chdir("/usr")
        os.environ[NAME] = self.profile
        return Looks.has_looked.wait(20)

    def resumed(self, context, event):
        return [*event, seen(), os.getenv("AIRFLOW_VAR_MINE")]


def test_a_trigger_keeps_no_item_waiting_and_sees_no_items_variables():
    deploy = Deploys.partial(task_id="deploy", task_concurrency=2)
    assert run_task(deploy, {"profile": ["defers", "stays"]}).result == [[None, "", os.getcwd(), "", None], True]


class SetsEarly(BaseOperator):
    def __init__(self, *, profile, **kwargs):
        super().__init__(**kwargs)
        os.environ[NAME] = profile

    def execute(self, context):
        return seen()


def test_what_a_constructor_sets_is_its_items():
    assert run_task(SetsEarly.partial(task_id="early"), {"profile": ["a", "b"]}).result == ["a", "b"]


@pytest.mark.parametrize("timeout", [None, 0.5])
def test_async_items_that_begin_with_a_change_take_turns(timeout):
    @task(task_concurrency=8, item_policy=ItemPolicy(timeout=timeout))
    async def deploy(profile):
        os.environ[NAME] = profile
        await asyncio.sleep(0.1 if timeout else 0)
        return [os.environ[NAME], in_c()]

    assert run_task(deploy, {"profile": list("abcdefgh")}).result == [[each] * 2 for each in "abcdefgh"]


def test_an_async_item_that_changes_a_variable_beside_others_fails_the_task_whatever_it_catches():
    together = asyncio.Barrier(2)

    @task(task_concurrency=2, item_policy=ItemPolicy(tolerated_failures=2))
    async def deploy(profile):
        await together.wait()
        with contextlib.suppress(BaseException):
            os.environ[NAME] = profile

    assert is_refused(run_task(deploy, {"profile": ["a", "b"]}), f"changes the variable {NAME} while other items")


def test_the_wait_does_not_count_towards_the_timeout():
    together = threading.Barrier(8, timeout=20)

    @task(task_concurrency=8, item_policy=ItemPolicy(timeout=1))
    def deploy(profile):
        together.wait()
        os.environ[NAME] = profile
        time.sleep(0.2)
        return in_c()

    assert run_task(deploy, {"profile": list("abcdefgh")}).result == list("abcdefgh")


def test_items_that_have_waited_still_keep_to_the_rate_limit():
    starts = itertools.count()

    @task(task_concurrency=8, item_policy=ItemPolicy(rate_limit="10/s"))
    def work(x):
        if next(starts) == 0:
            os.environ[NAME] = "first"
            time.sleep(0.9)
        return time.monotonic()

    moments = list(run_task(work, {"x": range(8)}).result)
    assert max(moments) - min(moments) > 0.2


@pytest.mark.parametrize("kind", ["semaphore", "queue"])
def test_items_that_wait_for_a_bounded_pool_let_the_holder_change_the_process(kind):
    together, semaphore, clients = threading.Barrier(4, timeout=20), threading.Semaphore(1), queue.Queue()
    clients.put("client")

    @contextlib.contextmanager
    def borrowed():
        client = clients.get(timeout=20)
        yield
        clients.put(client)

    @task(task_concurrency=4)
    def deploy(profile):
        together.wait()
        with semaphore if kind == "semaphore" else borrowed():
            before = in_c()
            os.environ[NAME] = profile
        return [before, seen()]

    assert run_task(deploy, {"profile": list("abcd")}).result == [["", each] for each in "abcd"]


def test_a_change_under_a_lock_that_a_sibling_waits_for_fails_the_task(monkeypatch):
    monkeypatch.setattr(turns, "SECONDS_AT_A_LOCK", 0.2)
    together, lock = threading.Barrier(2, timeout=20), threading.Lock()

    @task(task_concurrency=2)
    def deploy(profile):
        together.wait()
        with lock:
            os.environ[NAME] = profile

    assert is_refused(run_task(deploy, {"profile": ["a", "b"]}), "waits for a lock")


@pytest.mark.parametrize(
    ("limit", "timeout", "cause"),
    [("SECONDS_AT_A_LOCK", 0.3, "has timed out and still runs"), ("SECONDS_WITHOUT_AN_END", None, "does not end")],
)
def test_a_wait_for_a_sibling_that_does_not_end_fails_the_task(limit, timeout, cause, monkeypatch):
    monkeypatch.setattr(turns, limit, 0.2)
    has_begun, may_end = threading.Event(), threading.Event()

    @task(task_concurrency=2, item_policy=ItemPolicy(timeout=timeout))
    def deploy(profile):
        if not profile:
            has_begun.set()
            with suppress(AirflowTaskTimeout):
                may_end.wait(20)
            return may_end.wait(20)
        has_begun.wait(20)
        try:
            os.environ[NAME] = profile
        finally:
            may_end.set()

    assert is_refused(run_task(deploy, {"profile": ["", "a"]}), cause)


IS_SET_UP, SETTING_UP = False, threading.Lock()


def set_up_behind_a_flag():
    global IS_SET_UP
    with SETTING_UP:
        if not IS_SET_UP:
            os.environ[NAME] = "once"
            IS_SET_UP = True


@functools.cache
def set_up_behind_a_cache():
    os.environ.setdefault(NAME, "once")


@pytest.mark.parametrize("set_up", [set_up_behind_a_flag, set_up_behind_a_cache])
def test_what_is_set_on_first_use_is_for_all_items(set_up):
    @task(task_concurrency=1)
    def work(x):
        set_up()
        return seen()

    try:
        assert run_task(work, {"x": [1, 2]}).result == ["once"] * 2
    finally:
        os.environ.pop(NAME, None)


@functools.cache
def client_made_under_a_patch():
    with mock.patch.dict(os.environ, {NAME: "brief"}):
        return [in_c(), NAME.encode() in turns.variables]


def test_a_brief_change_on_first_use_is_the_items_own():
    work = task(lambda x: client_made_under_a_patch(), task_id="work")
    assert run_task(work, {"x": [1]}).result == [["brief", False]]


def test_a_deep_copy_of_the_environment_can_restore_it():
    @task
    def work(profile):
        saved = copy.deepcopy(os.environ)
        os.environ[NAME] = profile
        os.environ.clear()
        os.environ.update(saved)
        return [seen(), "PATH" in os.environ]

    assert run_task(work, {"profile": ["a"]}).result == [["", True]]


@pytest.mark.parametrize("width", [1, 2])
def test_an_item_that_replaces_the_environment_does_so_for_no_other(width, monkeypatch):
    monkeypatch.setattr(os, "environ", os.environ)
    together = threading.Barrier(width, timeout=20)

    @task(task_concurrency=width)
    def work(profile):
        together.wait()
        if profile:
            os.environ = {**os.environ, NAME: profile}  # noqa: B003
        together.wait()
        return os.environ.get(NAME)

    ran = run_task(work, {"profile": ["a", ""]})
    assert ran.result == ["a", None] if width == 1 else is_refused(ran, "os.environ was replaced")


def test_an_async_item_waits_for_a_read_of_the_source():
    is_reading = threading.Event()

    @source
    def profiles():
        yield "a"
        is_reading.set()
        one_waits()

    @task(task_concurrency=1)
    async def deploy(profile):
        await asyncio.to_thread(is_reading.wait, 20)
        os.environ[NAME] = profile
        return in_c()

    assert run_task(deploy, {"profile": profiles()}).result == ["a"]


def where():
    return [os.getenv(NAME), in_c(), os.getcwd()]


def test_a_shared_process_pool_has_the_submitters_variables_and_directory():
    @task(task_concurrency=1)
    def work(folder):
        if folder:
            os.environ[NAME] = folder
            os.chdir(folder)
        return shared.submit(where).result()

    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as shared:
        found = run_task(work, {"folder": ["/usr", "", "/etc"]}).result
    assert found == [["/usr"] * 3, [None, "", os.getcwd()], ["/etc"] * 3]


@pytest.mark.parametrize("kind", ["constructor", "map", "teardown"])
def test_code_that_is_no_step_does_not_see_an_items_directory(kind, monkeypatch):
    in_turn, has_moved, found = turns.in_turn, threading.Event(), []
    has_begun, is_late = threading.Event(), itertools.count()

    def look(value=None):
        found.append(os.getcwd())
        return value

    def late(function, *args):
        """Have the call for the second item come while the first has moved."""
        name = {"constructor": "_make_operator", "map": "mapped", "teardown": "next"}[kind]
        if function.__name__ == name and next(is_late) == (kind != "teardown"):
            has_begun.set()
            assert has_moved.wait(20)
        return in_turn(function, *args)

    class Moves(BaseOperator):
        def __init__(self, *, folder, given, **kwargs):
            super().__init__(**kwargs)
            look() if kind == "constructor" else None

        def execute(self, context):
            if context["ti"].map_index == 0:
                assert has_begun.wait(20)
                os.chdir("/usr")
                has_moved.set()
                until(lambda: turns._parked)
            elif kind == "teardown" and not has_begun.is_set():
                raise ConnectionError

    @resource(per="thread")
    def connection():
        yield
        look()

    monkeypatch.setattr(turns, "in_turn", late)
    folders = source(lambda: (yield from ["/usr", "/etc"]))().map(look)
    policy = ItemPolicy(retries=1, retry_delay=0)
    moves = Moves.partial(
        task_id="moves", task_concurrency=2, item_policy=policy, given=None if kind != "teardown" else connection()
    )
    assert run_task(moves, {"folder": folders}).state == "success"
    assert set(found) == {os.getcwd()}
