"""Iterated task groups, against pipelines written by hand or with Spdl, and against other ways to chain tasks."""

import random
from collections.abc import Iterator
from datetime import datetime
from functools import cache
from typing import NamedTuple

import httpx

from benchmarks.bench import Bench, checked, execute, median_of
from benchmarks.cases.providers import against
from benchmarks.rows import Row
from taskiter_conformance.stack import StackError

OBJECTS, LINES = 2000, 1000
_TABLE = """
    DROP TABLE IF EXISTS objects;
    CREATE TABLE objects (id int, cents int, words int, stored timestamptz DEFAULT clock_timestamp())
"""


class Upload(NamedTuple):
    size: int
    cents: int


class Load(NamedTuple):
    """What a run of a pipeline took. Times count from the start of its first step's task instance."""

    seconds: float
    first_row_seconds: float
    bytes_sent: int
    """To the Execution API, which is a task's only way to the metadata database."""


def pipeline(bench: Bench) -> Iterator[Row]:
    """Objects through four steps on real servers, against bounded queues and against Spdl."""
    items, loads = bench.scaled(OBJECTS), dict[str, Load]()

    def seconds(dag_id: str) -> float:
        loads[dag_id] = _load(bench, dag_id, items)
        return loads[dag_id].seconds

    ours, queues, spdl = median_of(bench.scaled(3), ["pipeline", "pipeline_by_hand", "pipeline_spdl"], seconds).values()
    work = f"{items:,} objects: get from S3, parse in processes, call a 50 ms API in batches, insert"
    source = f"{ours:.2f} s against {queues:.2f} s for bounded queues and {spdl:.2f} s for Spdl"
    yield Row(f"{work}: time against the faster peer", ours / min(queues, spdl), "{:.2f}x", source, "≤", 1.15)
    sent, size = loads["pipeline"].bytes_sent, sum(each.size for each in _uploads(bench))
    source = f"{sent / 1e3:,.0f} KB for {size / 1e6:,.0f} MB of objects, or {sent / items:,.0f} bytes for each"
    yield Row(f"{work}: bytes sent to the metadata database", sent / size, "{:.2%}", source, "<", 0.01)


def pipeline_ported(bench: Bench) -> Iterator[Row]:
    """The same four steps as a chain of iterated tasks, and as a mapped task group."""
    others = {
        "pipeline_chained": ("four chained iterated tasks", OBJECTS),
        "pipeline_expanded": ("`group.expand()`", 100),
    }
    for dag_id, (name, size) in others.items():
        items = bench.scaled(size)
        ours, other = (_load(bench, each, items) for each in ("pipeline", dag_id))
        work = f"{items:,} objects through an iterated group, against {name}"
        source = (
            f"{ours.seconds:.1f} s against {other.seconds:.1f} s; "
            f"{ours.bytes_sent / 1e6:.2f} MB sent to the metadata database against {other.bytes_sent / 1e6:.1f} MB"
        )
        yield Row(f"{work}: time", ours.seconds / other.seconds, "{:.3f}x", source)
        source = f"against {other.first_row_seconds:.1f} s"
        yield Row(f"{work}: time to the first stored row", ours.first_row_seconds, "{:.1f} s", source)


def steps(bench: Bench) -> Iterator[Row]:
    """Three no-op steps, against three chained ThreadPoolExecutor.map and against Spdl."""
    items, fewer = bench.scaled(100_000), bench.scaled(20_000)
    times = median_of(bench.scaled(3), ["steps", "steps_in_pools"], lambda name: bench.run(name, items).seconds("work"))
    ours, pools = times.values()
    work = f"{items:,} items through three no-op steps"
    yield against(f"{work}: time against thread pools", ours, pools, "three chained `ThreadPoolExecutor.map`", 1)
    spdl = fewer / bench.run("steps_spdl", fewer).seconds("work")
    source = f"{items / ours:,.0f} items/s against {spdl:,.0f}, over {fewer:,} items"
    yield Row(f"{work}: rate against Spdl", items / ours / spdl, "{:.1f}x", source)


