import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from taskiter_conformance.proxy import Fault, Proxy, Response


@pytest.fixture
def server():
    with Proxy("http://127.0.0.1:0") as server:
        server.add(Fault(answer=lambda exchange: Response(200, exchange.body)))
        yield server


@pytest.fixture
def proxy(server):
    with Proxy(server.url) as proxy:
        yield proxy


@pytest.fixture
def put(proxy):
    with httpx.Client(base_url=proxy.url, trust_env=False, timeout=60) as client:
        yield lambda path: client.put(path, content=b"sent")


def test_an_error_hits_only_the_chosen_requests_of_its_route(proxy, server, put):
    proxy.add(Fault("PUT /a/*", status=503, after=1, times=2))
    statuses = [put(path).status_code for path in ["/a/1", "/b/1", "/a/1?query", "/a/2", "/a/3"]]
    assert statuses == [200, 200, 503, 503, 200]
    assert len(server.exchanges()) == 3


@pytest.mark.parametrize(("drop", "landed"), [("request", 0), ("reply", 1)])
def test_a_connection_drops_before_or_after_the_write_lands(proxy, server, put, drop, landed):
    proxy.add(Fault(drop=drop))
    with pytest.raises(httpx.RemoteProtocolError):
        put("/a")
    assert len(server.exchanges()) == landed


def test_an_outage_ends_with_its_block(proxy, put):
    with proxy.outage(), pytest.raises(httpx.RemoteProtocolError):
        put("/a")
    assert put("/a").content == b"sent"


def test_a_held_request_waits_while_a_delayed_one_passes(proxy, server, put):
    held = proxy.add(Fault("PUT /held", hold=threading.Event()))
    proxy.add(Fault("PUT /slow", delay=0.05))
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(put, "/held")
        assert held.hit.wait(30)
        put("/slow")
        held.hold.set()
        waiting.result()
    assert [exchange.route for exchange in server.exchanges()] == ["PUT /slow", "PUT /held"]
    assert server.exchanges()[0].arrived - proxy.exchanges("PUT /slow")[0].arrived >= 0.05
