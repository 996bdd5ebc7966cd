"""``taskiter conformance``: prove the channel and the supervisor against the Airflow that is installed here."""

from __future__ import annotations

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.metadata import version
from pathlib import Path

_CASES_AT_ONCE = 6  # Much of a case's time is spent waiting for a stock side to hang.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("words", nargs="*", metavar="TEXT", help="run only the cases whose name has one of these in it")
    parser.add_argument("--junit", type=Path, metavar="FILE", help="also write the results as JUnit XML")
    parser.add_argument("--chaos", type=int, metavar="N", help="run N seeded chaos trials instead of the cases")
    parser.add_argument("--seed", type=int, help="the first chaos trial's seed; random by default")


def run(arguments: argparse.Namespace) -> int:
    try:
        from taskiter_conformance.stack import StackError

        try:
            return _run_cases(arguments) if arguments.chaos is None else _run_chaos(arguments)
        except (StackError, TimeoutError) as error:
            return _refuse(f"the temporary Airflow failed: {error}")
    except ModuleNotFoundError as error:
        return _refuse(f"{error.name} is missing; install airflow-taskiter[conformance]")


def _run_chaos(arguments: argparse.Namespace) -> int:
    from taskiter_conformance.chaos import suite

    if arguments.chaos < 1:
        return _refuse(f"--chaos is {arguments.chaos}, but must be 1 or more")
    if arguments.words or arguments.junit:
        return _refuse("--chaos runs trials and no cases, so it takes neither TEXT nor --junit")
    return suite.main(arguments.chaos, arguments.seed)


def _run_cases(arguments: argparse.Namespace) -> int:
    from taskiter_conformance.protocol import report, rig, suite
    from taskiter_conformance.protocol.cases import CASES

    if arguments.seed is not None:
        return _refuse("--seed is for chaos trials; add --chaos N")
    for word in arguments.words:
        if not any(word.lower() in case.name.lower() for case in CASES):
            return _refuse("\n  ".join([f"no case has {word!r} in its name; they are:", *(c.name for c in CASES)]))
    if arguments.junit and (arguments.junit.is_dir() or not arguments.junit.parent.is_dir()):
        return _refuse(f"--junit must name a file in a folder that exists, and {arguments.junit} is none")
    cases = [case for case in CASES if any(word.lower() in case.name.lower() for word in arguments.words or [""])]
    width = max(len("supervisor:"), *(len(case.name) for case in cases))
    versions = (f"{name} {version(name)}" for name in ("airflow-taskiter", "apache-airflow-task-sdk"))
    print(f"{' on '.join(versions)}. Starting a temporary Airflow...\n", flush=True)
    results = []
    pool = ThreadPoolExecutor(_CASES_AT_ONCE)
    try:
        with rig.started(suite.jobs_for(len(cases))) as started:
            print(report.heading(width), flush=True)
            for row in pool.map(partial(suite.judge, attempt=partial(suite.attempt, started)), cases):
                print(report.row(row, width), flush=True)
                results += row
    finally:
        pool.shutdown(cancel_futures=True)
    print(report.summary(results))
    if arguments.junit:
        arguments.junit.write_bytes(report.junit(results))
    return int(any(result.counts_against for result in results))


def _refuse(reason: str) -> int:
    print(f"taskiter conformance: {reason}", file=sys.stderr)
    return 2
