"""Sources, batches and limits on real servers, against the best loop that one could write for the job."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from benchmarks.bench import Bench, median_of
from benchmarks.cases.providers import against
from benchmarks.rows import Row
from taskiter_conformance.stack import Run

_METHODS = {"copy": ("`COPY`", 1_000_000, 2), "executemany": ("`executemany`", 200_000, 1.15)}


def listing(bench: Bench) -> Iterator[Row]:
    """A source that lists an API in pages, with a call for each entry, against coroutines around a queue."""
    items, pages = bench.scaled(20_000), {}

    def seconds(dag_id: str) -> float:
        run, usage = _on_account(bench, dag_id, items, page_size=100, page_latency=0.05, latency=0.05)
        pages[dag_id] = usage["pages_before_first_call"]
        return run.seconds("work")

    ours, loop = median_of(1, ["listing", "listing_by_hand"], seconds).values()
    work = f"Listing {items:,} records in pages of 100, with a call of 50 ms for each, 64 wide"
    yield against(work, ours, loop, "coroutines around a queue", 1.05)
    source = f"the loop has {pages['listing_by_hand']}"
    yield Row(f"{work}: pages before the first call", pages["listing"], "{:.0f}", source, "=", 1)


def batches(bench: Bench) -> Iterator[Row]:
    """Rows from a source into PostgreSQL in batches, against threads that slice the same generator."""
    empty = bench.peak_megabytes(bench.once("empty", 0), "work")

    def seconds(dag_id: str, items: int) -> float:
        with bench.warehouse.connect() as database:
            database.exec_driver_sql(
                "DROP TABLE IF EXISTS orders; CREATE TABLE orders (id int PRIMARY KEY, customer text, amount float)"
            )
        last[dag_id] = bench.run(dag_id, items)
        return last[dag_id].seconds("work")

    for method, (name, size, limit) in _METHODS.items():
        items, dag_ids, last = bench.scaled(size), [f"{method}_batches", f"{method}_by_hand"], dict[str, Run]()
        times = median_of(bench.scaled(3), dag_ids, partial(seconds, items=items))
        ours, loop = last.values()
        work = f"Inserting {items:,} rows from a source by {name}, in batches of 1,000, 4 wide"
        cpu = " against ".join(f"{bench.cpu_seconds(each, 'work'):.1f} s" for each in (ours, loop))
        yield against(work, *times.values(), f"threads with a connection each; CPU time {cpu}", limit)
        peak, loops_peak = (bench.peak_megabytes(each, "work") for each in (ours, loop))
        source = f"{peak:.0f} MB against {empty:.0f} MB; the loop takes {loops_peak:.0f} MB"
        yield Row(f"{work}: peak memory above an empty task's", peak - empty, "{:.0f} MB", source, "≤", 60)


def adaptive(bench: Bench) -> Iterator[Row]:
    """An API that takes 20 calls at once and later 50, against coroutines that are told both limits."""
    items = bench.scaled(7000)
    limits = {"cap": 20, "later_cap": (items * 2 // 7, 50), "latency": 0.1}
    (ours, usage), (loop, best) = (
        _on_account(bench, each, items, **limits) for each in ("adapting", "adapting_by_hand")
    )
    work = f"{items:,} calls of 100 ms to an API that takes 20 at once and later 50, adaptive up to 256, no retries"
    failed = ours.xcom("work", "taskiter.report")["counts"]["failed"]
    yield Row(f"{work}: failed items", failed, "{:.0f}", "", "=", 0)
    source = (
        f"{ours.seconds('work'):.1f} s; a loop that knows the limits takes {loop.seconds('work'):.1f} s "
        f"and uses {best['served'] / best['capacity']:.0%}"
    )
    yield Row(f"{work}: capacity used", usage["served"] / usage["capacity"], "{:.0%}", source, "≥", 0.85)
    calls = usage["served"] + usage["refused"]
    yield Row(
        f"{work}: calls refused", usage["refused"] / calls, "{:.1%}", f"{usage['refused']} of {calls:,}", "<", 0.05
    )


def budget(bench: Bench) -> Iterator[Row]:
    """An API with a budget of tokens, against coroutines that pace themselves."""
    # A short window, so that a run spans four of them. It leaves less room for a request's delay than a minute does.
    items, tokens, window = bench.scaled(2000), 50_000, 5
    limits = {"budget": tokens, "budget_seconds": window, "latency": 0.05}
    ours, loop = (_on_account(bench, each, items, **limits)[1] for each in ("budgeted", "budgeted_by_hand"))
    used, loop_used = (each["tokens"] / each["seconds"] / (tokens / window) for each in (ours, loop))
    work = f"{items:,} calls of 10 to 190 tokens under {tokens:,} in {window} s, with `cost`"
    yield Row(f"{work}: calls refused", ours["refused"], "{:.0f}", f"the loop has {loop['refused']}", "=", 0)
    yield Row(f"{work}: budget used", used, "{:.0%}", f"the loop uses {loop_used:.0%}", "≥", 0.9)


def _on_account(bench: Bench, dag_id: str, items: int, **settings: Any) -> tuple[Run, dict[str, Any]]:
    """Run a Dag on an account of its own, and return what it has used too."""
    account = bench.crm.account(customers=items, **settings)
    return bench.run(dag_id, items, url=account.url, **settings), account.usage()
