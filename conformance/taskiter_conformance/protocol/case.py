"""
What a case is made of: a function that runs in the task, with a `Probe`, and one that runs in the suite, with a `Job`.

They wait for each other through named marks. The job's proxy stands between the supervisor and the API server.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from taskiter_conformance.protocol.checks import Pairing
from taskiter_conformance.protocol.job import Job
from taskiter_conformance.protocol.probe import Probe


def succeeds(job: Job) -> None:
    job.start()
    job.expect_end("success")


@dataclass(frozen=True)
class Case:
    name: str
    must_pass: frozenset[Pairing]
    inside: Callable[[Probe], object]
    """The task's body: a function at the top of its module."""
    outside: Callable[[Job], None] = succeeds
    """Runs in the suite's process: sets faults, starts the task, and judges what it did."""
    argument: object = None
    """JSON for `Probe.argument`."""
    iterated: bool = False
    """With a patched runner, the body is the one item of an iterated task."""

    @property
    def body(self) -> dict[str, object]:
        """What the task is told to run."""
        inside = f"{self.inside.__module__}:{self.inside.__qualname__}"
        return {"inside": inside, "argument": self.argument, "iterated": self.iterated}
