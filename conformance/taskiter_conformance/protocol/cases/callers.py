"""Every caller gets its own reply, however it calls and however it is interrupted."""

from __future__ import annotations

import asyncio
import gc
import os
import random
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

from taskiter_conformance.protocol.case import Case
from taskiter_conformance.protocol.checks import WITH_RUNNER, Failure, expect, expect_equal
from taskiter_conformance.protocol.job import Job
from taskiter_conformance.protocol.probe import Probe, in_thread


def while_a_read_is_held(job: Job) -> None:
    """Stall the read of ``held`` from the task's mark of that name to its mark ``release``."""
    arrived, release = job.hold()
    job.start()
    job.wait_until(arrived.is_set, "the read to reach the API")
    job.mark("held")
    job.wait_for("release")
    release.set()
    job.expect_end("success")


def _signal_when_held(probe: Probe, signum: int) -> None:
    def wait_and_signal() -> None:
        probe.wait_for("held")
        signal.pthread_kill(threading.main_thread().ident or 0, signum)

    in_thread(wait_and_signal)


@contextmanager
def _times_out(seconds: float) -> Iterator[None]:
    """What ``execution_timeout`` does to a task, whose ``except`` or ``on_kill`` then goes on calling."""
    from airflow.sdk.exceptions import AirflowTaskTimeout
    from airflow.sdk.execution_time.timeout import timeout

    with suppress(AirflowTaskTimeout), timeout(seconds):
        yield
        raise Failure("the call ended before its timeout")


def cancelled(probe: Probe) -> None:
    """The loop's one thread is busy, or stock's reader would outlive the call and might take its reply away by luck."""

    async def cancel_and_go_on() -> None:
        loop = asyncio.get_running_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        read = asyncio.create_task(probe.aread("held"))
        await asyncio.sleep(0)  # The call has the thread first, to take stock's lock.
        busy = loop.run_in_executor(None, probe.wait_for, "release")
        await asyncio.wrap_future(in_thread(probe.wait_for, "held"))
        read.cancel()
        await asyncio.wait([read])
        following = asyncio.create_task(probe.aread("a"))
        probe.mark("release")
        await asyncio.gather(busy, following)
        await probe.aread("b")

    asyncio.run(cancel_and_go_on())


def timeout_in_a_read(probe: Probe) -> None:
    with _times_out(600):
        _signal_when_held(probe, signal.SIGALRM)
        probe.read("held")
    probe.mark("release")
    for key in "abcabc":
        probe.read(key)


def timeout_in_a_write(probe: Probe) -> None:
    large = probe.message("SetXCom", value="x" * 3_000_000, **probe.xcom("large"))
    os.kill(os.getppid(), signal.SIGSTOP)  # So that the frame is half written when the time is up.
    try:
        with _times_out(0.3):
            probe.comms.send(large)
    finally:
        os.kill(os.getppid(), signal.SIGCONT)
    probe.read("a")


def call_in_a_signal_handler(probe: Probe) -> None:
    def on_kill(*_: object) -> None:
        probe.mark("release")
        probe.read("a")

    signal.signal(signal.SIGTERM, on_kill)
    _signal_when_held(probe, signal.SIGTERM)
    probe.read("held")


def sync_call_on_a_loop(probe: Probe) -> None:
    async def both() -> None:
        read = asyncio.create_task(probe.aread("held"))
        await asyncio.to_thread(probe.wait_for, "held")
        probe.mark("release")
        probe.read("a")
        await read

    asyncio.run(both())


def several_loops(probe: Probe) -> None:
    loops: weakref.WeakSet[asyncio.AbstractEventLoop] = weakref.WeakSet()

    async def contend() -> None:
        loops.add(asyncio.get_running_loop())
        await asyncio.gather(probe.aread("a"), probe.aread("b"))

    def in_a_row(count: int) -> None:
        for _ in range(count):
            asyncio.run(contend())

    threads, each = probe.argument
    in_a_row(each)
    for thread in [in_thread(in_a_row, each) for _ in range(threads - 1)]:
        thread.result()
    probe.read("c")  # The channel's threads let go of a call when they take the next.
    gc.collect()
    expect_equal(len(loops), 0, "the number of closed loops still alive")


def async_call_among_threads(probe: Probe) -> None:
    async def crowd() -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(6))  # The default on two cores.
        await asyncio.gather(probe.aread("a"), *(asyncio.to_thread(probe.read, "b") for _ in range(20)))

    asyncio.run(crowd())


def mixed_calls(probe: Probe) -> None:
    """Threads and loops read at once; a tenth of all the calls are cancelled at a random moment."""
    calls, threads, loops, keys = probe.argument
    per_thread, per_loop = calls // 2 // threads, calls // 2 // loops

    def in_a_thread(chance: random.Random) -> None:
        for _ in range(per_thread):
            probe.read(keys[chance.randrange(len(keys))])

    async def on_a_loop(chance: random.Random) -> None:
        numbers = iter(range(per_loop))

        async def caller() -> None:
            for number in numbers:
                read = asyncio.create_task(probe.aread(keys[chance.randrange(len(keys))]))
                if number % 5 == 0:
                    await asyncio.sleep(chance.choice([0, 0.001, 0.01, 0.05]))
                    read.cancel()
                with suppress(asyncio.CancelledError):
                    await read

        await asyncio.gather(*(caller() for _ in range(4)))

    callers = [in_thread(in_a_thread, random.Random(seed)) for seed in range(threads)]
    callers += [in_thread(asyncio.run, on_a_loop(random.Random(-seed))) for seed in range(loops)]
    for one in callers:
        one.result()


def secrets_added_together(probe: Probe) -> None:
    from airflow.sdk._shared.secrets_masker import _secrets_masker

    masker, together = _secrets_masker(), threading.Barrier(4)
    sys.setswitchinterval(1e-5)

    def add(secret: str) -> None:
        together.wait()
        masker.add_mask(secret)

    for round in range(12):
        secrets = [f"secret-{round}-{number}-" + "x" * 40 * number for number in range(together.parties)]
        for thread in [in_thread(add, secret) for secret in secrets]:
            thread.result()
        expect(all(masker.redact(secret) == "***" for secret in secrets), "a secret was left unmasked")


CASES = (
    Case("a cancelled asend", WITH_RUNNER, cancelled, while_a_read_is_held),
    Case("a timeout during a read", WITH_RUNNER, timeout_in_a_read, while_a_read_is_held),
    Case("a timeout during a 3 MB write", WITH_RUNNER, timeout_in_a_write),
    Case("a call in on_kill during a call", WITH_RUNNER, call_in_a_signal_handler, while_a_read_is_held),
    Case("send on a loop during an asend", WITH_RUNNER, sync_call_on_a_loop, while_a_read_is_held),
    Case("contended asend from several loops", WITH_RUNNER, several_loops, argument=[3, 2]),
    Case("one asend among 20 threads", WITH_RUNNER, async_call_among_threads),
    Case("mixed and cancelled calls", WITH_RUNNER, mixed_calls, argument=[80, 8, 4, "abc"]),
    Case("secrets added by several threads", WITH_RUNNER, secrets_added_together),
)
