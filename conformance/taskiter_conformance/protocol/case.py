"""What a case is made of."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from taskiter_conformance.protocol.job import Job
    from taskiter_conformance.protocol.probe import Probe


class Failure(Exception):
    """A case saw something other than it should."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def expect_equal(found: object, expected: object, what: str) -> None:
    expect(found == expected, f"{what} is {found!r:.80}, not {expected!r:.80}")


class Pairing(NamedTuple):
    """Which sides are patched."""

    runner: bool
    supervisor: bool

    def __str__(self) -> str:
        return ", ".join(f"{'patched' if on else 'stock'} {side}" for side, on in self._asdict().items())


STOCK = Pairing(runner=False, supervisor=False)
RUNNER = Pairing(runner=True, supervisor=False)
SUPERVISOR = Pairing(runner=False, supervisor=True)
PATCHED = Pairing(runner=True, supervisor=True)
PAIRINGS = (STOCK, RUNNER, SUPERVISOR, PATCHED)

# Who must pass a case.
EVERY_PAIRING = frozenset(PAIRINGS)
WITH_RUNNER = frozenset({RUNNER, PATCHED})
WITH_SUPERVISOR = frozenset({SUPERVISOR, PATCHED})
WITH_EITHER = WITH_RUNNER | WITH_SUPERVISOR
WITH_BOTH = frozenset({PATCHED})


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
