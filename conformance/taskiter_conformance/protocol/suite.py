"""Runs a case under each pairing, and decides which failures count."""

from __future__ import annotations

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace

from taskiter_conformance.protocol.case import Case
from taskiter_conformance.protocol.checks import PAIRINGS, PATCHED, RUNNER, STOCK, SUPERVISOR, Failure, Pairing
from taskiter_conformance.protocol.rig import PATIENCE_SECONDS, Rig
from taskiter_conformance.stack import StackError

_LUCKY_RUNS = 3
_REMATCHES = 4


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
    """Whatever goes wrong names the case: in the result, or in a `StackError` if the temporary Airflow has failed."""
    try:
        with rig.job(case, pairing, patience) as job:
            try:
                case.outside(job)
            except (StackError, TimeoutError):
                raise
            except Exception as error:
                failure = str(error) if isinstance(error, Failure) else f"{error!r}\n{traceback.format_exc()}"
                return Result(case, pairing, job.seconds, failure, job.log()[-4000:])
            return Result(case, pairing, job.seconds, None)
    except Exception as error:
        raise StackError(f"in the case {case.name!r} ({pairing}): {type(error).__name__}: {error}") from error


def judge(case: Case, attempt: Attempt) -> list[Result]:
    """Return the case's result under each pairing. One must pass if the case says so, or if stock passes."""
    results = {PATCHED: attempt(case, PATCHED, PATIENCE_SECONDS)}
    # Where a hang is expected, it is not worth the whole patience.
    brief = min(2 + 2 * results[PATCHED].seconds, PATIENCE_SECONDS)

    def run(pairing: Pairing, required: bool) -> Result:
        return replace(attempt(case, pairing, PATIENCE_SECONDS if required else brief), required=required)

    results[STOCK] = run(STOCK, STOCK in case.must_pass)
    for _ in range(_LUCKY_RUNS - 1):  # Some faults are races, and one lucky run must not set the bar for the others.
        if not results[STOCK].required and results[STOCK].failure is None:
            results[STOCK] = run(STOCK, False)
    for pairing in (RUNNER, SUPERVISOR):
        results[pairing] = run(pairing, pairing in case.must_pass or results[STOCK].failure is None)
        # Its stock side has the fault. Stock may have been lucky every time, as it more often is on a busy machine.
        for _ in range(_REMATCHES):
            if results[pairing].counts_against and pairing not in case.must_pass:
                results[STOCK] = run(STOCK, STOCK in case.must_pass)
                if results[STOCK].failure is not None or run(pairing, True).failure is None:
                    results[pairing] = replace(results[pairing], required=False)
    return [results[pairing] for pairing in PAIRINGS]
