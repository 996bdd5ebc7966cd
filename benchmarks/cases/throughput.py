"""Items per second, against ``.expand()`` and against loops written by hand."""

from collections.abc import Iterator

from benchmarks.bench import TIMEOUT, Bench, median_of
from benchmarks.rows import Row
from taskiter_conformance.stack import StackError


def no_op(bench: Bench) -> Iterator[Row]:
    """No-op @task items against ThreadPoolExecutor.map and .expand(), and their requests."""
    items = bench.scaled(300_000)
    dag_ids = ["no_op_sync", "no_op_async", "no_op_keyed", "thread_pool"]
    sync, awaited, keyed, pool = _median_seconds(bench, dag_ids, items, rounds=3)
    work = f"{items:,} no-op `@task` items"
    source = f"{sync:.2f} s against {pool:.2f} s for `ThreadPoolExecutor.map` in a plain task"
    rates = {
        "`.iterate()`, sync `@task`": items / sync,
        "`.iterate()`, async `@task`": items / awaited,
        "`ThreadPoolExecutor.map`": items / pool,
        "`.expand()`": bench.expand_rate,
    }
    yield Row(f"{work}: time against a thread pool", sync / pool, "{:.2f}x", source, "≤", 0.40, rates=rates)
    source = f"{keyed:.2f} s against {pool:.2f} s"
    yield Row(f"{work}: time with a key each, against a thread pool", keyed / pool, "{:.2f}x", source, "≤", 0.55)
    source = f"{awaited:.2f} s against {sync:.2f} s"
    yield Row(f"{work}: time async against sync", awaited / sync, "{:.2f}x", source, "≤", 1.2)
    source = f"{items / sync:,.0f} items/s against {bench.expand_rate:.1f}"
    yield Row(f"{work}: rate against `.expand()`", items / sync / bench.expand_rate, "{:,.0f}x", source, "≥", 1000)
    requests = bench.once("no_op_sync", items).requests("work")
    writes = sum(count for route, count in requests.items() if not route.startswith(("GET", "HEAD")))
    source = f"{writes} writes, heartbeats among them"
    yield Row(f"Execution API requests for {items:,} items", requests.total(), "{:,.0f}", source, "≤", 300)


def classic(bench: Bench) -> Iterator[Row]:
    """A classic operator with a templated field, against release 0.1.0 and .expand()."""
    items = bench.scaled(50_000)
    times = median_of(bench.scaled(3), [None, "0.1.0"], lambda release: bench.seconds_under(release, "classic", items))
    now, then = (items / each for each in times.values())
    work = f"{items:,} items of a classic operator with a templated field"
    source = f"{now:,.0f} items/s against {then:,.0f}"
    rates = {"`.iterate()`, templated operator": now}
    yield Row(f"{work}: rate against release 0.1.0", now / then, "{:.2f}x", source, "≥", 1.5, rates=rates)
    source = f"{now:,.0f} items/s against {bench.expand_rate:.1f}"
    yield Row(f"{work}: rate against `.expand()`", now / bench.expand_rate, "{:,.0f}x", source, "≥", 400)


def failing(bench: Bench) -> Iterator[Row]:
    """Items that all fail against items that succeed."""
    items = bench.scaled(100_000)

    def cpu(dag_id: str) -> float:
        run = bench.trigger(dag_id, items).wait(TIMEOUT)
        counts = run.xcom("work", "taskiter.report")["counts"]
        if counts["failed" if dag_id == "all_failing" else "success"] != items:
            raise StackError(run.explain())
        return bench.cpu_seconds(run, "work")

    failed, fine = median_of(bench.scaled(3), ["all_failing", "no_op_sync"], cpu).values()
    source = f"{failed:.2f} s against {fine:.2f} s"
    yield Row(f"{items:,} items that all fail: CPU time against success", failed / fine, "{:.1f}x", source, "≤", 4)


def one_item(bench: Bench) -> Iterator[Row]:
    """The fixed cost: one item against a plain task."""
    ours, plain = _median_seconds(bench, ["no_op_sync", "plain_loop"], 1, rounds=9)
    source = f"{ours * 1000:.0f} ms against {plain * 1000:.0f} ms for a plain task"
    yield Row("One item: time added", (ours - plain) * 1000, "{:+.0f} ms", source, "≤", 150)


def waits(bench: Bench) -> Iterator[Row]:
    """Waits of 50 ms against a hand-written loop."""
    items = bench.scaled(10_000)
    for kind in ("async", "threaded"):
        yield _against_loop(bench, f"{kind}_waits", items, f"{items:,} waits of 50 ms, 64 wide, {kind}", 1.10)


def http(bench: Bench) -> Iterator[Row]:
    """HTTP calls of 50 ms against a hand-written aiohttp loop."""
    items = bench.scaled(10_000)
    yield _against_loop(bench, "http_calls", items, f"{items:,} HTTP calls of 50 ms, 64 wide", 1.02, rounds=3)


def wide(bench: Bench) -> Iterator[Row]:
    """Waits of 1 s, 10,000 at a time, against a hand-written loop."""
    items = bench.scaled(100_000)
    yield _against_loop(bench, "wide_waits", items, f"{items:,} async waits of 1 s, 10,000 wide", 1.15)


def _median_seconds(bench: Bench, dag_ids: list[str], items: int, *, rounds: int) -> list[float]:
    return [*median_of(bench.scaled(rounds), dag_ids, lambda name: bench.run(name, items).seconds("work")).values()]


def _against_loop(bench: Bench, dag_id: str, items: int, work: str, limit: float, rounds: int = 1) -> Row:
    ours, loop = _median_seconds(bench, [dag_id, f"{dag_id}_by_hand"], items, rounds=rounds)
    return Row(work, ours / loop, "{:.3f}x", f"{ours:.2f} s against {loop:.2f} s for a hand-written loop", "≤", limit)
