"""A deferrable operator, iterated with no triggerer."""

import sys
from collections.abc import Iterator
from contextlib import suppress

import psutil

from benchmarks.bench import TIMEOUT, Bench, checked
from benchmarks.rows import Row


def deferrable(bench: Bench) -> Iterator[Row]:
    """A deferrable HttpOperator against .expand() with a triggerer."""
    items, few = bench.scaled(1000), bench.scaled(100)
    ours = items / bench.run("deferred", items).seconds("work")
    triggerer = bench.stack.spawn("triggerer", sys.executable, "-m", "airflow", "triggerer", "--skip-serve-logs")
    try:
        bench.run("deferred_expanded", 1)  # Ends once the triggerer is up and has imported the trigger.
        stock = few / bench.run("deferred_expanded", few).seconds("work")
    finally:
        triggerer.terminate()
        triggerer.wait()
    source = f"{ours:,.0f} items/s against {stock:.1f} for `.expand()` with a triggerer"
    yield Row(f"{items:,} deferrable `HttpOperator` items, 100 wide", ours / stock, "{:,.0f}x", source, "≥", 50)


def waiting_threads(bench: Bench) -> Iterator[Row]:
    """The threads of a task in which 1,000 deferred items wait at once."""
    items = bench.scaled(1000)
    run = bench.trigger("deferred_crowd", items)
    process, samples = run.process("work"), []

    def has_ended() -> bool:
        with suppress(psutil.NoSuchProcess):
            samples.append(process.num_threads())
        return not process.is_running()

    bench.stack.wait_until(has_ended, "the iterated task to end", TIMEOUT)
    checked(run.wait(), items)
    source = f"the most in {len(samples)} samples, 0.1 s apart"
    yield Row(f"Threads while {items:,} deferred items wait at once", max(samples), "{:.0f}", source, "<", 50)