def steps_memory(bench: Bench) -> Iterator[Row]:
    """Peak memory of items that pass 5 MB from step to step in memory, with a slow last step."""
    few, many, in_flight = bench.scaled(1000), bench.scaled(10_000), 50 * 5
    empty = bench.peak_megabytes(bench.once("empty", 0), "work")
    small, large = (bench.peak_megabytes(bench.run("steps_in_memory", each), "work") - empty for each in (few, many))
    work = f"{many:,} items that pass 5 MB in memory, 50 in flight: peak memory above an empty task's"
    source = f"{large:.0f} MB above {empty:.0f} MB"
    yield Row(f"{work}, against 50 x 5 MB", large / in_flight, "{:.2f}x", source, "≤", 1.3)
    source = f"{large:.0f} MB against {small:.0f} MB"
    yield Row(f"{work}, against {few:,} items", large / small, "{:.2f}x", source, "≤", 1.1)


def steps_retry(bench: Bench) -> Iterator[Row]:
    """The steps that a retry runs, after the last of three failed for one item in a hundred."""
    items = bench.scaled(100_000)
    run = bench.trigger("steps_failing", items, held=True)
    files = [bench.stack.notes / f"calls-{run.run_id}-{try_number}" for try_number in (1, 2)]
    execute(run, "numbers")
    execute(run, "work", ends="up_for_retry", env={"CALLS_FILE": str(files[0]), "OUTAGE": "1"})
    execute(run, "work", env={"CALLS_FILE": str(files[1])})
    execute(run, "check")
    checked(run, items)
    first, second = (file.read_text().splitlines() for file in files)
    failed = {f"last {x}" for x in range(0, items, 100)}
    if len(first) != 3 * items or not failed <= set(second):
        raise StackError(f"{run} ran {len(first):,} steps, and then not all of the {len(failed):,} that had failed")
    work = f"Retry of {items:,} items after the last of three steps failed for 1%: stored steps that ran again"
    source = f"the retry ran {len(second):,} steps in {run.seconds('work'):.1f} s, and the first try {len(first):,}"
    yield Row(work, len(second) - len(failed), "{:,.0f}", source, "=", 0)


@cache
def _uploads(bench: Bench) -> list[Upload]:
    """Fill the bucket with CSV files. They are mostly random digits, so no compression could hide them."""
    uploads = []
    with httpx.Client(base_url=bench.s3_url, trust_env=False) as server:
        server.put("/objects").raise_for_status()
        for number in range(bench.scaled(OBJECTS)):
            chance = random.Random(number)
            cents = chance.choices(range(1000), k=LINES)
            text = "id,order,cents\n" + "".join(f"{number},{chance.randbytes(16).hex()},{each}\n" for each in cents)
            server.put(f"/objects/{number}", content=text).raise_for_status()
            uploads.append(Upload(len(text), sum(cents)))
    return uploads


def _load(bench: Bench, dag_id: str, items: int) -> Load:
    """Run a pipeline into an empty table, and check every row."""
    expected = [(number, each.cents, each.cents % 10) for number, each in enumerate(_uploads(bench)[:items])]
    with bench.warehouse.connect() as database:
        database.exec_driver_sql(_TABLE)
        run = bench.run(dag_id, items, url=bench.crm.account(latency=0.05).url)
        rows = database.exec_driver_sql("SELECT id, cents, words, stored FROM objects ORDER BY id").all()
    if [row[:3] for row in rows] != expected:
        raise StackError(f"{run} inserted {len(rows):,} rows, which are not the {items:,} expected")
    timed = [each for name, each in run.instances.items() if name.startswith("work")]
    start = min(datetime.fromisoformat(each["start_date"]) for each in timed)
    callers = {each["id"] for each in timed}
    return Load(
        seconds=run.seconds(*{each["task_id"] for each in timed}),
        first_row_seconds=(min(row.stored for row in rows) - start).total_seconds(),
        bytes_sent=sum(length for sender, _, length in bench.stack.requests.read() if sender in callers),
    )
