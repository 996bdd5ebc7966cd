"""What a retry costs, and where results go."""

from collections.abc import Iterator
from datetime import datetime

from benchmarks.bench import Bench, checked, execute, median_of
from benchmarks.rows import Row
from taskiter_conformance.stack import Run


def retry(bench: Bench) -> Iterator[Row]:
    """The retry of a task in which one item failed, against the first try of release 0.2.0."""
    items, again = bench.scaled(100_000), []

    def seconds(release: str | None) -> float:
        run = bench.trigger("one_failure", items, held=True)
        execute(run, "numbers")
        execute(run, "work", ends="up_for_retry", env=bench.env_of(release))
        if release:
            return _seconds_by_try(run)[0]
        for task in ("work", "check", "count_by_process"):
            execute(run, task)
        again.append(checked(run, items).xcom("count_by_process")[str(run.instances["work"]["pid"])])
        return run.seconds("work")

    second, first = median_of(bench.scaled(3), [None, "0.2.0"], seconds).values()
    work = f"Retry of {items:,} items with one failure"
    yield Row(f"{work}: items run", max(again), "{:,.0f}", "results that the retry's process made", "=", 1)
    source = f"{second:.2f} s against {first:.2f} s"
    yield Row(f"{work}: time against the first try of release 0.2.0", second / first, "{:.2f}x", source, "≤", 0.3)


def long_resume(bench: Bench) -> Iterator[Row]:
    """The requests that it takes to resume after 5,000 checkpoint intervals."""
    items, interval = bench.scaled(5000), 0.015
    run = bench.trigger("slow_run", items, held=True, interval=interval)
    execute(run, "numbers")
    before = len(bench.stack.requests.read())
    execute(run, "work", ends="up_for_retry", env={"AIRFLOW__TASKITER__CHECKPOINT_SECONDS": str(interval)})
    routes = [route for _, route, _ in bench.stack.requests.read()[before:]]
    execute(run, "work")
    execute(run, "check")
    requests = checked(run, items).requests("work").total()
    writes = sum(route.startswith("PUT") and "/store/" in route for route in routes)
    source = f"the first try wrote to the state store {writes:,} times"
    yield Row(f"Requests to resume after {items:,} checkpoint intervals", requests, "{:,.0f}", source, "≤", 200)


def object_storage(bench: Bench) -> Iterator[Row]:
    """The share of large results that reaches the metadata database, with an object-storage XCom backend."""
    items, size = bench.scaled(1000), 100_000
    env = {
        "AIRFLOW__CORE__XCOM_BACKEND": "airflow.providers.common.io.xcom.backend.XComObjectStorageBackend",
        "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_PATH": (bench.stack.home / "xcoms").as_uri(),
        "AIRFLOW__COMMON_IO__XCOM_OBJECTSTORAGE_THRESHOLD": "10000",
    }
    run = bench.trigger("large_results", items, held=True, size=size)
    for task in ("numbers", "work", "check"):
        execute(run, task, env=env)
    caller = checked(run, items).instances["work"]["id"]
    sent = sum(length for sender, _, length in bench.stack.requests.read() if sender == caller)
    work = f"{items:,} results of 100 KB in object storage: bytes sent to the metadata database"
    yield Row(work, sent / (items * size), "{:.2%}", f"{sent / 1e3:,.0f} KB of {items * size / 1e6:,.0f} MB", "<", 0.02)


def _seconds_by_try(run: Run) -> list[float]:
    tries = run.stack.api("GET", f"{run.path}/taskInstances/work/tries")["task_instances"]
    return [
        (datetime.fromisoformat(each["end_date"]) - datetime.fromisoformat(each["start_date"])).total_seconds()
        for each in sorted(tries, key=lambda each: each["try_number"])
        if each["end_date"]
    ]
