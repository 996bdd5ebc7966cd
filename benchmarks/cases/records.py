"""What item records cost to store and to read, and what keys and reruns save."""

import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import TIMEOUT, Bench, checked
from benchmarks.rows import Row
from taskiter_conformance.stack import StackError


def records(bench: Bench) -> Iterator[Row]:
    """The size of a million records, and the requests that it takes to read a few."""
    items = bench.scaled(1000) * 1000
    run = bench.trigger("few_failures", items).wait(TIMEOUT)
    if run.state != "success" or (len(run.xcom("failures")), run.xcom("one_record")) != (10, items * 3 // 4):
        raise StackError(run.explain())
    keys = [key for key in run.xcom_keys("work") if key.startswith("taskiter.records")]
    entries = f"/api/v2{run.path}/taskInstances/work/xcomEntries"
    stored = sum(len(bench.stack.http.get(f"{entries}/{key}").raise_for_status().content) for key in keys)
    source = f"{stored / 1e6:.1f} MB in {len(keys)} XComs"
    yield Row(f"Stored size of a record, {items:,} integer items", stored / items, "{:.1f} bytes", source, "≤", 30)
    for task, what in {"failures": "the 10 failures", "one_record": "one record by its index"}.items():
        reads = sum(count for route, count in run.requests(task).items() if "/xcoms/" in route and "POST" not in route)
        source = f"the reading task takes {run.seconds(task):.2f} s"
        yield Row(f"Requests to read {what}, of {items:,} items", reads, "{:.0f}", source, "≤", 5)


def reshuffled(bench: Bench) -> Iterator[Row]:
    """A million items with keys, resumed after their list was shuffled."""
    items = bench.scaled(1_000_000)
    run = bench.run("reshuffled", items)
    if (kept := run.xcom("work", "taskiter.report")["counts"]["kept"]) != items:
        raise StackError(f"{run} kept {kept:,} outcomes instead of {items:,}")
    peak, empty = bench.peak_megabytes(run, "work"), bench.peak_megabytes(bench.once("empty", 0), "work")
    source = f"{peak:.0f} MB against {empty:.0f} MB, the list included, in {run.seconds('work'):.1f} s"
    work = f"Peak memory above an empty task's, {items:,} items with keys, resumed after a shuffle"
    yield Row(work, peak - empty, "{:.0f} MB", source, "≤", 120)


def rerun(bench: Bench) -> Iterator[Row]:
    """Running three items again, of a task that succeeded."""
    items, stack = bench.scaled(100_000), bench.stack
    run = bench.run("rerun", items)
    first, chosen, began = run.seconds("work"), [0, items // 2, items - 1], time.monotonic()
    command = [Path(sys.executable).with_name("taskiter"), "rerun", run.dag_id, run.run_id, "work"]
    env = {**stack.env, "AIRFLOW_CLI_TOKEN": stack.login("admin")}
    subprocess.run([*command, "--index", ",".join(map(str, chosen))], env=env, check=True, capture_output=True)
    asking = time.monotonic() - began
    if (again := checked(run.wait(TIMEOUT), items).xcom("check", "again")) != chosen:
        raise StackError(f"{run} ran {len(again):,} items again, in place of {chosen}")
    work = f"Rerunning 3 of {items:,} items of 10 ms, 32 wide"
    ran = run.xcom("work", "taskiter.report")["counts"]["success"]
    yield Row(f"{work}: items run", ran, "{:,.0f}", "by the report and by the records", "=", 3)
    source = f"{run.seconds('work'):.2f} s against {first:.2f} s for the first try; the command takes {asking:.1f} s"
    yield Row(f"{work}: time", run.seconds("work") / first, "{:.2f}x", source, "≤", 0.25)
