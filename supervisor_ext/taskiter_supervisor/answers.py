"""Serves one request through the SDK's own handler, and sees to it that the request gets an answer."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, BinaryIO

import msgspec
from airflow.sdk.exceptions import ErrorType
from airflow.sdk.execution_time.comms import ErrorResponse, _RequestFrame
from pydantic import ValidationError

from taskiter_comms import frames, handshake, last_words, pulse
from taskiter_supervisor.outbox import Outbox
from taskiter_supervisor.watchdog import Watchdog

_MOST_LINES_LOGGED = 200

_decoder = msgspec.msgpack.Decoder(_RequestFrame)

Handler = Generator[None, _RequestFrame, None]


class Answers:
    """Any thread may call any method."""

    def __init__(self, process: Any, new_handler: Callable[[], Handler], outbox: Outbox) -> None:
        self._process = process
        self._new_handler = new_handler
        self._outbox = outbox
        self._last_words: tuple[str, BinaryIO] | None = None
        self._watchdog: Watchdog | None = None

    def decode(self, payload: bytes) -> _RequestFrame | None:
        """Return the request, or refuse it and return None."""
        try:
            return _decoder.decode(payload)
        except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
            self.refuse(frames.salvage_id(payload), f"its frame is malformed: {error}")
            return None

    def serve(self, request: _RequestFrame) -> None:
        sent = self._outbox.sent_by_this_thread
        try:
            if request.body and request.body.get("type") == handshake.LAST_WORDS:
                return self._keep_last_words(request.id, request.body["heading"], request.body["lines"])
            if request.body and request.body.get("type") == handshake.PULSE:
                return self._keep_pulse(request.id, pulse.Limits(*request.body["limits"]))
            handler = self._new_handler()
            next(handler)
            handler.send(request)
        except Exception as error:  # The SDK failed in reporting a failure.
            reason = repr(error)
        else:
            reason = ""
        if self._outbox.sent_by_this_thread == sent:
            self.refuse(request.id, reason or self.objection(request) or "the supervisor gave no answer")

    def watch_pulse(self) -> None:
        """For the supervisor's own thread, while the task lives."""
        if (watchdog := self._watchdog) and (complaint := watchdog.complaint(self._read_last_words)):
            self._process.process_log.error(complaint)
            watchdog.kill()
            self._end_watch()

    def log_last_words(self) -> None:
        """For when the task has gone."""
        self._end_watch()
        if self._last_words is None:
            return
        (heading, file), self._last_words = self._last_words, None
        with file:
            lines = last_words.read(file)
        if lines:
            more = [f"and {len(lines) - _MOST_LINES_LOGGED:,} more"] if len(lines) > _MOST_LINES_LOGGED else []
            self._process.process_log.error("\n  ".join([f"{heading}:", *lines[:_MOST_LINES_LOGGED], *more]))

    def _keep_last_words(self, request_id: int, heading: str, lines: int) -> None:
        file = last_words.new_file(min(lines, last_words.MOST_LINES))
        self._last_words = heading, file
        self._outbox.sendall(frames.encode(request_id, None), [file.fileno()])

    def _read_last_words(self) -> list[str]:
        return last_words.read(self._last_words[1]) if self._last_words else []

    def _keep_pulse(self, request_id: int, limits: pulse.Limits) -> None:
        self._watchdog = Watchdog(self._process.pid, last_words.new_file(pulse.LINES), limits)
        self._outbox.sendall(frames.encode(request_id, None), [self._watchdog.file.fileno()])

    def _end_watch(self) -> None:
        if self._watchdog:
            self._watchdog.file.close()
        self._watchdog = None

    def objection(self, request: _RequestFrame) -> str | None:
        """Say why the SDK cannot decode a request, if it cannot. The values are left out: they may be secrets."""
        try:
            self._process.decoder.validate_python(request.body)
        except ValidationError as error:
            faults = error.errors(include_input=False)[:5]
            if faults[0]["type"] == "union_tag_invalid":
                return f"this Airflow has no request of type {faults[0]['ctx']['tag']!r}"
            return "; ".join(f"{'.'.join(map(str, fault['loc'])) or 'body'}: {fault['msg']}" for fault in faults)
        return None

    def refuse(self, request_id: int, reason: str) -> None:
        message = f"The supervisor could not serve a request: {reason}"
        self._process.process_log.error(message)
        error = ErrorResponse(error=ErrorType.API_SERVER_ERROR, detail={"status_code": 400, "message": message})
        self._process.send_msg(None, request_id=request_id, error=error)
