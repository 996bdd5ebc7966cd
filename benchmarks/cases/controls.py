"""Rate limits, processes and shares."""

from collections.abc import Iterator

import httpx

from benchmarks.bench import Bench, median_of
from benchmarks.rows import Row
from benchmarks.service import ALLOWED_PER_SECOND


def rate_limit(bench: Bench) -> Iterator[Row]:
    """Items against an API that allows 200 requests/s and fails 5% of them."""
    items = bench.scaled(5000)
    rate = items / bench.run("throttled", items).seconds("work")
    answers = httpx.get(f"{bench.service}/answers", trust_env=False).json()
    source = f"{rate:.0f} items/s, after {answers.get('503', 0)} failures and {answers.get('429', 0)} refusals"
    work = f"{items:,} items in one try against a flaky API: share of its {ALLOWED_PER_SECOND} requests/s"
    yield Row(work, rate / ALLOWED_PER_SECOND, "{:.1%}", source, "≥", 0.9)


def processes(bench: Bench) -> Iterator[Row]:
    """CPU-bound items in two processes against two threads."""
    items = bench.scaled(300)
    dag_ids = ["cpu_in_processes", "cpu_in_threads"]
    ours, threads = median_of(bench.scaled(3), dag_ids, lambda name: bench.run(name, items).seconds("work")).values()
    source = f"{ours:.1f} s against {threads:.1f} s in 2 threads"
    yield Row(f"{items:,} CPU-bound items in 2 processes", threads / ours, "{:.2f}x", source, "≥", 1.7)


def spread(bench: Bench) -> Iterator[Row]:
    """No-op items spread across four task instances."""
    items = bench.scaled(100_000)
    run = bench.run("spread", items)
    parts = {instance["task_id"] for instance in run.instances.values()} - {"numbers", "check"}
    source = f"{run.seconds(*parts):.1f} s from the first share's start to the collector's end"
    yield Row(f"{items:,} items spread across 4: read back in order", run.xcom("check"), "{:,.0f}", source, "=", items)
