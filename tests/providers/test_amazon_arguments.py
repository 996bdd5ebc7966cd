"""AWS hooks and clients as arguments. No call is made."""

import json

import pytest
from airflow.providers.amazon.aws.hooks.s3 import S3Hook

from taskiter_runner.inputs.fingerprinter import Fingerprinter


def connected(hook):
    hook.get_conn()
    return hook


ARGUMENTS = {
    "hook": connected,
    "method of a hook": lambda hook: connected(hook).load_string,
    "client": lambda hook: hook.get_conn(),
    "method of a client": lambda hook: hook.get_conn().get_object,
    "resource": lambda hook: hook.resource.Object("files", "key"),
    "paginator": lambda hook: hook.get_conn().get_paginator("list_objects_v2"),
}


@pytest.fixture(autouse=True)
def connections(environment, monkeypatch):
    for name, port in [("ONE", 1), ("OTHER", 2)]:
        extra = {"endpoint_url": f"http://127.0.0.1:{port}", "region_name": "us-east-1"}
        fields = {"conn_type": "aws", "login": "dummy", "password": "dummy", "extra": extra}
        monkeypatch.setenv(f"AIRFLOW_CONN_{name}", json.dumps(fields))


@pytest.mark.timeout(30)
@pytest.mark.parametrize("make", ARGUMENTS.values(), ids=ARGUMENTS)
def test_what_has_connected_is_fingerprinted_by_its_settings(make):
    one, again, other = (Fingerprinter("name").digest(make(S3Hook(name))) for name in ("one", "one", "other"))
    assert one == again != other
