"""Signals reach the task, a dead supervisor is noticed, and a task's end is its supervisor's end."""

from __future__ import annotations

import asyncio
import os
import signal
import subprocess
import threading
import time
from datetime import UTC, datetime
from functools import partial

import psutil

from taskiter_conformance.protocol.case import Case
from taskiter_conformance.protocol.checks import WITH_BOTH, WITH_RUNNER, WITH_SUPERVISOR, Failure, expect, expect_equal
from taskiter_conformance.protocol.job import HEARTBEAT, Job
from taskiter_conformance.protocol.probe import Probe, in_thread
from taskiter_conformance.proxy import Fault


def terminated_task(probe: Probe) -> None:
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(0.5)  # Work that takes no notice of the signal.


def fails(job: Job) -> None:
    job.start()
    job.expect_end("failed")


def terminated_supervisor(probe: Probe) -> None:
    signal.signal(signal.SIGTERM, lambda *_: probe.mark("signalled"))
    probe.read("a")
    os.kill(os.getppid(), signal.SIGTERM)
    probe.wait_for("signalled")


def killed_supervisor(probe: Probe) -> None:
    from airflow.sdk import Variable

    probe.read("a")
    os.kill(os.getppid(), signal.SIGKILL)
    if probe.pairing.runner:
        probe.wait_for("lost")  # With no call in flight.
    try:
        value = Variable.get("a", default="the default")
    except BaseException:
        probe.mark("raised")
    else:
        raise Failure(f"Variable.get returned {value!r}")


def killed_supervisor_outside(job: Job) -> None:
    job.start()
    job.wait_for("raised")


def surviving_grandchild(probe: Probe) -> None:
    probe.mark("grandchild", str(subprocess.Popen(["sleep", "600"], start_new_session=True).pid))
    print("the last line", flush=True)


def surviving_grandchild_outside(job: Job) -> None:
    job.start()
    job.adopt(int(job.wait_for("grandchild")))
    job.expect_end("success")
    expect("the last line" in job.log(), "the task's last line is not in its log")


def dying_in_a_read(probe: Probe) -> None:
    in_thread(probe.read, "held")
    probe.wait_for("held")
    os.kill(os.getpid(), signal.SIGKILL)


def with_a_read_stalled(state: str, job: Job) -> None:
    arrived, _ = job.hold()
    job.start()
    job.wait_until(arrived.is_set, "the read to reach the API")
    job.mark("held")
    job.expect_end(state)


def failing_in_a_read(probe: Probe) -> None:
    in_thread(probe.read, "held")
    probe.wait_for("held")
    probe.send("RetryTask", end_date=datetime.now(UTC))
    os._exit(0)


def leaving_early(probe: Probe) -> None:
    """What a killed task does when its grace runs out: its last write and its state are sent, but not answered."""
    in_thread(probe.read, "held")
    probe.wait_for("held")

    async def send_and_leave() -> None:
        write = probe.asend("SetXCom", value="stored", **probe.xcom("checkpoint"))
        end = probe.asend("TaskState", state="skipped", end_date=datetime.now(UTC))
        echo = probe.asend("MaskSecret", value="")  # Served at once, so its reply says that the others have arrived.
        await asyncio.wait([*map(asyncio.create_task, (write, end, echo))], return_when=asyncio.FIRST_COMPLETED)
        os._exit(0)

    asyncio.run(send_and_leave())


def leaving_early_outside(job: Job) -> None:
    read_arrived, _ = job.hold()
    _, release_write = job.hold("POST */checkpoint")
    job.start()
    job.wait_until(read_arrived.is_set, "the read to reach the API")
    job.mark("held")
    job.wait_until(lambda: not psutil.pid_exists(job.task_pid), "the task to exit")
    release_write.set()
    job.expect_end("skipped")
    expect_equal(job.run.xcom("probe", "checkpoint"), "stored", "the last write")


def slow_success(probe: Probe) -> None:
    pass


def slow_success_outside(job: Job) -> None:
    """The server has stored the success and refuses heartbeats, but its answer is still on the way."""
    release = threading.Event()
    job.proxy.add(Fault("PATCH */state", edit=lambda *_: release.wait()))
    try:
        job.start()
        job.wait_until(lambda: any(beat.status == 409 for beat in job.proxy.exchanges(HEARTBEAT)), "a heartbeat")
    finally:
        release.set()
    job.expect_end("success")
    expect("Terminating process" not in job.log(), "the task was killed for a heartbeat that crossed its success")


CASES = (
    Case("heartbeats during a slow terminal state", WITH_SUPERVISOR, slow_success, slow_success_outside),
    Case("SIGTERM to the task", WITH_RUNNER, terminated_task, fails, iterated=True),
    Case("SIGTERM to the supervisor", WITH_SUPERVISOR, terminated_supervisor),
    Case("SIGKILL to the supervisor", WITH_RUNNER, killed_supervisor, killed_supervisor_outside),
    Case(
        "SIGKILL to the task in a stalled read",
        WITH_SUPERVISOR,
        dying_in_a_read,
        partial(with_a_read_stalled, "failed"),
    ),
    Case("a failure past a stalled read", WITH_BOTH, failing_in_a_read, partial(with_a_read_stalled, "up_for_retry")),
    Case("an exit with requests unanswered", WITH_BOTH, leaving_early, leaving_early_outside),
    Case("a grandchild that outlives the task", WITH_SUPERVISOR, surviving_grandchild, surviving_grandchild_outside),
)
