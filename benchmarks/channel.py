"""Measure the channel and the supervisor against stock Airflow, and print each figure beside its target."""

from __future__ import annotations

import argparse
import itertools
import json
import statistics
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.rows import Row
from taskiter_conformance.protocol import rig as rigs
from taskiter_conformance.protocol.case import Case
from taskiter_conformance.protocol.cases.callers import mixed_calls, several_loops
from taskiter_conformance.protocol.checks import PATCHED, STOCK, WITH_BOTH, Failure, Pairing
from taskiter_conformance.protocol.in_a_row import held_after_each
from taskiter_conformance.protocol.job import HEARTBEAT, HELD
from taskiter_conformance.protocol.probe import Probe, in_thread
from taskiter_conformance.proxy import Exchange, Fault, Response

PATIENCE = 3600
READS = "GET */variables/*"
HEARTBEAT_SECONDS = 1


def timed_reads(probe: Probe) -> None:
    """In the task: so many callers read for so long. Leaves the rate and the median round trip."""
    callers, seconds = probe.argument
    probe.read("a")
    began = time.monotonic()

    def caller() -> list[float]:
        times = [time.monotonic()]
        while times[-1] < began + seconds:
            probe.read("a")
            times.append(time.monotonic())
        return [end - start for start, end in itertools.pairwise(times)]

    trips = [trip for thread in [in_thread(caller) for _ in range(callers)] for trip in thread.result()]
    probe.mark("figures", json.dumps([len(trips) / (time.monotonic() - began), statistics.median(trips)]))


def reads_past_a_stall(probe: Probe) -> None:
    stalled, completed = in_thread(probe.read, "held"), 0
    while not stalled.done():
        probe.read("a")
        completed += 1
    stalled.result()
    probe.mark("figures", json.dumps(completed))


def own_name(exchange: Exchange) -> Response:
    key = exchange.route.rpartition("/")[2]
    return Response(200, json.dumps({"key": key, "value": key}).encode())


def run(rig: rigs.Rig, pairing: Pairing, body, argument, *faults: Fault):
    """Run a task to its success and return its job."""
    # Under `python -m` this module is __main__, which the task could not import by that name.
    body.__module__ = body.__module__.replace("__main__", "benchmarks.channel")
    with rig.job(Case(body.__name__, WITH_BOTH, body, argument=argument), pairing, PATIENCE) as job:
        for fault in faults:
            job.proxy.add(fault)
        job.start()
        job.expect_end("success")
        return job


def compared(rig: rigs.Rig, figure: int, rounds: int, argument: list[float], *faults: Fault) -> tuple[float, float]:
    """Return one figure of `timed_reads` on stock and patched sides: the medians of alternating runs."""
    found: dict[Pairing, list[float]] = {STOCK: [], PATCHED: []}
    for pairing in [STOCK, PATCHED] * rounds:
        job = run(rig, pairing, timed_reads, argument, *faults)
        found[pairing].append(json.loads(job.wait_for("figures"))[figure])
    return statistics.median(found[STOCK]), statistics.median(found[PATCHED])


def throughput(rig: rigs.Rig, scale: float) -> Iterator[Row]:
    stock, patched = compared(rig, 0, 3, [32, 6 * scale], Fault(READS, delay=0.05))
    source = f"{patched:.0f} against {stock:.1f} requests/s, the real API server behind the delay"
    yield Row("32 callers, 50 ms of latency, against stock", patched / stock, "{:.1f}x", source, "≥", 8)
    # On a small machine the API server is the limit. This shows the channel's and the supervisor's own.
    stock, patched = compared(rig, 0, 3, [32, 2 * scale], Fault(READS, delay=0.05, answer=own_name))
    source = f"{patched:.0f} against {stock:.1f} requests/s"
    yield Row("32 callers, with the proxy answering for the API server", patched / stock, "{:.1f}x", source)


def round_trip(rig: rigs.Rig, scale: float) -> Iterator[Row]:
    stock, patched = compared(rig, 1, 9, [1, 2 * scale])
    source = f"{patched * 1000:.2f} against {stock * 1000:.2f} ms, with no added latency"
    yield Row("A lone caller's round trip, against stock", patched / stock, "{:.2f}x", source, "≤", 1.1)


def stall(rig: rigs.Rig, scale: float) -> Iterator[Row]:
    job = run(rig, PATCHED, reads_past_a_stall, None, Fault(HELD, delay=30 * scale))
    (stalled,) = job.proxy.exchanges(HELD)
    beats = [beat.arrived for beat in job.proxy.exchanges(HEARTBEAT)]
    gap = max(later - earlier for earlier, later in itertools.pairwise(sorted([*beats, stalled.answered])))
    work = f"with one call stalled for {30 * scale:g} s"
    source = f"{len(beats)} heartbeats, due every {HEARTBEAT_SECONDS} s"
    yield Row(f"The latest heartbeat {work}", max(0, gap - HEARTBEAT_SECONDS), "{:.2f} s late", source, "≤", 1)
    yield Row(f"Other calls completed {work}", int(job.wait_for("figures")), "{:,.0f}", "one other caller", "≥", 2)


def _failures(rig: rigs.Rig, work: str, body, argument) -> Row:
    # The proxy answers, since the API server would need a quarter of an hour. Every reply differs by its key.
    try:
        job = run(rig, PATCHED, body, argument, Fault(READS, answer=own_name))
    except Failure as failure:
        return Row(work, 1, "{:.0f}", str(failure), "=", 0)
    source = f"{len(job.proxy.exchanges(READS)):,} requests reached the proxy"
    return Row(work, 0, "{:.0f}", source, "=", 0)


def mixed(rig: rigs.Rig, scale: float) -> Iterator[Row]:
    calls = max(64, round(100_032 * scale))  # A multiple of the callers.
    work = f"Wrong replies or hangs in {calls:,} calls from 32 threads and 8 loops, a tenth cancelled"
    yield _failures(rig, work, mixed_calls, [calls, 32, 8, [f"key{number}" for number in range(10_000)]])


def loops(rig: rigs.Rig, scale: float) -> Iterator[Row]:
    each = max(1, round(1250 * scale))
    yield _failures(rig, f"Loops alive after {8 * each:,} contended asyncio.run() calls", several_loops, [8, each])


def in_a_row(rig: rigs.Rig, scale: float) -> Iterator[Row]:
    first, *later = held_after_each(rig.stack, max(2, round(200 * scale)))
    for name, before, after in zip(first._fields, first, map(max, zip(*later, strict=True)), strict=True):
        work = f"Growth in a worker's {name} over {len(later) + 1} iterated tasks"
        yield Row(work, after - before, "{:.0f}", f"{before} after the first task, then at most {after}", "≤", 0)


CASES = {case.__name__.replace("_", "-"): case for case in (throughput, round_trip, stall, mixed, loops, in_a_row)}


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.channel", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; all by default")
    parser.add_argument("--scale", type=float, default=1, help="a fraction of the full sizes, for a smoke run")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.cases if name not in CASES]:
        parser.error(f"no case is called {unknown[0]}; there are {', '.join(CASES)}")
    if not 0 < arguments.scale <= 1:
        parser.error("--scale must be above 0 and at most 1")
    with rigs.started(env={"PYTHONPATH": str(Path(__file__).parent.parent)}) as rig:
        for name in arguments.cases or CASES:
            for row in CASES[name](rig, arguments.scale):
                print(row, flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main())
