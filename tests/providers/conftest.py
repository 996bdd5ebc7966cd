"""PostgreSQL, moto's S3 server and the customer API, beside one stack."""

import json

import pytest

from taskiter_conformance import services
from taskiter_conformance.crm import Crm
from taskiter_conformance.stack import Stack


@pytest.fixture(scope="session")
def stack():
    with Stack(env=services.NO_REAL_AWS) as stack:
        yield stack


@pytest.fixture(scope="session")
def environment():
    """For the tests that use hooks in this process."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {**services.NO_REAL_AWS, "no_proxy": "127.0.0.1"}.items():
            patch.setenv(name, value)
        yield patch


@pytest.fixture(scope="session")
def database(stack, environment):
    """Runs a statement on the database of the connection ``dwh``, and returns its rows."""
    fields = services.postgresql(stack, "dwh")
    environment.setenv("AIRFLOW_CONN_DWH", json.dumps(fields))
    engine = services.engine_for(fields)

    def run(statement):
        with engine.connect() as connection:
            result = connection.exec_driver_sql(statement)
            return [tuple(row) for row in result] if result.returns_rows else None

    return run


@pytest.fixture(scope="session")
def s3(stack, environment):
    """The fields of the connection ``s3``, whose bucket ``files`` holds ``original``."""
    from airflow.providers.amazon.aws.hooks.s3 import S3Hook

    fields = services.s3(stack, "s3")
    environment.setenv("AIRFLOW_CONN_S3", json.dumps(fields))
    hook = S3Hook("s3")
    hook.create_bucket("files")
    hook.load_string("text", "original", "files")
    return fields


@pytest.fixture(scope="session")
def crm(stack):
    return Crm(stack)
