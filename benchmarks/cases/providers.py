"""Providers' operators and hooks on real servers, against the best loop that one could write for the job."""

from collections.abc import Iterator
from functools import partial

import httpx

from benchmarks.bench import Bench, median_of
from benchmarks.rows import Row
from taskiter_conformance.stack import StackError


def s3(bench: Bench) -> Iterator[Row]:
    """Copying objects on moto's S3 server, against threads with one client."""
    items = bench.scaled(2000)
    with httpx.Client(base_url=bench.s3_url, trust_env=False, headers={"x-amz-acl": "public-read"}) as server:
        server.put("/files").raise_for_status()
        server.put("/files/original", content=b"x" * 1000).raise_for_status()

    def seconds(dag_id: str) -> float:
        return bench.run(dag_id, items).seconds("work")

    operator, hook, loop = median_of(bench.scaled(3), ["s3_operator", "s3_hook", "s3_by_hand"], seconds).values()
    for work, ours in {"`S3CopyObjectOperator`": operator, "`S3Hook` in a `@task`": hook}.items():
        yield against(f"{work}, {items:,} objects, 8 wide", ours, loop, "threads with one client", 1.2)


def sql(bench: Bench) -> Iterator[Row]:
    """Inserts on PostgreSQL, against threads with a connection each."""
    items, connections = bench.scaled(5000), dict[str, int]()
    seconds = partial(_seconds_to_insert, bench, items, connections)
    ours, function, loop = median_of(bench.scaled(3), ["sql_operator", "sql_resource", "sql_by_hand"], seconds).values()
    work = f"`SQLExecuteQueryOperator`, {items:,} inserts, 16 wide"
    yield against(work, ours, loop, "threads with a connection each", 2.5)
    source = f"the loop opens {connections['sql_by_hand']}"
    yield Row(f"{work}: connections", connections["sql_operator"], "{:.0f}", source, "≤", 16)
    work = f"A `@task` with a `@resource`, {items:,} inserts, 16 wide"
    yield against(work, function, loop, "threads with a connection each", 1.5)


def http_operator(bench: Bench) -> Iterator[Row]:
    """HttpOperator, against threads with a requests session each, and against aiohttp."""
    items = bench.scaled(5000)
    bench.stack.set_connection("crm", "http", host=bench.crm.account(customers=items, latency=0.02).url)
    dag_ids = ["http_operator", "requests_by_hand", "aiohttp_resource", "aiohttp_by_hand"]
    seconds = median_of(bench.scaled(3), dag_ids, lambda name: bench.run(name, items).seconds("work"))
    ours, threads, function, coroutines = seconds.values()
    calls = f"{items:,} calls of 20 ms, 32 wide"
    yield against(f"`HttpOperator`, {calls}, against requests", ours, threads, "threads with a session each", 1.3)
    yield against(f"`HttpOperator`, {calls}, against aiohttp", ours, coroutines, "coroutines with one session")
    work = f"An async `@task` with a `@resource`, {calls}"
    yield against(work, function, coroutines, "coroutines with one session", 1.2)


def defaults(bench: Bench) -> Iterator[Row]:
    """Both operators without reuse_hooks, so that each item connects."""
    items = bench.scaled(2000)
    seconds = partial(_seconds_to_insert, bench, items, {})
    ours, loop = median_of(bench.scaled(3), ["sql_operator_by_default", "sql_by_hand"], seconds).values()
    work = f"`SQLExecuteQueryOperator` at its default settings, {items:,} inserts, 16 wide"
    yield against(work, ours, loop, "threads with a connection each")
    bench.stack.set_connection("crm", "http", host=bench.crm.account(customers=items, latency=0.02).url)
    dag_ids = ["http_operator_by_default", "requests_by_hand"]
    ours, loop = median_of(bench.scaled(3), dag_ids, lambda name: bench.run(name, items).seconds("work")).values()
    work = f"`HttpOperator` at its default settings, {items:,} calls of 20 ms, 32 wide, against requests"
    yield against(work, ours, loop, "threads with a session each")


def against(work: str, ours: float, loop: float, by_hand: str, limit: float = 0) -> Row:
    source = f"{ours:.2f} s against {loop:.2f} s for {by_hand}"
    return Row(work, ours / loop, "{:.2f}x", source, "≤" if limit else "", limit)


def _seconds_to_insert(bench: Bench, items: int, connections: dict[str, int], dag_id: str) -> float:
    with bench.warehouse.connect() as database:
        database.exec_driver_sql("DROP TABLE IF EXISTS numbers; CREATE TABLE numbers (x int, backend int)")
        run = bench.run(dag_id, items)
        counts = "SELECT count(DISTINCT x), count(DISTINCT backend) FROM numbers"
        rows, connections[dag_id] = database.exec_driver_sql(counts).one()
    if rows != items:
        raise StackError(f"{run} inserted {rows:,} rows instead of {items:,}")
    return run.seconds("work")
