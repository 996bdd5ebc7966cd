"""The stack that all cases share, and the ways they run a Dag on it."""

from __future__ import annotations

import io
import os
import subprocess
import sys
import tarfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, TypeVar

import sqlalchemy

from benchmarks.rows import Median
from taskiter_conformance import services
from taskiter_conformance.crm import Crm
from taskiter_conformance.stack import DagImportError, Run, Stack, StackError

T = TypeVar("T")

HERE = Path(__file__).parent
TIMEOUT = 900
ENOUGH_SECONDS = 60
"""After so long, a comparison that has had its `FEWEST_ROUNDS` begins no further one."""
FEWEST_ROUNDS = 3
RELEASES = {"0.1.0": "f015a3d", "0.2.0": "2958f90"}


class Bench:
    """An untuned Airflow that holds the Dags of ``dags/``. In each, ``work`` is timed and ``check`` reads it back."""

    def __init__(self, stack: Stack, scale: float) -> None:
        self.stack = stack
        self.service = stack.serve("service", sys.executable, "-P", HERE / "service.py")
        self._scale = scale
        self._kept: dict[tuple[str, int], Run] = {}
        stack.set_connection("service", "http", host=self.service)
        try:
            stack.publish({path.name: path.read_text() for path in (HERE / "dags").glob("*.py")})
        except DagImportError as error:  # The cases that need these files fail; the others can run.
            print(error, file=sys.stderr)

    def scaled(self, count: int) -> int:
        return max(1, round(count * self._scale))

    def trigger(self, dag_id: str, items: int, *, held: bool = False, **conf: Any) -> Run:
        return self.stack.trigger(dag_id, {"items": items, "service": self.service, **conf}, held=held)

    def run(self, dag_id: str, items: int, **conf: Any) -> Run:
        """Run a Dag through the scheduler, with nothing else running."""
        return checked(self.trigger(dag_id, items, **conf).wait(TIMEOUT), items)

    def once(self, dag_id: str, items: int) -> Run:
        """Run a Dag unless an earlier case has."""
        if (dag_id, items) not in self._kept:
            self._kept[dag_id, items] = self.run(dag_id, items)
        return self._kept[dag_id, items]

    @cached_property
    def expand_rate(self) -> float:
        """The items per second of ``.expand()`` over a no-op function."""
        items = self.scaled(100)
        return items / self.run("expanded", items).seconds("work")

    def env_of(self, release: str | None) -> dict[str, str]:
        """Return what makes a task run the code of an earlier release, from this clone's history."""
        if release is None:
            return {}
        if not (folder := self.stack.home / release).exists():
            archive = subprocess.check_output(["git", "archive", RELEASES[release]], cwd=HERE.parent)
            with tarfile.open(fileobj=io.BytesIO(archive)) as files:
                files.extractall(folder, filter="data")
            subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
        return {"PYTHONPATH": os.pathsep.join(str(folder / part) for part in ("", "comms", "supervisor_ext"))}

    def seconds_under(self, release: str | None, dag_id: str, items: int) -> float:
        """Return the time of ``work`` under an earlier release, or under this code."""
        run = self.trigger(dag_id, items, held=True)
        for task in (each for each in ("numbers", "table", "work", "check") if each in run.states):
            execute(run, task, env=self.env_of(release) if task == "work" else {})
        return checked(run, items).seconds("work")

    @cached_property
    def crm(self) -> Crm:
        return Crm(self.stack)

    @cached_property
    def warehouse(self) -> sqlalchemy.Engine:
        """PostgreSQL, which tasks know as the connection ``dwh``."""
        return services.engine_for(services.postgresql(self.stack, "dwh"))

    @cached_property
    def s3_url(self) -> str:
        """The address of moto's S3 server, which tasks know as the connection ``s3``."""
        return str(services.s3(self.stack, "s3")["extra"]["endpoint_url"])

    def peak_megabytes(self, run: Run, task: str) -> float:
        return int((self.stack.notes / f"peak-{run.instances[task]['id']}").read_text()) / 1e6

    def cpu_seconds(self, run: Run, task: str) -> float:
        return float((self.stack.notes / f"cpu-{run.instances[task]['id']}").read_text())


@contextmanager
def started(database: Literal["sqlite", "postgresql"], scale: float) -> Iterator[Bench]:
    config = {"core.plugins_folder": HERE / "plugins"}
    with Stack(tuned=False, database=database, config=config, env=services.NO_REAL_AWS) as stack:
        bench = Bench(stack, scale)
        bench.run("empty", 0)  # The first run on a stack pays for the API server's imports.
        yield bench


def execute(run: Run, task: str, *, ends: str = "success", **options: Any) -> None:
    """Run a task of a held run through ``execute_workload``, where it can have an environment of its own."""
    run.execute(task, **options).wait(TIMEOUT)
    if run.states[task] != ends:
        raise StackError(run.explain())


def checked(run: Run, items: int) -> Run:
    """Return the run, if its ``check`` task found every result in its place."""
    if run.states["check"] != "success":
        raise StackError(run.explain())
    if (found := run.xcom("check")) != items:
        raise StackError(f"{run} read back {found:,} results instead of {items:,}")
    return run


def median_of(rounds: int, variants: Sequence[T], measure: Callable[[T], float]) -> dict[T, float]:
    """Return each variant's median time. They take turns, so that a slow spell of the machine meets all of them."""
    times: list[list[float]] = []
    until = time.monotonic() + ENOUGH_SECONDS
    while len(times) < min(rounds, FEWEST_ROUNDS) or (len(times) < rounds and time.monotonic() < until):
        times.append([measure(variant) for variant in variants])
    return dict(zip(variants, map(Median.of, zip(*times, strict=True)), strict=True))
