"""What an AWS client has been through does not reach the next item. The service is a stub that fails on request."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from airflow.providers.amazon.aws.hooks.s3 import S3Hook
from botocore import endpoint
from botocore.exceptions import ClientError

from taskiter_runner.engine.interrupts import Interrupted, interrupt
from tests.runner.items.hooks.steps import as_items

ROLE = """<AssumeRoleResponse><AssumeRoleResult><Credentials>
<AccessKeyId>dummy-{}-</AccessKeyId><SecretAccessKey>dummy</SecretAccessKey><SessionToken>dummy</SessionToken>
<Expiration>2120-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>"""


@pytest.fixture
def service(environment, monkeypatch):
    """The connections ``stub`` and ``role`` lead to it."""
    service = SimpleNamespace(roles=0, calls=0, on_call=lambda: None)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            service.roles += 1
            self.answer(200, ROLE.format(service.roles))

        def do_GET(self):
            service.calls += 1
            service.on_call()
            self.answer(503, "<Error><Code>SlowDown</Code></Error>")

        def answer(self, status, body):
            self.wfile.write(f"HTTP/1.0 {status} -\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        url = f"http://127.0.0.1:{server.server_port}"
        extra = {"endpoint_url": url, "region_name": "us-east-1", "service_config": {"sts": {"endpoint_url": url}}}
        for name, more in [("STUB", {}), ("ROLE", {"role_arn": "arn:aws:iam::000000000000:role/dummy"})]:
            fields = {"conn_type": "aws", "login": "dummy", "password": "dummy", "extra": extra | more}
            monkeypatch.setenv(f"AIRFLOW_CONN_{name}", json.dumps(fields))
        monkeypatch.setattr(endpoint, "time", SimpleNamespace(sleep=lambda seconds: None))
        yield service
        server.shutdown()


def client(mode, attempts):
    return S3Hook("stub", config={"retries": {"mode": mode, "total_max_attempts": attempts}}).get_conn()


def test_each_item_has_the_whole_retry_quota(service):
    def item():
        with pytest.raises(ClientError) as raised:
            client("standard", 60).get_object(Bucket="files", Key="a")
        return raised.value.response["ResponseMetadata"]["RetryAttempts"]

    assert as_items(item, item, reuse_hooks=None) == [59, 59]


def test_an_item_that_is_throttled_does_not_limit_the_next_ones_rate(service):
    def item():
        with pytest.raises(ClientError):
            (made := client("adaptive", 1)).get_object(Bucket="files", Key="a")
        return made

    first, second = as_items(item, item, reuse_hooks=None)
    assert first is not second and service.calls == 2


@pytest.mark.parametrize(
    "presign",
    [
        lambda made: made.generate_presigned_url("get_object", {"Bucket": "files", "Key": "a"}),
        lambda made: str(made.generate_presigned_post("files", "a")),
    ],
    ids=["url", "post"],
)
def test_an_item_presigns_with_credentials_as_fresh_as_a_new_clients(service, presign):
    clients = []

    def item(times):
        clients.append(made := S3Hook("role").get_conn())
        return [presign(made).partition("dummy-")[2][0] for _ in range(times)]

    keys = as_items(*(lambda times=times: item(times) for times in (1, 0, 2, 1)), reuse_hooks=None)
    assert keys == [["1"], [], ["2", "2"], ["3"]]
    assert len(set(clients)) == 1


def test_a_change_of_proxy_gets_another_client(service, monkeypatch):
    def item():
        return S3Hook("stub").get_conn()

    first, _, second = as_items(item, lambda: monkeypatch.setenv("no_proxy", "127.0.0.1,"), item, reuse_hooks=None)
    assert first is not second


def test_a_call_that_is_interrupted_is_not_sent_again(service):
    caller, has_ended = threading.get_ident(), threading.Event()

    def stall():
        if service.calls == 1:
            interrupt(caller, lambda: not has_ended.is_set(), awaits_a_wait=True)
            has_ended.wait()

    service.on_call = stall
    try:
        with pytest.raises(Interrupted):
            client("standard", 3).get_object(Bucket="files", Key="a")
    finally:
        has_ended.set()
    assert service.calls == 1
