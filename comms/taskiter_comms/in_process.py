"""
The channel under ``dag.test()``, where the supervisor and the API server run in the task's own process.

The stock comms object serves a call on the caller's thread, and meanwhile deletes ``SUPERVISOR_COMMS`` so that the
server's code does not take itself for a task. That pulls it from under every other thread. Here calls go through the
socket that the supervisor already serves for virtualenv children, and the name is hidden only from code that serves.
"""

from __future__ import annotations

import os
import socket
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from airflow.sdk.execution_time import supervisor as sdk
from airflow.sdk.execution_time import task_runner

_serving = ContextVar("taskiter_serving", default=False)  # The API server's threads inherit it with each request.


class _HidingComms(ModuleType):
    def __getattribute__(self, name: str) -> Any:
        if name == "SUPERVISOR_COMMS" and _serving.get():
            raise AttributeError(name)
        return super().__getattribute__(name)


def connect(supervisor: Any) -> socket.socket:
    """Make the in-process supervisor reply on its socket, and return the other end."""
    stock = type(supervisor)

    def _handle_request(self: Any, *args: Any) -> None:
        token = _serving.set(True)
        try:
            stock._handle_request(self, *args)
        finally:
            _serving.reset(token)

    sock = socket.socket(fileno=os.dup(int(os.environ["__AIRFLOW_SUPERVISOR_FD"])))
    members = {"__slots__": (), "_handle_request": _handle_request, "send_msg": sdk.WatchedSubprocess.send_msg}
    supervisor.__class__ = type(stock.__name__, (stock,), members)
    task_runner.__class__ = _HidingComms
    return sock
