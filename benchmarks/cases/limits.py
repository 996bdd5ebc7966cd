"""Limits as services set them, against an API that enforces them; and even shares."""

import math
import statistics
import time
from collections.abc import Iterator
from itertools import pairwise

from benchmarks.bench import TIMEOUT, Bench, checked
from benchmarks.rows import Row
from taskiter_conformance.stack import StackError
from taskiter_runner.report.format import decode


def two_limits(bench: Bench) -> Iterator[Row]:
    """100 requests and 10,000 tokens a second, where first the one binds and then the other."""
    account = bench.crm.account(latency=0.02, most_calls=500, budget=50_000, budget_seconds=5)
    parts = {"requests": (bench.scaled(2000), [5, 20, 60]), "tokens": (bench.scaled(800), [100, 250, 400])}
    runs = [(account.url, count, sizes) for count, sizes in parts.values()]
    starts = bench.run("two_limits", sum(count for count, _ in parts.values()), runs=runs).xcom("check", "starts")
    for name, (count, sizes) in parts.items():
        own, starts = starts[:count], starts[count:]
        per_second = (count - 1) / (max(own) - min(own)) * (statistics.mean(sizes) if name == "tokens" else 1)
        used = per_second / (10_000 if name == "tokens" else 100)
        yield Row(
            f"Two limits, while that on {name} binds: share of it", used, "{:.1%}", f"{per_second:,.0f}/s", "≥", 0.9
        )
    usage = account.usage()
    yield Row("Two limits: refusals", usage["refused"], "{:,.0f}", f"of {usage['served']:,} calls", "=", 0)


def tenants(bench: Bench) -> Iterator[Row]:
    """50 tenants with 20 requests a second each, listed one by one. The last has half the items, and one refuses."""
    each = bench.scaled(24)
    accounts = [bench.crm.account(latency=0.02, most_calls=5 if n == 3 else 40, budget_seconds=2) for n in range(50)]
    runs = [(account.url, each * (49 if account is accounts[-1] else 1), [1]) for account in accounts]
    seconds = bench.run("tenants", 98 * each, runs=runs).seconds("work")
    refused = [account.usage()["refused"] for account in accounts]
    shortest = max(2, 2 * (math.ceil(49 * each / 40) - 1))  # If every window's calls came at its very start.
    work, source = f"{98 * each:,} items of 50 tenants", f"{seconds:.1f} s against {shortest} s"
    yield Row(f"{work}: time against the shortest possible", seconds / shortest, "{:.2f}x", source, "≤", 1.15)
    source = f"and {refused[3]} by the one that allows less than it says"
    yield Row(f"{work}: refusals by the other 49", sum(refused) - refused[3], "{:,.0f}", source, "=", 0)


def many_values(bench: Bench) -> Iterator[Row]:
    """No-op items that each have another value of `per`, within one window."""
    items = bench.scaled(100_000)
    runs = [bench.run(dag_id, items) for dag_id in ("many_values", "no_values")]
    ours, plain = (bench.peak_megabytes(run, "work") for run in runs)
    source = (
        f"{ours:.0f} MB in {runs[0].seconds('work'):.1f} s against {plain:.0f} MB in {runs[1].seconds('work'):.1f} s"
    )
    yield Row(
        f"{items:,} values of `per`: memory above the task without it", ours - plain, "{:.0f} MB", source, "≤", 30
    )


def brake(bench: Bench) -> Iterator[Row]:
    """Five tenants, of which one has its token revoked until the task is cleared."""
    each, accounts = max(50, bench.scaled(1000)), [bench.crm.account(latency=0.02) for _ in range(5)]
    (revoked := accounts[1]).change(token_seconds=1)
    run = bench.trigger("revoked", 5 * each, runs=[(account.url, each, [1]) for account in accounts]).wait(TIMEOUT)
    served = [account.usage()["served"] for account in accounts]
    if run.states["work"] != "failed" or served != [each, 0, each, each, each]:
        raise StackError(run.explain())
    work, calls = f"A revoked tenant among 5 with {each:,} items each", revoked.usage()["unauthorized"]
    yield Row(f"{work}: its calls", calls, "{:,.0f}", "with stop_after=20, and 16 at a time", "≤", 36)
    revoked.change(token_seconds=None)
    checked(run.resume("work", "check").wait(TIMEOUT), 5 * each)
    again = sum(account.usage()["served"] for account in accounts) - sum(served)
    yield Row(f"{work}: calls of the next try", again, "{:,.0f}", "the others had finished", "=", each)


def steering(bench: Bench) -> Iterator[Row]:
    """A variable raises the rate, sets it to 0 and raises it again. Then the task is paused and marked as failed."""
    account, stack = bench.crm.account(), bench.stack

    def seconds_until(rate: str, least: float, most: float) -> float:
        """Until a whole second has had so many calls."""
        stack.set_variable("rate", rate)
        seen = [(began := time.monotonic(), account.usage()["served"])]
        while not any(least <= (new[1] - old[1]) / (new[0] - old[0]) <= most for old, new in pairwise(seen)):
            if seen[-1][0] > began + 60:
                raise StackError(f"the rate {rate} did not hold within a minute")
            time.sleep(1)
            seen.append((time.monotonic(), account.usage()["served"]))
        return seen[-1][0] - began

    stack.set_variable("rate", "5/s")
    run = bench.trigger("steered", 20_000, runs=[(account.url, 20_000, [1])])
    stack.wait_until(lambda: account.usage()["served"], "the first call")
    times = [seconds_until(*each) for each in (("50/s", 45, 55), ("0", 0, 0), ("100/s", 90, 110), ("0", 0, 0))]
    source = ", ".join(f"{each:.1f} s" for each in times) + " for 50/s, 0, 100/s and 0"
    yield Row("A variable changes the rate: longest time until it holds", max(times), "{:.1f} s", source, "≤", 15)
    process = run.process("work")
    run.mark("work", "failed")
    process.wait(60)
    report, served = decode(run.wait().xcom("work", "taskiter.report")), account.usage()["served"]
    if report.state != "stopped":
        raise StackError(run.explain())
    lost, source = served - report.counts.success, f"of {served:,} calls"
    yield Row("A paused task is stopped: calls that have no outcome", lost, "{:,.0f}", source, "=", 0)


def even_shares(bench: Bench) -> Iterator[Row]:
    """Four shares, with the first tenth of the items 100 times slower."""
    items = bench.scaled(4000)
    for dag_id, kind in (("uneven", "without"), ("uneven_keyed", "with")):
        run = bench.run(dag_id, items)
        times = [decode(run.xcom(f"work__shares[{number}]", "taskiter.report")).seconds for number in range(4)]
        work = f"{items:,} items {kind} a key, the first tenth slow: slowest of 4 shares against the mean"
        source = ", ".join(f"{each:.1f} s" for each in times)
        yield Row(work, max(times) / statistics.mean(times), "{:.2f}x", source, "≤", 1.25)
