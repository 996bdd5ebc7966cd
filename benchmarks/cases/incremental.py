"""Incremental tasks: what a later run costs when little or nothing has changed."""

import statistics
from collections.abc import Iterator

from benchmarks.bench import Bench, median_of
from benchmarks.rows import Row
from taskiter_conformance.stack import Run, StackError

NIGHTS = 30


def nightly(bench: Bench) -> Iterator[Row]:
    """A second run in which 1% of the items have changed, and the thirtieth such run."""
    items = max(1000, bench.scaled(100_000) // 1000 * 1000)

    def night(number: int) -> Run:
        bench.stack.set_variable("night", str(number))
        return bench.run("nightly", items)

    first = night(0).seconds("work")
    runs = list(map(night, range(1, max(7, bench.scaled(NIGHTS)))))
    due = [items // 100 + items // 1000, items // 1000]
    ran = _counts(runs[0])["success"]
    if (found := runs[0].xcom("check", "changes")) != [ran, due[1]]:
        raise StackError(f"{runs[0]} ran {ran:,} items, and has {found} fresh and removed records")
    work = f"{items:,} items of 50 ms, 64 wide, of which 1% have changed, {due[1]:,} come and {due[1]:,} left"
    yield Row(f"{work}: items run", ran, "{:,.0f}", "by the report and by the records", "=", due[0])
    second = runs[0].seconds("work")
    yield Row(f"{work}: time", second / first, "{:.3f}x", f"{second:.1f} s against {first:.1f} s at first", "≤", 0.08)
    measures = {
        "time": lambda run: run.seconds("work"),
        "requests": lambda run: run.requests("work").total(),
        "stored bytes": lambda run: _stored_bytes(bench, run),
    }
    for name, measure in measures.items():
        early, late = (statistics.median(map(measure, some)) for some in (runs[:3], runs[-3:]))
        source = f"{late:,.1f} against {early:,.1f}, each the median of three runs"
        yield Row(f"Run {len(runs) + 1} of those against run 2: {name}", late / early, "{:.2f}x", source, "≤", 1.1)


def unchanged(bench: Bench) -> Iterator[Row]:
    """A million items with keys, of which none has changed."""
    items, runs = bench.scaled(1_000_000), dict[str, Run]()
    bench.run("unchanged", items)

    def seconds(dag_id: str) -> float:
        runs[dag_id] = bench.run(dag_id, items)
        return runs[dag_id].seconds("work")

    ours, no_ops = median_of(bench.scaled(3), ["unchanged", "no_op_keyed"], seconds).values()
    if _counts(run := runs["unchanged"])["unchanged"] != items:
        raise StackError(f"{run} has run some items again")
    work = f"{items:,} items with keys, none changed"
    yield Row(
        f"{work}: time against running them as no-ops",
        ours / no_ops,
        "{:.2f}x",
        f"{ours:.1f} s against {no_ops:.1f} s",
        "≤",
        1,
    )
    peak, empty = bench.peak_megabytes(run, "work"), bench.peak_megabytes(bench.once("empty", 0), "work")
    source = f"{peak:.0f} MB against {empty:.0f} MB, the list included"
    yield Row(f"{work}: peak memory above an empty task's", peak - empty, "{:.0f} MB", source, "≤", 150)
    yield Row(
        f"{work}: requests",
        run.requests("work").total(),
        "{:,.0f}",
        "to the Execution API",
        "<",
        max(100, items / 1000),
    )


def _counts(run: Run) -> dict[str, int]:
    return run.xcom("work", "taskiter.report")["counts"]


def _stored_bytes(bench: Bench, run: Run) -> int:
    """Those of its XComs and its state."""
    statement = "SELECT sum(length(cast(value AS text))) FROM {} WHERE run_id = :run_id AND task_id = 'work'"
    tables = ("xcom", "task_state_store")
    return sum(bench.stack.sql(statement.format(table), run_id=run.run_id)[0][0] or 0 for table in tables)
