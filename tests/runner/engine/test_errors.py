"""What is read from an item's error, in the task and after its way back from a worker process."""

import asyncio
import pickle
import subprocess
import threading
import traceback
import urllib.request
from datetime import UTC, datetime, timedelta
from email.utils import format_datetime
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace
from urllib.parse import quote, unquote

import aiohttp
import httpx
import pydantic
import pytest
import requests
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSensorTimeout, XComNotFound

from taskiter_runner import ItemPolicy
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.overload import LONGEST_WAIT, is_refusal, is_timeout, retry_after
from taskiter_runner.engine.processes.wire import PackedError, note_classes
from taskiter_runner.engine.retries import History, Retries


class Refusing(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(429)
        self.send_header("retry-after", unquote(self.path[1:]))
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def api():
    with HTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield lambda header: f"http://127.0.0.1:{server.server_port}/{quote(header)}"
        server.shutdown()


def with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url).raise_for_status()


def with_httpx(url):
    httpx.get(url, trust_env=False, verify=False).raise_for_status()


def with_aiohttp(url):
    async def get():
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            await session.get(url)

    asyncio.run(get())


def with_urllib(url):
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url)


def with_a_hook(url):
    from airflow.providers.http.hooks.http import HttpHook

    HttpHook().check_response(raised(with_requests, url).response)


def with_a_task_group(url):
    async def get():
        async with asyncio.TaskGroup() as group:
            group.create_task(asyncio.to_thread(with_httpx, url))

    asyncio.run(get())


def raised(function, *arguments):
    with pytest.raises(BaseException) as caught:
        function(*arguments)
    return caught.value


def raising(error):
    raise error


def from_a_worker(error):
    note_classes()
    return pickle.loads(pickle.dumps(PackedError.of(error))).unpack()


@pytest.mark.parametrize("get", [with_requests, with_httpx, with_aiohttp, with_urllib, with_a_hook, with_a_task_group])
def test_retry_after_is_read_from_each_clients_error(api, get):
    error = raised(get, api("7"))
    copy = from_a_worker(error)
    assert (retry_after(error), retry_after(copy)) == (7, 7)
    assert (type(copy), str(copy)) == (type(error), str(error))


@pytest.mark.parametrize(
    ("header", "wait"), [("0.5", 0.5), ("86400", LONGEST_WAIT), ("-3", 0), ("nan", 0), ("soon", 0)]
)
def test_retry_after_is_capped_and_nonsense_is_ignored(api, header, wait):
    assert retry_after(raised(with_requests, api(header))) == wait


def test_retry_after_may_be_a_date(api):
    date = format_datetime(datetime.now(UTC) + timedelta(seconds=200), usegmt=True)
    assert 150 < retry_after(raised(with_requests, api(date))) <= 200


@pytest.mark.parametrize("get", [with_requests, with_httpx, with_aiohttp, with_urllib, with_a_hook])
def test_each_clients_429_is_a_refusal_with_no_header_too(api, get):
    note_classes()
    error = raised(get, api(""))
    assert is_refusal(error)
    assert is_refusal(PackedError.of(error).unpack())


def error_named(name, *args, **attributes):
    return type(name, (Exception,), attributes)(*args)


def of_grpc(status, details=""):
    return error_named("RpcError", details, code=lambda _: SimpleNamespace(name=status))


TOO_LARGE = "Stream removed (CLIENT: Received message larger than max (5000000 vs. 4194304))"


@pytest.mark.parametrize(
    ("error", "wait"),
    [
        (error_named("ClientError", response={"ResponseMetadata": {"HTTPHeaders": {"retry-after": "7"}}}), 7),
        (error_named("ClientError", response={"ResponseMetadata": {"HTTPHeaders": {"x-amz-retry-after": "500"}}}), 0.5),
        (error_named("ClientError", response={"ResponseMetadata": {"HTTPHeaders": {}}}), 0),
        (error_named("HttpError", resp={"status": "429", "retry-after": "7"}), 7),
        (error_named("HttpResponseError", response=SimpleNamespace(headers={"x-ms-retry-after-ms": "1500"})), 1.5),
    ],
)
def test_the_wait_is_read_where_the_clouds_clients_keep_it(error, wait):
    assert retry_after(error) == wait


