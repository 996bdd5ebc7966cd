"""Providers' operators and hooks on real servers, against the best loop that one could write for the job."""

from collections.abc import Iterator

import httpx

from benchmarks.bench import Bench, best_of
from benchmarks.rows import Row
from taskiter_conformance import services
from taskiter_conformance.stack import StackError


def s3(bench: Bench) -> Iterator[Row]:
    """Copying objects on moto's S3 server, against threads with one client."""
    items, url = bench.scaled(2000), services.s3(bench.stack, "s3")["extra"]["endpoint_url"]
    with httpx.Client(base_url=url, trust_env=False, headers={"x-amz-acl": "public-read"}) as server:
        server.put("/files").raise_for_status()
        server.put("/files/original", content=b"x" * 1000).raise_for_status()

    def seconds(dag_id: str) -> float:
        return bench.run(dag_id, items).seconds("work")

    operator, hook, loop = best_of(1, ["s3_operator", "s3_hook", "s3_by_hand"], seconds).values()
    for work, ours in {"`S3CopyObjectOperator`": operator, "`S3Hook` in a `@task`": hook}.items():
        yield against(f"{work}, {items:,} objects, 8 wide", ours, loop, "threads with one client", 1.2)


def sql(bench: Bench) -> Iterator[Row]:
    """Inserts on PostgreSQL, against threads with a connection each."""
    items, connections = bench.scaled(5000), {}

    def seconds(dag_id: str) -> float:
        with bench.warehouse.connect() as database:
            database.exec_driver_sql("DROP TABLE IF EXISTS numbers; CREATE TABLE numbers (x int, backend int)")
            run = bench.run(dag_id, items)
            counts = "SELECT count(DISTINCT x), count(DISTINCT backend) FROM numbers"
            rows, connections[dag_id] = database.exec_driver_sql(counts).one()
        if rows != items:
            raise StackError(f"{run} inserted {rows:,} rows instead of {items:,}")
        return run.seconds("work")

    ours, function, loop = best_of(1, ["sql_operator", "sql_resource", "sql_by_hand"], seconds).values()
    work = f"`SQLExecuteQueryOperator`, {items:,} inserts, 16 wide"
    yield against(work, ours, loop, "threads with a connection each", 1.5)
    source = f"the loop opens {connections['sql_by_hand']}"
    yield Row(f"{work}: connections", connections["sql_operator"], "{:.0f}", source, "≤", 16)
    work = f"A `@task` with a `@resource`, {items:,} inserts, 16 wide"
    yield against(work, function, loop, "threads with a connection each", 1.5)


def http_operator(bench: Bench) -> Iterator[Row]:
    """HttpOperator, against threads with a requests session each, and against aiohttp."""
    items = bench.scaled(5000)
    bench.stack.set_connection("crm", "http", host=bench.crm.account(customers=items, latency=0.02).url)
    dag_ids = ["http_operator", "requests_by_hand", "aiohttp_resource", "aiohttp_by_hand"]
    seconds = best_of(1, dag_ids, lambda name: bench.run(name, items).seconds("work"))
    ours, threads, function, coroutines = seconds.values()
    calls = f"{items:,} calls of 20 ms, 32 wide"
    yield against(f"`HttpOperator`, {calls}, against requests", ours, threads, "threads with a session each", 1.2)
    yield against(f"`HttpOperator`, {calls}, against aiohttp", ours, coroutines, "coroutines with one session", 1.2)
    work = f"An async `@task` with a `@resource`, {calls}"
    yield against(work, function, coroutines, "coroutines with one session", 1.2)


def against(work: str, ours: float, loop: float, by_hand: str, limit: float) -> Row:
    return Row(work, ours / loop, "{:.2f}x", f"{ours:.2f} s against {loop:.2f} s for {by_hand}", "≤", limit)
