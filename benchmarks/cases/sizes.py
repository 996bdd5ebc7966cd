"""Large results: the memory of the task that makes them, and of the API server that stores them."""

from collections.abc import Iterator

import psutil

from benchmarks.bench import TIMEOUT, Bench, checked, execute, median_of
from benchmarks.rows import Row


def large_results(bench: Bench) -> Iterator[Row]:
    """Peak memory for many results of 5 MB, and the API server's for one of 200 MB."""
    items = bench.scaled(300)
    run = bench.run("megabytes_each", items, megabytes=5, random=False)
    source = f"in {run.seconds('work'):.1f} s"
    yield Row(
        f"Peak memory, {items:,} results of 5 MB", bench.peak_megabytes(run, "work"), "{:.0f} MB", source, "<", 400
    )

    megabytes = bench.scaled(200)
    [server] = [child for child in psutil.Process().children() if "api" in " ".join(child.cmdline())]
    sizes = [_megabytes(server)]
    run = bench.trigger("megabytes_each", 1, megabytes=megabytes, random=True)
    bench.stack.wait_until(
        lambda: sizes.append(_megabytes(server)) or run.state in ("success", "failed"), timeout=TIMEOUT
    )
    source = f"{max(sizes):.0f} MB against {sizes[0]:.0f} MB before, in {checked(run.wait(), 1).seconds('work'):.1f} s"
    work = f"Growth of the API server, one result of {megabytes:,} MB"
    yield Row(work, max(sizes) - sizes[0], "{:.0f} MB", source, "≤", 50)


def many_large(bench: Bench) -> Iterator[Row]:
    """Results of 1 MB that don't compress, against a plain task that pushes the same bytes in pieces."""
    items, stack, left = bench.scaled(200), bench.stack, []
    checkpoint = "SELECT count(*) FROM task_state_store WHERE run_id = :run AND key LIKE 'taskiter.checkpoint%'"

    def seconds(dag_id: str) -> float:
        run = bench.trigger(dag_id, items, held=True)
        for task in ("numbers", "work", "check"):
            execute(run, task)  # It returns when the task's process has ended, and so after its clean-up.
        left.append(stack.sql(checkpoint, run=run.run_id)[0][0])
        took = checked(run, items).seconds("work")
        stack.api("PATCH", run.path, json={"state": "success"})  # Nothing ends a held run, and only then can it go.
        stack.api("DELETE", run.path)
        return took

    ours, plain = median_of(3, ["megabyte_each", "megabytes_in_pieces"], seconds).values()
    work = f"{items:,} results of 1 MB"
    source = f"{ours:.1f} s against {plain:.1f} s for a plain task that pushes the same bytes in pieces"
    yield Row(f"{work}: time", ours / plain, "{:.2f}x", source, "≤", 2.2)
    yield Row(f"{work}: rows of checkpoint left behind", max(left), "{:,.0f}", "in the task state store", "=", 0)


def _megabytes(server: psutil.Process) -> float:
    return sum(process.memory_info().rss for process in (server, *server.children(recursive=True))) / 1e6
