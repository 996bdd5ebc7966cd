"""Large results: the memory of the task that makes them, and of the API server that stores them."""

from collections.abc import Iterator

import psutil

from benchmarks.bench import TIMEOUT, Bench, checked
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


def _megabytes(server: psutil.Process) -> float:
    return sum(process.memory_info().rss for process in (server, *server.children(recursive=True))) / 1e6
