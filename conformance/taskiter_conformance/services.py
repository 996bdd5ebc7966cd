"""Real servers for a stack's tasks to work on, each with an Airflow connection that points at it."""

from __future__ import annotations

import sys
from contextlib import suppress
from typing import Any

import httpx
import sqlalchemy

from taskiter_conformance.stack import Stack
from taskiter_conformance.stack.processes import free_port

NO_REAL_AWS = {"AWS_EC2_METADATA_DISABLED": "true"}
"""For the ``env`` of a stack that uses `s3`, or boto3 could look for credentials on the network."""


def postgresql(stack: Stack, conn_id: str) -> dict[str, Any]:
    """Start PostgreSQL, and return the fields of its connection."""
    url = stack.serve_postgresql()
    fields = {"host": url.host, "port": url.port, "login": url.username, "password": url.password}
    fields |= {"conn_type": "postgres", "schema": url.database}
    stack.set_connection(conn_id, **fields)  # type: ignore[arg-type]
    return fields


def engine_for(fields: dict[str, Any]) -> sqlalchemy.Engine:
    """Return a way into what `postgresql` has started. It commits each statement, and keeps no connection open."""
    parts = (fields[name] for name in ("login", "password", "host", "port", "schema"))
    url = sqlalchemy.URL.create("postgresql+psycopg2", *parts)
    return sqlalchemy.create_engine(url, isolation_level="AUTOCOMMIT", poolclass=sqlalchemy.NullPool)


def s3(stack: Stack, conn_id: str) -> dict[str, Any]:
    """Start moto's S3 server, which needs ``moto[s3]``, ``flask`` and ``flask-cors``, and return its connection."""
    if not NO_REAL_AWS.items() <= stack.env.items():
        raise ValueError("a stack that uses S3 must be started with env=NO_REAL_AWS")
    port = str(free_port())
    url, command = f"http://127.0.0.1:{port}", ["-m", "moto.server", "--host", "127.0.0.1", "--port", port]
    server = stack.spawn("s3", sys.executable, *command)

    def answers() -> bool:
        if server.poll() is not None:
            raise RuntimeError(f"moto's server has ended:\n{stack.output('s3')[-2000:]}")
        with suppress(httpx.TransportError):
            return httpx.get(url, trust_env=False, timeout=60).is_success
        return False

    stack.wait_until(answers, "moto's server to start")
    fields: dict[str, Any] = {"conn_type": "aws", "login": "dummy-key-id", "password": "dummy-secret"}
    fields["extra"] = {"endpoint_url": url, "region_name": "us-east-1"}
    stack.set_connection(conn_id, **fields)
    return fields
