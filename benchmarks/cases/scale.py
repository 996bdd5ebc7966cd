"""Large inputs: a million items, and a long mapped upstream."""

import uuid
from collections.abc import Iterator
from datetime import UTC, datetime

import sqlalchemy

from benchmarks.bench import Bench, execute
from benchmarks.rows import Row
from taskiter_conformance.stack import Run, StackError

INNER = 1000


def million(bench: Bench) -> Iterator[Row]:
    """Time and memory of iterate, iterate, sum over a 1,000 x 1,000 product."""
    few, many = bench.scaled(100) * INNER, bench.scaled(1000) * INNER
    small, large = bench.run("chain", few), bench.run("chain", many)
    before, after = small.seconds("work") / few * 1e6, large.seconds("work") / many * 1e6
    source = f"{after:.1f} µs against {before:.1f} µs"
    yield Row(f"Time per item of {many:,} items, against {few:,}", after / before, "{:.2f}x", source, "≤", 1.2)
    empty = bench.peak_megabytes(bench.run("empty", 0), "work")
    for task, role in {"work": "iterating a product", "again": "iterating that result", "check": "summing"}.items():
        peak = bench.peak_megabytes(large, task)
        source = f"{peak:.0f} MB against {empty:.0f} MB, in {large.seconds(task):.1f} s"
        work = f"Peak memory above an empty task's, {role}, {many:,} items"
        yield Row(work, peak - empty, "{:.0f} MB", source, "≤", 30)


def mapped_read(bench: Bench) -> Iterator[Row]:
    """Reading a mapped upstream, with the package on and off."""
    items = bench.scaled(1000)
    run = bench.trigger("mapped_upstream", items, held=True)
    execute(run, "numbers")
    execute(run, "work[0]")
    _insert_other_results(run)
    execute(run, "stock", env={"AIRFLOW__TASKITER__ENABLED": "False"})
    execute(run, "chunked")
    stock, chunked = run.xcom("stock"), run.xcom("chunked")
    if not stock["items"] == chunked["items"] == items:
        raise StackError(f"{items} values were stored, but the readers found {stock} and {chunked}")
    work = f"Reading {items:,} values of a mapped upstream"
    source = f"{chunked['seconds']:.2f} s against {stock['seconds']:.2f} s for stock Airflow"
    yield Row(work, stock["seconds"] / chunked["seconds"], "{:.1f}x", source, "≥", 25)
    slices, singles = _count(run, "chunked", "/slice"), _count(run, "stock", "/item/")
    yield Row(f"{work}: slice requests", slices, "{:.0f}", f"stock Airflow makes {singles:,} requests", "≤", 35)


def first_of_large(bench: Bench) -> Iterator[Row]:
    """Reading the first of a mapped upstream's large values, with the package on and off."""
    run = bench.trigger("large_upstream", 32, held=True)
    execute(run, "numbers")
    execute(run, "work[0]")
    _insert_other_results(run, "x" * 2_700_000)
    execute(run, "stock", env={"AIRFLOW__TASKITER__ENABLED": "False"})
    execute(run, "chunked")
    stock, chunked = (bench.peak_megabytes(run, task) for task in ("stock", "chunked"))
    source = f"{chunked:.0f} MB against {stock:.0f} MB for stock Airflow"
    yield Row(
        "Peak memory added to reading one of 32 mapped values of 2.7 MB", chunked - stock, "{:+.0f} MB", source, "≤", 10
    )


def _count(run: Run, task: str, part: str) -> int:
    return sum(count for route, count in run.requests(task).items() if part in route)


def _insert_other_results(run: Run, value: str | None = None) -> None:
    """Give each other instance of ``work`` a copy of the first one's XCom row, with the value or else its index."""
    engine, tables = run.stack.engine, sqlalchemy.MetaData()
    instances = sqlalchemy.Table("task_instance", tables, autoload_with=engine)
    by_attempt = sqlalchemy.inspect(engine).has_table("xcom_v2")  # From Airflow 3.4.
    xcoms = sqlalchemy.Table("xcom_v2" if by_attempt else "xcom", tables, autoload_with=engine)
    mapped = (instances.c.run_id == run.run_id) & (instances.c.task_id == "work")
    index = instances.c["region_index" if by_attempt else "map_index"]
    with engine.begin() as connection:
        query = sqlalchemy.select(instances.c.id, index.label("map_index")).where(mapped).order_by(index)
        first, *others = connection.execute(query).all()
        if by_attempt:
            stored = xcoms.c.task_instance_id == first.id
        else:
            stored = (xcoms.c.run_id == run.run_id) & (xcoms.c.task_id == "work")
        model = connection.execute(xcoms.select().where(stored)).mappings().one()
        for other in others:
            own = {"id": uuid.uuid4().hex, "task_instance_id": other.id, "map_index": other.map_index}
            own |= {"value": value or other.map_index, "timestamp": datetime.now(UTC)}
            connection.execute(xcoms.insert(), {name: own.get(name, cell) for name, cell in model.items()})
        connection.execute(instances.update().where(mapped).values(state="success"))
