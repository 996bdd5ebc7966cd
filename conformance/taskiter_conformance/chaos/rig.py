"""What the trials share: an API server, and a worker for each XCom backend. Each trial is its own scheduler."""

from __future__ import annotations

import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.metadata import version
from pathlib import Path

from taskiter_conformance.proxy import Exchange, Proxy, Response
from taskiter_conformance.stack import Stack
from taskiter_conformance.stack.settings import as_environment

_CONFIG = {
    "workers.min_heartbeat_interval": 3,
    "workers.max_failed_heartbeats": 2,
    "workers.execution_api_timeout": 30,  # A request that a strike holds must not be repeated meanwhile.
    "workers.execution_api_retries": 2,
    "workers.execution_api_retry_wait_min": 0.05,
    "workers.execution_api_retry_wait_max": 0.1,
}
_DAGS = """
# Airflow reads only the files that mention airflow and a dag.
from taskiter_conformance.chaos.items import dags

globals().update({dag.dag_id: dag for dag in dags()})
"""


class Rig:
    """Any thread may use it."""

    def __init__(self, stack: Stack) -> None:
        self.stack = stack
        self.objects = stack.home / "objects"
        self.writing = threading.Lock()
        """Held for each write. On SQLite, two that meet can stall the API server for a minute."""
        object_storage = {
            "core.xcom_backend": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
            "common.io.xcom_objectstorage_path": self.objects.as_uri(),
            "common.io.xcom_objectstorage_threshold": 0,
        }
        command = (sys.executable, "-P", "-m", "taskiter_conformance.protocol.worker")
        self._workers = [
            stack.spawn("worker", *command, env=as_environment(config), stdin=subprocess.PIPE, bufsize=0)
            for config in ({}, object_storage)
        ]
        stack.publish({"chaos.py": _DAGS})
        self.clear_discards_state = not version("apache-airflow").startswith("3.3.")

    def start_supervisor(self, folder: Path, *, object_storage: bool) -> None:
        orders = self._workers[object_storage].stdin
        assert orders
        orders.write(f"{folder}\n".encode())

    def proxy(self) -> Proxy:
        return _OneWriteAtATime(self)


class _OneWriteAtATime(Proxy):
    def __init__(self, rig: Rig) -> None:
        super().__init__(rig.stack.url)
        self._writing = rig.writing

    def forward(self, exchange: Exchange) -> Response:
        with nullcontext() if exchange.route.startswith(("GET", "HEAD")) else self._writing:
            return super().forward(exchange)


@contextmanager
def started() -> Iterator[Rig]:
    with Stack(components=["api-server"], config=_CONFIG) as stack:
        yield Rig(stack)
