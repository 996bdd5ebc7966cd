"""Settings that providers keep for the whole process. Two items each make theirs before either reads it back."""

import asyncio
import json
import os
import subprocess
import threading
from types import SimpleNamespace

import pytest
from airflow.sdk import task
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from taskiter_runner.testing import run_task

NOWHERE = "http://127.0.0.1:1"
"""For clients that are made and never send anything."""


@pytest.fixture(autouse=True)
def no_real_cloud(environment, monkeypatch):
    monkeypatch.setenv("NO_GCE_CHECK", "true")


@pytest.fixture
def together():
    return threading.Barrier(2, timeout=30)


def test_each_item_has_the_google_credentials_of_its_connection(together, monkeypatch):
    from airflow.providers.google.common.hooks.base_google import GoogleBaseHook
    from google.oauth2.service_account import Credentials

    key = rsa.generate_private_key(65537, 2048).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    for name in "ab":
        account = {"type": "service_account", "client_email": name, "token_uri": NOWHERE, "private_key": key.decode()}
        connection = {"conn_type": "google_cloud_platform", "extra": {"keyfile_dict": json.dumps(account)}}
        monkeypatch.setenv(f"AIRFLOW_CONN_{name.upper()}", json.dumps(connection))

    @task(task_concurrency=2)
    def whoami(name):
        together.wait()
        with GoogleBaseHook(name).provide_gcp_credential_file_as_context():
            in_child = subprocess.check_output('sleep 0.2; cat "$GOOGLE_APPLICATION_CREDENTIALS"', shell=True)
            here = Credentials.from_service_account_file(os.environ["GOOGLE_APPLICATION_CREDENTIALS"])
        together.wait()
        return [here.service_account_email, json.loads(in_child)["client_email"]]

    assert run_task(whoami, {"name": ["a", "b"]}).result == [["a", "a"], ["b", "b"]]
    assert "GOOGLE_APPLICATION_CREDENTIALS" not in os.environ


def test_each_item_has_its_own_vertex_ai_project(together):
    from google.auth.credentials import AnonymousCredentials
    from google.cloud import aiplatform

    @task(task_concurrency=2)
    def where(project):
        aiplatform.init(project=project, credentials=AnonymousCredentials(), api_endpoint="127.0.0.1:1")
        together.wait()
        return aiplatform.initializer.global_config._project  # The property would look for a default.

    assert run_task(where, {"project": ["a", "b"]}).result == ["a", "b"]


def test_each_item_has_a_graph_client_for_its_own_host(monkeypatch):
    from airflow.providers.microsoft.azure.hooks.msgraph import KiotaRequestAdapterHook

    extra = {"tenant_id": "tenant", "authority": "127.0.0.1:1", "disable_instance_discovery": True}
    connection = {"conn_type": "msgraph", "login": "id", "password": "dummy-secret", "extra": extra}
    monkeypatch.setenv("AIRFLOW_CONN_GRAPH", json.dumps(connection))

    @task(task_concurrency=1)
    async def address(host):
        adapter = await KiotaRequestAdapterHook("graph", host=host, api_version="v1.0").get_async_conn()
        await asyncio.sleep(0)
        return adapter.base_url

    hosts = [NOWHERE, "http://127.0.0.1:2"]
    assert run_task(address, {"host": hosts}).result == [f"{host}/v1.0" for host in hosts]


def test_each_bedrock_sensor_waits_for_its_own_state(together):
    from airflow.providers.amazon.aws.sensors.bedrock import BedrockBatchInferenceSensor

    class Scheduled(BedrockBatchInferenceSensor):
        def get_state(self):
            return "Scheduled"

        def execute(self, context):
            together.wait()
            return self.poke(context)

    sensor = Scheduled.partial(task_id="wait", job_arn="job", task_concurrency=2)
    assert run_task(sensor, {"success_state": ["scheduled", "completed"]}).result == [True, False]


def test_items_write_their_eks_configurations_side_by_side(together, monkeypatch):
    from airflow.providers.amazon.aws.hooks import eks

    def sts_hook(region_name):
        together.wait()  # Both have set the variable, and each will delete it.
        return SimpleNamespace(conn_client_meta=SimpleNamespace(endpoint_url=NOWHERE))

    monkeypatch.setattr(eks, "StsHook", sts_hook)
    cluster = {"cluster": {"certificateAuthority": {"data": "none"}, "endpoint": NOWHERE}}

    @task(task_concurrency=2)
    def configure(name):
        hook = eks.EksHook(aws_conn_id=None, region_name="eu-west-1")
        hook.conn = SimpleNamespace(describe_cluster=lambda name: cluster)
        hook.get_session = lambda: SimpleNamespace(region_name="eu-west-1")
        with hook.generate_config_file(name, None, "credentials") as path, open(path) as file:
            return f"--cluster-name {name}" in " ".join(file.read().split())

    assert run_task(configure, {"name": ["a", "b"]}).result == [True, True]
