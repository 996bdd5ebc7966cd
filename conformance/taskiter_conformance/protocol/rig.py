"""What every case runs on: an API server, one Dag, and a stock and a patched worker."""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from taskiter_conformance.protocol.case import Case
from taskiter_conformance.protocol.checks import Pairing
from taskiter_conformance.protocol.job import Job
from taskiter_conformance.proxy import Proxy
from taskiter_conformance.stack import Run, Stack

SECRETS = 16
PATIENCE_SECONDS = 180
"""For a case that must pass. Only one that fails uses it up, so it is ample for the busiest machine."""
_NEVER = 3 * PATIENCE_SECONDS
_CONFIG = {
    # No timer of Airflow's may end a case that is slow, or rescue one that hangs.
    "core.dagbag_import_timeout": _NEVER,
    "core.task_success_overtime": _NEVER,
    "workers.execution_api_timeout": _NEVER,
    "workers.socket_cleanup_timeout": _NEVER,
    "workers.min_heartbeat_interval": 1,
    "workers.execution_api_retry_wait_min": 0.05,
    "workers.execution_api_retry_wait_max": 0.1,
}
_DAGS = """
from airflow.sdk import DAG, Asset, AssetAlias, task

from taskiter_conformance.protocol.probe import Probe, prepare_runner

iterated = prepare_runner()


@task
def probe(item=None, **context):
    Probe(context).run()


@task(outlets=[Asset("asset", uri="x://asset"), AssetAlias("alias")])
def downstream(): ...


with DAG("conformance"):
    (probe.iterate(item=[1]) if iterated else probe()) >> downstream()
"""


class Rig:
    """Any thread may run a job."""

    def __init__(self, stack: Stack, jobs: int) -> None:
        self.stack = stack
        self._workers = {patched: self._start_worker(patched) for patched in (False, True)}
        stack.publish({"conformance.py": _DAGS})
        stack.sql(
            "INSERT INTO asset_active (name, uri) SELECT name, uri FROM asset EXCEPT SELECT name, uri FROM asset_active"
        )
        for key in ("a", "b", "c", "held"):
            stack.set_variable(key, key)
        for number in range(SECRETS):
            stack.set_variable(f"secret_{number}", f"hush-{number}-hush")
        stack.set_connection("connection", "generic", host="example.invalid", password="its-password")
        # These come first, so that no job's write has to wait for theirs on SQLite.
        self._runs = deque(self._trigger() for _ in range(jobs))

    @contextmanager
    def job(self, case: Case, pairing: Pairing, patience: float) -> Iterator[Job]:
        folder = Path(tempfile.mkdtemp(prefix="job-", dir=self.stack.home))
        with Proxy(self.stack.url) as proxy:
            try:
                run = self._runs.popleft()
            except IndexError:
                run = self._trigger()
            job = Job(case.body, pairing, patience, run, proxy, folder, self._workers[pairing.supervisor])
            try:
                yield job
            finally:
                job.kill()

    def _trigger(self) -> Run:
        return self.stack.trigger("conformance", held=True)

    def _start_worker(self, patched: bool) -> subprocess.Popen[bytes]:
        command = (sys.executable, "-P", "-m", "taskiter_conformance.protocol.worker")
        env = {"AIRFLOW__TASKITER__ENABLED": str(patched)}
        return self.stack.spawn("worker", *command, env=env, stdin=subprocess.PIPE, bufsize=0)


@contextmanager
def started(jobs: int = 0, env: Mapping[str, str] | None = None) -> Iterator[Rig]:
    """Start a rig. Jobs that are to run at the same time must be among the first ``jobs``."""
    with Stack(components=["api-server"], config=_CONFIG, env=env) as stack:
        yield Rig(stack, jobs)
