"""The supervisor answers everything, in the right order, and is held up by nothing."""

from __future__ import annotations

import asyncio
import itertools
import os
import threading
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import jwt
import msgspec

from taskiter_conformance.protocol.case import Case
from taskiter_conformance.protocol.checks import (
    EVERY_PAIRING,
    WITH_BOTH,
    WITH_EITHER,
    WITH_SUPERVISOR,
    Failure,
    expect,
    expect_equal,
)
from taskiter_conformance.protocol.job import HEARTBEAT, HELD, Job
from taskiter_conformance.protocol.probe import Probe, in_thread
from taskiter_conformance.protocol.rig import SECRETS
from taskiter_conformance.proxy import Exchange, Fault, Response

_STALLED_READS = 20


def _all_at_once(probe: Probe, messages: Sequence[Any]) -> list[Any]:
    """Send every request before reading any reply."""

    async def gather() -> list[Any]:
        return await asyncio.gather(*map(probe.comms.asend, messages))

    if probe.pairing.runner:
        return asyncio.run(gather())
    requests = [probe.comms._make_frame(message) for message in messages]
    probe.comms.socket.sendall(b"".join(request.as_bytes() for request in requests))
    replies = {reply.id: reply for reply in [probe.comms._read_frame() for _ in requests]}
    return [probe.comms._from_frame(replies[request.id]) for request in requests]


def _expect_refusal(probe: Probe, message: Any, naming: str) -> None:
    from airflow.sdk.exceptions import AirflowRuntimeError

    try:
        reply = probe.comms.send(message)
    except AirflowRuntimeError as error:
        expect(naming in str(error), f"the error does not mention {naming}: {error}")
    else:
        raise Failure(f"the reply is {reply!r}, not an error")
    probe.read("a")


def _raw(**body: Any) -> Any:
    return SimpleNamespace(model_dump=lambda: body)


def many_small_frames(probe: Probe) -> None:
    replies = _all_at_once(probe, [probe.message("MaskSecret", value="", name="padding" * 30)] * 2000)
    expect_equal(replies, [None] * 2000, "the replies")


def large_frames_both_ways(probe: Probe) -> None:
    large = "x" * 4_000_000
    probe.send("SetXCom", value=large, **probe.xcom("first"))
    read = probe.message("GetXCom", **probe.xcom("first"))
    reply, _ = _all_at_once(probe, [read, probe.message("SetXCom", value=large, **probe.xcom("second"))])
    expect(reply.value == large, "the value came back changed")


def invalid_requests(probe: Probe) -> None:
    _expect_refusal(probe, _raw(type="GetUnicorn"), "GetUnicorn")
    _expect_refusal(probe, _raw(type="GetVariable", key=["no", "text"]), "key")


def malformed_request(probe: Probe) -> None:
    _expect_refusal(probe, _raw(type="GetVariable", key=msgspec.Raw(b"\xc1")), "malformed")


def api_faults(probe: Probe) -> None:
    probe.read("a")
    probe.read("b")
    probe.send("PutVariable", key=probe.ti.run_id, value="once more", description=None)
    _expect_refusal(probe, probe.message("GetDag", dag_id="any"), "422")


def api_faults_outside(job: Job) -> None:
    faults = [
        Fault("GET */variables/a", status=503, times=2),
        Fault("GET */variables/b", drop="request", times=1),
        Fault("PUT */variables/*", drop="reply", times=1),
        Fault("GET */dags/any", status=422),
    ]
    for fault in faults:
        job.proxy.add(fault)
    job.start()
    job.expect_end("success")
    # A busy server may fail a request itself, which is then tried once more.
    own_errors = [
        sum(each.status == 500 for each in job.proxy.exchanges(fault.route)[fault.times :]) for fault in faults
    ]
    tries = [fault.matched - errors for fault, errors in zip(faults, own_errors, strict=True)]
    expect_equal(tries, [4, 2, 2, 1], "the number of tries for each fault")


def writes_to_one_key(probe: Probe) -> None:
    where = {"ti_id": probe.ti.id, "key": "key"}
    writes = [probe.message("SetTaskStateStore", value=number, expires_at=None, **where) for number in range(1, 6)]
    *_, read = _all_at_once(probe, [*writes, probe.message("GetTaskStateStore", **where)])
    expect_equal(getattr(read, "value", read), 5, "the value read after the writes")


def writes_to_one_key_outside(job: Job) -> None:
    job.proxy.add(Fault("PUT */store/*", delay=0.3, times=1))
    job.start()
    job.expect_end("success")
    for earlier, later in itertools.pairwise(job.proxy.exchanges("* */store/*")):
        expect(earlier.answered and earlier.answered < later.arrived, "two requests for one key overlapped")


def secrets_read_together(probe: Probe) -> None:
    replies = _all_at_once(probe, [probe.message("GetVariable", key=f"secret_{n}") for n in range(SECRETS)])
    os.write(1, f"read: {' '.join(reply.value for reply in replies)}\n".encode())


