"""What a feature adds to an item, and what the package adds to work that doesn't use it."""

import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.bench import Bench, execute
from benchmarks.rows import Row
from taskiter_conformance.stack import copy_environment

T = TypeVar("T")


def features(bench: Bench) -> Iterator[Row]:
    """The cost of reporting, of a default ItemPolicy and of a large .partial() value."""
    items = bench.scaled(100_000)
    dag_ids = ["no_op_sync", "unreported", "default_policy", "large_partial"]
    best = _best_of(bench.scaled(7), dag_ids, lambda dag_id: bench.run(dag_id, items).seconds("work"))
    for work, having, lacking, comparison, limit in [
        ("Reporting", "no_op_sync", "unreported", "<", 0.05),
        ("A default `ItemPolicy`", "default_policy", "no_op_sync", "<", 0.05),
        ("A 1,000-row upstream value in `.partial()`", "large_partial", "no_op_sync", "≤", 0.10),
    ]:
        source = f"{best[having]:.2f} s with, {best[lacking]:.2f} s without"
        added = best[having] / best[lacking] - 1
        yield Row(f"{work}: time added to {items:,} no-op items", added, "{:+.1%}", source, comparison, limit)


def bystanders(bench: Bench) -> Iterator[Row]:
    """`import airflow` and a task that doesn't iterate, with and without the package installed."""
    having = copy_environment(bench.stack.home / "with", with_package=True)
    lacking = copy_environment(bench.stack.home / "without", with_package=False)

    def importing(python: Path) -> float:
        start = time.perf_counter()
        subprocess.run([python, "-c", "import airflow"], env=bench.stack.env, cwd=bench.stack.home, check=True)
        return time.perf_counter() - start

    def running(python: Path) -> float:
        run = bench.trigger("bystander", 0, held=True)
        execute(run, "work", python=python)
        return run.seconds("work")

    def added(work: str, measure: Callable[[Path], float], rounds: int, *target: Any) -> Row:
        best = _best_of(bench.scaled(rounds), [having, lacking], measure)
        source = f"{best[having] * 1000:,.0f} ms with the package, {best[lacking] * 1000:,.0f} ms without"
        return Row(f"{work}: time added", (best[having] - best[lacking]) * 1000, "{:+.0f} ms", source, *target)

    yield added("`import airflow`", importing, 7, "≤", 30)
    yield added("A task that doesn't iterate", running, 5, "≤", 30)
    # A few more objects can move a full collection, of about 150 ms, into so short a task.
    for python in (having, lacking):
        [packages] = python.parents[1].glob("lib/*/site-packages")
        (packages / "no_collector.pth").write_text("import gc; gc.disable()")
    yield added("The same task with Python's garbage collector off", running, 5)


def _best_of(rounds: int, variants: Sequence[T], measure: Callable[[T], float]) -> dict[T, float]:
    """Return each variant's shortest time. They take turns, so that a slow spell of the machine meets all of them."""
    times = [[measure(variant) for variant in variants] for _ in range(rounds)]
    return dict(zip(variants, map(min, zip(*times, strict=True)), strict=True))
