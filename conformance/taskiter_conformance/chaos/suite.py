"""Running trials several at a time, and printing what they found."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version

from taskiter_conformance.chaos import rig
from taskiter_conformance.chaos.one_try import Broken
from taskiter_conformance.chaos.plan import FAULTS, MOMENTS, ONLY_GROUPS_FROM, Plan, Strike
from taskiter_conformance.chaos.trial import Trial

_AT_ONCE = 6  # A trial mostly waits for its items.


@dataclass(frozen=True)
class Result:
    plan: Plan
    struck: list[Strike]
    late_writes: int
    has_upstream_run_again: bool
    failure: str | None = None
    log: str = ""


def run(seeds: Iterable[int]) -> Iterator[Result]:
    """Start an Airflow, and yield each seed's result in order."""
    pool = ThreadPoolExecutor(_AT_ONCE)
    with rig.started() as started:
        try:
            yield from pool.map(partial(_result, started), map(Plan.of, seeds))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


def main(trials: int, first_seed: int | None) -> int:
    first_seed = secrets.randbelow(ONLY_GROUPS_FROM) if first_seed is None else first_seed
    seeds = range(first_seed, first_seed + trials)
    print(f"Seeds {seeds[0]} to {seeds[-1]} on Airflow {version('apache-airflow')}. Starting...\n", flush=True)
    results = []
    for result in run(seeds):
        results.append(result)
        print(f"{result.plan.seed:>7}  {'BROKEN' if result.failure else 'ok':<6}  {result.plan}", flush=True)
        if result.failure:
            print(f"{'':17}{result.failure}", flush=True)
            print(
                result.log
                if trials == 1
                else f"{'':17}Replay: taskiter conformance --chaos 1 --seed {result.plan.seed}"
            )
    broken = sum(result.failure is not None for result in results)
    late, again = sum(each.late_writes for each in results), sum(each.has_upstream_run_again for each in results)
    print(f"\n{_table(results)}\n\n{late} writes landed late, and {again} upstream tasks ran again.")
    print(f"{broken} of {trials} trials broke an invariant.")
    return int(broken > 0)


def _result(started: rig.Rig, plan: Plan) -> Result:
    trial = Trial(started, plan)
    failure, log = None, ""
    try:
        trial.run()
    except Broken as broken:
        failure, log = str(broken), trial.log()
    late_writes = trial.late.landed if trial.late else 0
    return Result(plan, trial.struck, late_writes, trial.has_upstream_run_again, failure, log)


def _table(results: list[Result]) -> str:
    counts = Counter((strike.fault, strike.moment) for result in results for strike in result.struck)
    rows = [["Faults that struck", *MOMENTS, "total"]]
    for fault in FAULTS:
        row = [counts[fault, moment] for moment in MOMENTS]
        rows.append([fault, *map(str, [*row, sum(row)])])
    return "\n".join(f"{name:<20}" + "".join(f"{cell:>13}" for cell in cells) for name, *cells in rows)