@pytest.mark.parametrize(
    ("error", "refused", "timed_out"),
    [
        (of_grpc("RESOURCE_EXHAUSTED", TOO_LARGE), False, False),
        (error_named("ResourceExhausted", f"429 {TOO_LARGE}", code=429, grpc_status_code=8), False, False),
        (of_grpc("UNAVAILABLE", "try later"), True, False),
        (of_grpc("UNAVAILABLE", "Socket closed"), False, True),
        (of_grpc("DEADLINE_EXCEEDED"), False, True),
        (of_grpc("NOT_FOUND"), False, False),
        (
            RuntimeError("<_InactiveRpcError of RPC that terminated with:\n\tstatus = StatusCode.UNAVAILABLE"),
            True,
            False,
        ),
        (error_named("QueryCanceled", "storniere Anfrage wegen Zeitüberschreitung", sqlstate="57014"), False, True),
        (error_named("QueryCanceled", "canceling statement due to user request", pgcode="57014"), False, False),
        (error_named("LockNotAvailable", "canceling statement due to lock timeout"), False, True),
        (error_named("OperationalError", 3024, "interrupted", __module__="pymysql.err"), False, True),
        (error_named("OperationalError", 1203, "no more", __module__="MySQLdb"), True, False),
        (error_named("OperationalError", 1062, "duplicate", __module__="pymysql.err"), False, False),
        (KeyError(3024), False, False),
        (error_named("ClientError", response={"Error": {"Code": "RequestTimeout"}}), False, True),
        (error_named("ClientError", response={"Error": {"Code": "SlowDown"}}), True, False),
        (error_named("ClientError", response={"Error": {"Code": "ThrottlingException"}}), True, False),
        (error_named("ClientError", response={"ResponseMetadata": {"HTTPStatusCode": 503}}), True, False),
        (error_named("ClientError", response={"Error": {"Code": "NoSuchKey"}}), False, False),
        (error_named("RateLimitError"), True, False),
        (error_named("HttpResponseError", error_code="ServerBusy"), True, False),
        (error_named("RpcError", code=lambda _: SimpleNamespace(name="RESOURCE_EXHAUSTED")), True, False),
        (error_named("HttpError", resp=SimpleNamespace(status=429)), True, False),
        (error_named("OperationalError", "FATAL:  sorry, too many clients already"), True, False),
        (error_named("HTTPError", status=403, headers={"Retry-After": "1"}), True, False),
        (AirflowException("429:Too Many Requests"), True, False),
        (error_named("HTTPError", status=504), False, True),
        (httpx.ReadTimeout("slow"), False, True),
        (TimeoutError(), False, True),
        (AirflowSensorTimeout(), False, False),
        (error_named("HTTPError", status=404), False, False),
        (error_named("Odd", response=property(lambda _: 1 / 0)), False, False),
        (ValueError("customer 429: no such id"), False, False),
    ],
)
def test_overload_is_told_from_other_errors(error, refused, timed_out):
    assert (is_refusal(error), is_timeout(error)) == (refused, timed_out)


def is_retried(error, attempt=1, **policy):
    return Retries(ItemPolicy(retries=2, **policy)).follow(error, History(attempt - 1), 0, Admission(1)) is not None


def test_an_item_is_retried_as_often_as_the_policy_says():
    assert [is_retried(ValueError(), attempt) for attempt in (1, 2, 3)] == [True, True, False]


@pytest.mark.parametrize("error", [AirflowFailException(), AirflowSensorTimeout()])
def test_an_error_that_forbids_a_tasks_retry_forbids_an_items(error):
    assert not is_retried(error, retry_on=lambda _: True)


