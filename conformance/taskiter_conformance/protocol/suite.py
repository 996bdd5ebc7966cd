"""Runs a case under each pairing, and decides which failures count."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from taskiter_conformance.protocol.case import PAIRINGS, PATCHED, RUNNER, STOCK, SUPERVISOR, Case, Failure, Pairing
from taskiter_conformance.protocol.rig import Rig

_PATIENCE_SECONDS = 50  # Less than the stock supervisor waits for open sockets.
_LUCKY_RUNS = 3


@dataclass(frozen=True)
class Result:
    case: Case
    pairing: Pairing
    seconds: float
    failure: str | None
    log: str = ""
    required: bool = True
    """False where a side that is stock has the fault that the case is about."""

    @property
    def counts_against(self) -> bool:
        return self.required and self.failure is not None


def jobs_for(cases: int) -> int:
    """Return how many jobs to prepare for: four a case, and some for the faults that stock turns out not to have."""
    return len(PAIRINGS) * cases + (_LUCKY_RUNS - 1) * min(cases, 6)


Attempt = Callable[[Case, Pairing, float], Result]


def attempt(rig: Rig, case: Case, pairing: Pairing, patience: float) -> Result:
    with rig.job(case, pairing, patience) as job:
        try:
            case.outside(job)
        except Failure as failure:
            return Result(case, pairing, job.seconds, str(failure), job.log()[-4000:])
        return Result(case, pairing, job.seconds, None)


def judge(case: Case, attempt: Attempt) -> list[Result]:
    """Return the case's result under each pairing. One must pass if the case says so, or if stock passes."""
    results = {PATCHED: attempt(case, PATCHED, _PATIENCE_SECONDS)}
    # Where a hang is expected, it is not worth the whole patience.
    brief = min(2 + 2 * results[PATCHED].seconds, _PATIENCE_SECONDS)

    def run(pairing: Pairing, required: bool) -> Result:
        return replace(attempt(case, pairing, _PATIENCE_SECONDS if required else brief), required=required)

    results[STOCK] = run(STOCK, STOCK in case.must_pass)
    for _ in range(_LUCKY_RUNS - 1):  # Some faults are races, and one lucky run must not set the bar for the others.
        if not results[STOCK].required and results[STOCK].failure is None:
            results[STOCK] = run(STOCK, False)
    for pairing in (RUNNER, SUPERVISOR):
        results[pairing] = run(pairing, pairing in case.must_pass or results[STOCK].failure is None)
    return [results[pairing] for pairing in PAIRINGS]
