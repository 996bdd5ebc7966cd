import queue
import socket
import sqlite3
import ssl
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
import requests
import tenacity
import urllib3
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ed25519

from taskiter_runner.core.frames import current_frames
from taskiter_runner.engine import interrupts
from taskiter_runner.engine.blocked import Call
from taskiter_runner.engine.interrupts import Interrupted, interrupt

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"


class Connection:
    cursor = commit = None
    cancels = 0

    def cancel(self):
        self.cancels += 1


def blocked_in(pool, function, *args):
    """Return the job and its thread, once that is inside the function."""
    threads = []
    job = pool.submit(lambda: threads.append(threading.get_ident()) or function(*args))
    while not (threads and current_frames()[threads[0]].f_code is function.__code__):
        pass
    return job, threads[0]


def hold(connection, lock):
    with lock:
        pass


def waiting_in(pool, name, function):
    """Return the job and its thread, once that is in a call of this name."""
    threads = queue.SimpleQueue()
    job = pool.submit(lambda: threads.put(threading.get_ident()) or function())
    thread = threads.get()
    while not job.done() and Call(thread, current_frames()[thread]).name != name:
        time.sleep(0.001)
    return job, thread


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        yield server


@pytest.fixture
def tls(tmp_path):
    """The contexts of a server and of a client that trusts it."""
    key, name = ed25519.Ed25519PrivateKey.generate(), x509.Name.from_rfc4514_string("CN=test")
    dates = datetime(2020, 1, 1, tzinfo=UTC), datetime(2120, 1, 1, tzinfo=UTC)
    certificate = x509.CertificateBuilder(name, name, key.public_key(), 1, *dates).sign(key, None)
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    (file := tmp_path / "pem").write_bytes(certificate.public_bytes(pem) + secret)
    serving, calling = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    serving.load_cert_chain(file)
    calling.load_verify_locations(file)
    calling.check_hostname = False
    return serving, calling


def test_a_query_is_found_through_its_cursor_and_ended_and_not_retried(pool):
    cursor, begun = sqlite3.connect(":memory:", check_same_thread=False).cursor(), []
    cursor.connection.set_trace_callback(begun.append)

    @tenacity.retry(stop=tenacity.stop_after_attempt(2))
    def query(cursor=cursor):
        cursor.execute(ENDLESS)

    job, thread = waiting_in(pool, "execute", query)
    while not begun:  # SQLite ignores an interrupt that comes before the statement has begun.
        time.sleep(0.001)
    interrupt(thread, lambda: True)
    assert isinstance(job.exception(), Interrupted)
    assert begun == [ENDLESS]


def by_lines(client, commit):
    for _ in client.makefile("rb"):
        pass
    commit("lines")


def by_chunks(client, commit):
    while client.recv(100):
        pass
    commit("chunks")


@pytest.mark.parametrize("is_secure", [False, True])
@pytest.mark.parametrize("read", [by_lines, by_chunks])
def test_a_reader_gets_an_error_and_never_the_end_of_its_stream(pool, server, tls, read, is_secure):
    done, client, (peer, _) = [], socket.create_connection(server.getsockname()), server.accept()
    if is_secure:
        accepting = pool.submit(tls[0].wrap_socket, peer, server_side=True)
        client, peer = tls[1].wrap_socket(client), accepting.result()

    def item():
        try:
            read(client, done.append)
        finally:
            time.sleep(0)
            done.append("tidied")

    with client, peer:
        job, thread = waiting_in(pool, "read" if is_secure else "recv" if read is by_chunks else "recv_into", item)
        interrupt(thread, lambda: True)
        assert isinstance(job.exception(), Interrupted)
    assert done == ["tidied"]


@pytest.mark.parametrize("layer", ["urllib3", "tenacity"])
def test_a_client_does_not_send_the_call_again(pool, server, layer):
    url, session = "http://{}:{}/".format(*server.getsockname()), requests.Session()
    session.trust_env = False
    if layer == "urllib3":
        session.mount(url, requests.adapters.HTTPAdapter(max_retries=urllib3.Retry(total=1)))
    retrying = tenacity.Retrying(stop=tenacity.stop_after_attempt(2 if layer == "tenacity" else 1), reraise=True)
    job, thread = waiting_in(pool, "recv_into", lambda: retrying(session.put, url, timeout=5))
    interrupt(thread, lambda: True)
    assert isinstance(job.exception(), Interrupted)
    server.accept()[0].close()
    server.setblocking(False)
    with pytest.raises(BlockingIOError):
        server.accept()


def test_a_wait_for_another_thread_is_woken(pool):
    results = queue.Queue()
    job, thread = waiting_in(pool, "acquire", lambda: results.get(timeout=5))
    interrupt(thread, lambda: True)
    assert isinstance(job.exception(), Interrupted)
    assert not results.not_empty._waiters and not results.mutex.locked()


def test_a_thread_that_takes_a_lock_is_left_alone_until_it_backs_off(pool):
    lock, held = threading.Lock(), []

    def item():
        lock.acquire()
        held.append(True)
        lock.release()
        for _ in range(500):
            time.sleep(0.01)

    with lock:
        job, thread = waiting_in(pool, "acquire", item)
        interrupt(thread, lambda: not job.done(), awaits_a_wait=True)
    assert isinstance(job.exception(), Interrupted)
    assert held and not lock.locked()


def test_a_wait_of_our_own_is_left_alone(pool):
    answered, module = threading.Event(), {"__name__": "taskiter_comms.calls"}
    exec("def ask(answered): return answered.wait()", module)
    job, thread = waiting_in(pool, "acquire", lambda: module["ask"](answered))
    interrupt(thread, lambda: True)
    answered.set()
    assert job.result()


@pytest.mark.parametrize(("holders", "is_wanted", "cancels"), [(1, True, 1), (2, True, 0), (1, False, 0)])
def test_a_connection_that_is_shared_or_has_moved_on_is_left_alone(holders, is_wanted, cancels, monkeypatch):
    monkeypatch.setattr(interrupts, "in_own_thread", lambda work: work())
    connections, lock = [Connection()], threading.Lock()
    with ThreadPoolExecutor() as pool, lock:
        threads = [blocked_in(pool, hold, connections[0], lock)[1] for _ in range(holders)]
        interrupt(threads[0], lambda: is_wanted)
    assert connections[0].cancels == cancels
