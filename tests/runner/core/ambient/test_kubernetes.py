"""
Kubernetes' client loads a cluster into a default for the whole process, from which the next client is made.

Before Python 3.12 a lock in `cached_property` hid that from users of ``api_client``, so these call ``get_conn()``.
"""

import asyncio
import json
import multiprocessing
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from airflow.sdk import task

from taskiter_runner import resource
from taskiter_runner.testing import run_task


class Cluster(BaseHTTPRequestHandler):
    """The first part of the path is the cluster's name, and it has one namespace of that name."""

    def do_GET(self):
        body = json.dumps({"metadata": {"name": self.path.split("/")[1]}}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(body)


@pytest.fixture
def config_of(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("AIRFLOW_CONN_KUBERNETES_DEFAULT", "kubernetes://")
    with ThreadingHTTPServer(("127.0.0.1", 0), Cluster) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield lambda name: {
            "current-context": "it",
            "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
            "clusters": [{"name": "it", "cluster": {"server": f"http://127.0.0.1:{server.server_port}/{name}"}}],
            "users": [{"name": "it", "user": {"token": "dummy"}}],
        }
        server.shutdown()


def test_each_items_hook_calls_its_own_cluster(config_of, monkeypatch):
    from airflow.providers.cncf.kubernetes.hooks.kubernetes import KubernetesHook
    from kubernetes import client, config

    together, load = threading.Barrier(2, timeout=20), config.load_kube_config_from_dict
    monkeypatch.setattr(config, "load_kube_config_from_dict", lambda **given: (load(**given), together.wait()))

    @task(task_concurrency=2)
    def ask(name):
        api = client.CoreV1Api(KubernetesHook(config_dict=config_of(name)).get_conn())
        return api.read_namespace("any").metadata.name

    assert run_task(ask, {"name": ["a", "b"]}).result == ["a", "b"]


def test_each_async_item_calls_its_own_cluster(config_of):
    from airflow.providers.cncf.kubernetes.hooks.kubernetes import AsyncKubernetesHook
    from kubernetes_asyncio import client, config

    together = asyncio.Barrier(2)

    @task(task_concurrency=2)
    async def ask(name):
        hook = AsyncKubernetesHook(config_dict=config_of(name))
        await config.load_kube_config_from_dict(config_of(name))
        await together.wait()
        async with client.ApiClient() as plain, hook.get_conn() as hooked:
            found = [(await client.CoreV1Api(each).read_namespace("any")).metadata.name for each in (plain, hooked)]
        await hook.close()
        return found

    assert run_task(ask, {"name": ["a", "b"]}).result == [["a", "a"], ["b", "b"]]


def default_cluster():
    from kubernetes import client

    return client.Configuration.get_default_copy().host.rpartition("/")[2]


def test_items_start_from_the_cluster_that_a_resource_has_loaded(config_of):
    from kubernetes import client, config

    @resource
    def cluster():
        yield config.load_kube_config_from_dict(config_of("shared"))
        client.Configuration.set_default(None)

    @task(task_concurrency=1)
    def host(name, given):
        if name:
            config.load_kube_config_from_dict(config_of(name))
        with multiprocessing.get_context("fork").Pool(1) as pool:
            return [default_cluster(), pool.apply(default_cluster)]

    assert run_task(host.partial(given=cluster()), {"name": ["own", ""]}).result == [["own"] * 2, ["shared"] * 2]


def test_a_certificates_file_is_whole_before_a_sibling_gets_its_name(monkeypatch, tmp_path):
    from kubernetes.config import kube_config

    is_named, has_read = threading.Event(), threading.Event()

    def open_slowly(*args):
        is_named.set()
        has_read.wait(0.3)
        return open(*args)

    monkeypatch.setattr(kube_config, "open", open_slowly, raising=False)

    @task(task_concurrency=2)
    def certificate(is_first):
        assert is_first or is_named.wait(20)
        with open(kube_config._create_temp_file_with_content("certificate", str(tmp_path))) as file:
            text = file.read()
        has_read.set()
        return text

    assert run_task(certificate, {"is_first": [True, False]}).result == ["certificate"] * 2
