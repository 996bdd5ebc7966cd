"""What a feature adds to an item, and what the package adds to work that doesn't use it."""

import re
import subprocess
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.bench import Bench, execute, median_of
from benchmarks.rows import Row
from taskiter_conformance.stack import copy_environment


def features(bench: Bench) -> Iterator[Row]:
    """The cost of reporting, of a default ItemPolicy and of a large .partial() value."""
    items = bench.scaled(100_000)
    dag_ids = ["no_op_sync", "unreported", "default_policy", "large_partial"]
    times = median_of(bench.scaled(15), dag_ids, lambda dag_id: bench.run(dag_id, items).seconds("work"))
    for work, having, lacking, comparison, limit in [
        ("Reporting", "no_op_sync", "unreported", "<", 0.05),
        ("A default `ItemPolicy`", "default_policy", "no_op_sync", "<", 0.05),
        ("A 1,000-row upstream value in `.partial()`", "large_partial", "no_op_sync", "≤", 0.10),
    ]:
        source = f"{times[having]:.2f} s with, {times[lacking]:.2f} s without"
        added = times[having] / times[lacking] - 1
        yield Row(f"{work}: time added to {items:,} no-op items", added, "{:+.1%}", source, comparison, limit)


def last_release(bench: Bench) -> Iterator[Row]:
    """Cheap items of three kinds, against release 0.2.0, which did less to keep items apart."""
    for dag_id, count, kind in [
        ("no_op_sync", 100_000, "no-op items"),
        ("classic", 20_000, "items of a classic operator"),
        ("large_partial", 100_000, "no-op items with a 1,000-row value in `.partial()`"),
    ]:
        items = bench.scaled(count)
        measure = partial(bench.seconds_under, dag_id=dag_id, items=items)
        now, then = median_of(bench.scaled(3), [None, "0.2.0"], measure).values()
        source = f"{now:.2f} s against {then:.2f} s"
        yield Row(f"{items:,} {kind}: time against release 0.2.0", now / then, "{:.2f}x", source, "≤", 1.05)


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
        times = median_of(bench.scaled(rounds), [having, lacking], measure)
        source = f"{times[having] * 1000:,.0f} ms with the package, {times[lacking] * 1000:,.0f} ms without"
        return Row(f"{work}: time added", (times[having] - times[lacking]) * 1000, "{:+.0f} ms", source, *target)

    yield added("`import airflow`", importing, 21, "≤", 30)
    # The whole import varies by more than the target from run to run. This part of it can be timed apart.
    stock = _import_times(bench, lacking)
    extra = [took for name, took in _import_times(bench, having).items() if name not in stock]
    work = "`import airflow`: time in the modules that the package adds"
    yield Row(work, sum(extra) / 1000, "{:.0f} ms", f"{len(extra)} modules, by `-X importtime`")
    yield added("A task that doesn't iterate", running, 9, "≤", 30)


def _import_times(bench: Bench, python: Path) -> dict[str, int]:
    """Return the microseconds that `import airflow` spends in each module, as Python itself counts them."""
    command: list[str | Path] = [python, "-X", "importtime", "-c", "import airflow"]
    done = subprocess.run(
        command, env=bench.stack.env, cwd=bench.stack.home, check=True, capture_output=True, text=True
    )
    return {name: int(own) for own, name in re.findall(r"import time: +(\d+) \| +\d+ \| +(\S+)", done.stderr)}