def secrets_read_together_outside(job: Job) -> None:
    job.start()
    job.expect_end("success")
    expect("read:" + " ***" * SECRETS in job.log(), "a secret reached the log unmasked")


def one_stalled_call(probe: Probe) -> None:
    read = in_thread(probe.read, "held")
    probe.wait_for("held")
    print("logged during the stall", flush=True)
    read.result()


def one_stalled_call_outside(job: Job) -> None:
    arrived, release = job.hold()
    job.start()
    job.wait_until(arrived.is_set, "the read to reach the API")
    job.mark("held")
    _wait_for_a_heartbeat(job)
    job.wait_until(lambda: "logged during the stall" in job.log(), "a log line")
    release.set()
    job.expect_end("success")


def _wait_for_a_heartbeat(job: Job) -> None:
    before = len(job.proxy.exchanges(HEARTBEAT))
    job.wait_until(lambda: len(job.proxy.exchanges(HEARTBEAT)) > before, "a heartbeat")


def many_stalled_calls(probe: Probe) -> None:
    reads = [in_thread(probe.read, "held") for _ in range(_STALLED_READS)]
    probe.wait_for("held")
    probe.read("a")
    probe.send("SetXCom", value=1, **probe.xcom("key"))
    probe.mark("others done")
    for read in reads:
        read.result()


def many_stalled_calls_outside(job: Job) -> None:
    _, release = job.hold()
    job.start()
    job.wait_until(lambda: len(job.proxy.exchanges(HELD)) == _STALLED_READS, "the reads to reach the API together")
    job.mark("held")
    job.wait_for("others done")
    _wait_for_a_heartbeat(job)
    release.set()
    job.expect_end("success")


def stalled_heartbeat(probe: Probe) -> None:
    probe.wait_for("held")
    probe.read("a")
    print("logged during the stall", flush=True)
    probe.wait_for("released")


def stalled_heartbeat_outside(job: Job) -> None:
    job.start()
    arrived, release = job.hold(HEARTBEAT)
    job.wait_until(arrived.is_set, "a heartbeat")
    job.mark("held")
    job.wait_until(lambda: "logged during the stall" in job.log(), "a read and a log line")
    release.set()
    job.mark("released")
    job.expect_end("success")


def late_token(probe: Probe) -> None:
    slow = in_thread(probe.read, "held")
    probe.wait_for("held")
    probe.read("a")
    probe.mark("refreshed")
    slow.result()
    probe.read("b")


def late_token_outside(job: Job) -> None:
    issued: dict[int, str] = {}
    release = threading.Event()

    def refresh(extra_seconds: int, exchange: Exchange, response: Response) -> None:
        token = exchange.headers["authorization"].removeprefix("Bearer ")
        header, claims = jwt.get_unverified_header(token), jwt.decode(token, options={"verify_signature": False})
        secret = job.run.stack.env["AIRFLOW__API_AUTH__JWT_SECRET"]
        token = jwt.encode({**claims, "exp": claims["exp"] + extra_seconds}, secret, header["alg"], header)
        response.headers["refreshed-api-token"] = issued[extra_seconds] = token

    slow = job.proxy.add(Fault(HELD, hold=release, edit=lambda *seen: refresh(10, *seen)))
    job.proxy.add(Fault("GET */variables/a", edit=lambda *seen: refresh(20, *seen)))
    job.start()
    job.wait_until(slow.hit.is_set, "the read to reach the API")
    job.mark("held")
    job.wait_for("refreshed")
    release.set()
    job.expect_end("success")
    for later in job.proxy.exchanges("GET */variables/b") + job.proxy.exchanges("PATCH */state"):
        expect(later.headers["authorization"] == f"Bearer {issued[20]}", f"{later.route} had an older token")


CASES = (
    Case("API errors and dropped connections", EVERY_PAIRING, api_faults, api_faults_outside),
    Case("writes to one key stay in order", EVERY_PAIRING, writes_to_one_key, writes_to_one_key_outside),
    Case("secrets read at the same time", EVERY_PAIRING, secrets_read_together, secrets_read_together_outside),
    Case("2,000 small frames at once", WITH_EITHER, many_small_frames),
    Case("4 MB each way at once", WITH_EITHER, large_frames_both_ways),
    Case("unknown and invalid requests", WITH_SUPERVISOR, invalid_requests),
    Case("malformed msgpack", WITH_SUPERVISOR, malformed_request),
    Case("heartbeats and logs past a stalled call", WITH_SUPERVISOR, one_stalled_call, one_stalled_call_outside),
    Case("calls and logs past a stalled heartbeat", WITH_SUPERVISOR, stalled_heartbeat, stalled_heartbeat_outside),
    Case("calls past 20 stalled calls", WITH_BOTH, many_stalled_calls, many_stalled_calls_outside),
    Case("an older token that arrives late", WITH_BOTH, late_token, late_token_outside),
)
