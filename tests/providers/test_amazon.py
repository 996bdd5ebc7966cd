"""The Amazon provider's clients are reused by default, so these tests show that an item can't tell."""

import json

import pytest
from airflow.providers.amazon.aws.hooks.s3 import S3Hook
from botocore.client import BaseClient
from botocore.endpoint import Endpoint

from tests.runner.items.hooks.steps import as_items

pytestmark = pytest.mark.usefixtures("s3")


def client(**arguments):
    return lambda: S3Hook("s3", **arguments).get_conn()


def sharing(*items, reuse_hooks=None):
    clients = [each for each in as_items(*items, reuse_hooks=reuse_hooks) if each is not None]
    assert all(isinstance(each, BaseClient) for each in clients), clients
    return [clients.index(each) for each in clients]


def test_items_send_the_same_requests_and_get_the_same_answers_as_with_new_clients(monkeypatch):
    requests, clients, send = [], [], Endpoint._send
    varying = ("Authorization", "X-Amz-Date", "amz-sdk-invocation-id")

    def noted(endpoint, request):
        headers = {name: value for name, value in request.headers.items() if name not in varying}
        headers["User-Agent"] = headers["User-Agent"].decode().translate({ord(","): " ", ord("/"): " "}).split()
        headers["User-Agent"].sort()  # It lists features in the order of a set.
        requests.append((request.method, request.url, headers, request.headers["Authorization"].split(b"/")[0]))
        return send(endpoint, request)

    def with_hook(act):
        def item():
            clients.append((hook := S3Hook("s3")).get_conn())
            return act(hook)

        return item

    acts = [
        lambda hook: hook.load_string("new", "same/a", "files", replace=True),
        lambda hook: hook.copy_object("same/a", "same/b", "files", "files")["CopyObjectResult"]["ETag"],
        lambda hook: hook.read_key("same/b", "files"),
        lambda hook: hook.read_key("same/missing", "files"),
        lambda hook: hook.list_keys("files", "same/"),
        lambda hook: hook.get_conn().close(),
        lambda hook: hook.delete_objects("files", ["same/a", "same/b"]),
    ]

    def observed(reuse_hooks):
        requests.clear(), clients.clear()
        answers = as_items(*map(with_hook, acts * 2), reuse_hooks=reuse_hooks)
        return list(map(repr, answers)), list(requests), len(set(clients))

    monkeypatch.setattr(Endpoint, "_send", noted)
    *without, clients_without = observed(False)
    *by_default, clients_by_default = observed(None)
    assert by_default == without
    assert without[0][2] == "'new'" and "404" in without[0][3]
    assert (clients_without, clients_by_default) == (14, 1)


def test_other_arguments_get_another_client():
    configs = [client(config={"retries": {"max_attempts": each}}) for each in (1, 2, 1)]
    assert sharing(client(), client(region_name="eu-west-1"), client(), *configs) == [0, 1, 0, 3, 4, 3]


def test_an_edited_connection_gets_another_client(s3, monkeypatch):
    def edit():
        monkeypatch.setenv("AIRFLOW_CONN_S3", json.dumps(s3 | {"password": "another-dummy"}))

    assert sharing(client(), edit, client(), client()) == [0, 1, 1]


def test_so_does_a_change_to_the_variables_or_files_that_boto3_reads(monkeypatch, tmp_path):
    def write():
        (tmp_path / "config").write_text("[default]\n")

    def point():
        monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    assert sharing(client(), point, client(), write, client(), client()) == [0, 1, 2, 2]


@pytest.mark.parametrize(
    "alter",
    [
        lambda made: made.meta.events.register("before-send.s3", lambda **_: None),
        lambda made: setattr(made, "copy_object", print),
    ],
    ids=["handler", "method"],
)
def test_a_client_that_an_item_has_altered_is_not_reused(alter):
    assert sharing(client(), lambda: alter(S3Hook("s3").get_conn()), client(), client()) == [0, 1, 1]


def test_a_subclass_is_reused_only_when_asked():
    own = type("OwnHook", (S3Hook,), {"__module__": __name__})
    items = [lambda: own("s3").get_conn()] * 2
    assert (sharing(*items), sharing(*items, reuse_hooks=True)) == ([0, 1], [0, 0])
