"""Items per second, against ``.expand()`` and against loops written by hand."""

from collections.abc import Iterator

from benchmarks.bench import Bench, best_of
from benchmarks.rows import Row


def no_op(bench: Bench) -> Iterator[Row]:
    """No-op @task items against .expand(), and their requests."""
    items = bench.scaled(100_000)
    for kind in ("sync", "async"):
        work = f"{items:,} no-op `@task` items, {kind}"
        yield _against_expand(bench, f"no_op_{kind}", items, work, f"`.iterate()`, {kind} `@task`", "≥", 4000, 1000)
    requests = bench.once("no_op_sync", items).requests("work")
    writes = sum(count for route, count in requests.items() if not route.startswith(("GET", "HEAD")))
    source = f"{writes} writes, heartbeats among them"
    yield Row(f"Execution API requests for {items:,} items", requests.total(), "{:,.0f}", source, "≤", 300)


def classic(bench: Bench) -> Iterator[Row]:
    """A classic operator with a templated field against .expand()."""
    items = bench.scaled(20_000)
    work = f"{items:,} items of a classic operator with a templated field"
    yield _against_expand(bench, "classic", items, work, "`.iterate()`, templated operator", "≥", 1000, 400)


def pools(bench: Bench) -> Iterator[Row]:
    """joblib's threads and ThreadPoolExecutor.map on the no-op work."""
    items = bench.scaled(100_000)
    for dag_id, name in {"joblib_threads": "joblib's threads", "thread_pool": "`ThreadPoolExecutor.map`"}.items():
        yield _against_expand(bench, dag_id, items, f"{items:,} no-op calls in a plain task, by {name}", name)


def waits(bench: Bench) -> Iterator[Row]:
    """Waits of 50 ms against a hand-written loop."""
    items = bench.scaled(10_000)
    for kind in ("async", "threaded"):
        yield _against_loop(bench, f"{kind}_waits", items, f"{items:,} waits of 50 ms, 64 wide, {kind}", 1.10)


def http(bench: Bench) -> Iterator[Row]:
    """HTTP calls of 50 ms against a hand-written aiohttp loop."""
    items = bench.scaled(10_000)
    yield _against_loop(bench, "http_calls", items, f"{items:,} HTTP calls of 50 ms, 64 wide", 1.03, rounds=3)


def wide(bench: Bench) -> Iterator[Row]:
    """Waits of 1 s, 10,000 at a time, against a hand-written loop."""
    items = bench.scaled(100_000)
    yield _against_loop(bench, "wide_waits", items, f"{items:,} async waits of 1 s, 10,000 wide", 1.15)


def _against_expand(
    bench: Bench,
    dag_id: str,
    items: int,
    work: str,
    label: str,
    comparison: str = "",
    limit: float = 0,
    floor: float | None = None,
) -> Row:
    stock, seconds = bench.expand_rate, bench.once(dag_id, items).seconds("work")
    rate = items / seconds
    source = f"{rate:,.0f} items/s ({seconds:.2f} s) against {stock:.1f} for `.expand()`"
    return Row(work, rate / stock, "{:,.0f}x", source, comparison, limit, floor, {label: rate, "`.expand()`": stock})


def _against_loop(bench: Bench, dag_id: str, items: int, work: str, limit: float, rounds: int = 1) -> Row:
    dag_ids = [dag_id, f"{dag_id}_by_hand"]
    ours, loop = best_of(bench.scaled(rounds), dag_ids, lambda name: bench.run(name, items).seconds("work")).values()
    return Row(work, ours / loop, "{:.3f}x", f"{ours:.2f} s against {loop:.2f} s for a hand-written loop", "≤", limit)