def test_retry_on_classes_match_the_cause_of_a_hooks_error(api):
    error = raised(with_a_hook, api(""))
    assert type(error) is AirflowException
    assert is_retried(error, retry_on=requests.HTTPError)
    assert not is_retried(error, retry_on=(KeyError, TimeoutError))


def test_a_retry_on_function_decides_and_its_own_failure_means_no():
    errors = [OSError(5, "io"), OSError(2, "absent"), KeyError()]
    assert [is_retried(error, retry_on=lambda each: each.errno == 5) for error in errors] == [True, False, False]


def test_retry_after_pauses_the_others_even_if_its_item_is_not_retried(api):
    admission = Admission(1)
    assert not Retries(ItemPolicy()).follow(raised(with_requests, api("60")), History(), 1000, admission)
    assert admission.paused_until == 1060


@pytest.mark.parametrize(
    ("first", "attempt", "least"), [(2, 1, 2), (2, 2, 4), (2, 5, 32), (2, 10_000, LONGEST_WAIT), (900, 3, 900)]
)
def test_backoff_doubles_up_to_its_cap_with_jitter(first, attempt, least):
    retries = Retries(ItemPolicy(retries=attempt, retry_delay=timedelta(seconds=first)))
    waits = {retries.follow(OSError(), History(attempt - 1), 0, Admission(1)).at for _ in range(50)}
    assert len(waits) > 1
    assert least <= min(waits) <= max(waits) <= 1.5 * least


class Formatting(Exception):
    def __init__(self, code):
        super().__init__(f"code {code}")
        self.code = code


class Slotted(Exception):
    __slots__ = ("code",)

    def __init__(self, *, code):
        self.code = code


class Holding(Exception):
    def __init__(self):
        self.lock, self.code = threading.Lock(), 3

    def __str__(self):
        return f"locked: {self.lock.locked()}"


@pytest.mark.parametrize(
    ("error", "attributes"),
    [
        (Formatting(5), ["code", "args"]),
        (Slotted(code=5), ["code"]),
        (XComNotFound("d", "t", "k"), ["key"]),
        (SystemExit(3), ["code"]),
        (KeyError("k"), ["args"]),
        (raised(open, "/absent/file"), ["errno", "filename"]),
        (raised(b"\xff".decode), ["start", "reason"]),
        (raised(__import__, "absent_module"), ["name"]),
        (subprocess.CalledProcessError(2, "ls", b"out"), ["returncode", "output"]),
        (requests.JSONDecodeError("bad", "{", 1), ["pos"]),
        (raised(pydantic.TypeAdapter(int).validate_python, "x"), ["title"]),
    ],
    ids=lambda each: type(each).__name__,
)
def test_an_error_comes_back_from_a_worker_with_its_class_text_and_attributes(error, attributes):
    copy = from_a_worker(error)
    assert (type(copy), str(copy)) == (type(error), str(error))
    assert [getattr(copy, name) for name in attributes] == [getattr(error, name) for name in attributes]


def test_an_error_whose_text_needs_what_cannot_be_pickled_keeps_its_text_and_the_rest():
    copy = from_a_worker(Holding())
    assert isinstance(copy, Holding)
    assert (type(copy).__name__, str(copy), copy.code) == ("Holding", "locked: False", 3)


def test_an_error_comes_back_with_its_traceback_notes_and_causes():
    def fail():
        try:
            raising(KeyError("inner"))
        except KeyError as error:
            error.add_note("a note")
            raise ValueError("outer") from error

    def lines(error):
        return [line for line in "".join(traceback.format_exception(error)).splitlines() if line.strip(" ^~")]

    error = raised(fail)
    assert lines(from_a_worker(error)) == lines(error)


def test_errors_that_cause_each_other_come_back():
    one, other = KeyError(1), ValueError(2)
    one.__cause__, other.__cause__ = other, one
    assert repr(from_a_worker(one).__cause__.__cause__) == "KeyError(1)"
