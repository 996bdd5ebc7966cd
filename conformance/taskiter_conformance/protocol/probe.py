"""The task's side of a case."""

from __future__ import annotations

import inspect
import json
import os
import pkgutil
import time
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import Any, TypeVar

import taskiter_comms
from taskiter_comms import frames, handshake
from taskiter_conformance.protocol.checks import Failure, Pairing, expect_equal

T = TypeVar("T")

FOLDER_VARIABLE = "TASKITER_CONFORMANCE_JOB"


def leave_mark(folder: Path, name: str, text: str = "") -> None:
    """Tell the other side of a case something."""
    draft = folder / f"{name}.draft"
    draft.write_text(text)
    draft.replace(folder / name)


def prepare_runner() -> bool:
    """As a job's task parses its Dag, patch the runner if the job says so. Return whether the task is to iterate."""
    if FOLDER_VARIABLE not in os.environ:
        return False
    order = _read_order()
    if not Pairing(*order["pairing"]).runner:
        return False
    from taskiter_runner.patches.install import install

    os.environ["AIRFLOW__TASKITER__ENABLED"] = "True"
    install()  # A task that a stock supervisor forked has inherited no patches.
    return bool(order["iterated"])


def _read_order() -> Any:
    return json.loads(Path(os.environ[FOLDER_VARIABLE], "order").read_text())


class Probe:
    """What a case's body is given. The variables ``a``, ``b``, ``c`` and ``held`` have their name as their value."""

    def __init__(self, context: Any) -> None:
        from airflow.sdk.execution_time import comms, task_runner

        self.folder = Path(os.environ[FOLDER_VARIABLE])
        self._order = _read_order()
        self._messages = comms
        self.argument = self._order["argument"]
        self.pairing = Pairing(*self._order["pairing"])
        self.context = context
        self.ti = context["ti"]
        self.comms: Any = task_runner.SUPERVISOR_COMMS

    def run(self) -> None:
        self._choose_sides()
        body = pkgutil.resolve_name(self._order["inside"])
        self.mark("started", str(os.getpid()))
        try:
            body(self)
        except SystemExit:
            raise
        except BaseException as error:
            self.mark("failure", str(error) if isinstance(error, Failure) else f"{type(error).__name__}: {error}")
            raise

    def message(self, type: str, **fields: Any) -> Any:
        return getattr(self._messages, type)(**fields)

    def send(self, type: str, **fields: Any) -> Any:
        return self.comms.send(self.message(type, **fields))

    async def asend(self, type: str, **fields: Any) -> Any:
        return await self.comms.asend(self.message(type, **fields))

    def read(self, key: str) -> None:
        """Read a variable and check that the reply is this call's own."""
        _check(key, self.send("GetVariable", key=key))

    async def aread(self, key: str) -> None:
        _check(key, await self.asend("GetVariable", key=key))

    def xcom(self, key: str) -> dict[str, str]:
        """Return the fields that name one of this task's XComs."""
        return {"key": key, "dag_id": self.ti.dag_id, "run_id": self.ti.run_id, "task_id": self.ti.task_id}

    def mark(self, name: str, text: str = "") -> None:
        leave_mark(self.folder, name, text)

    def wait_for(self, mark: str) -> None:
        while not (self.folder / mark).exists():  # The suite ends a task that waits too long.
            time.sleep(0.01)

    def _choose_sides(self) -> None:
        if self.pairing.runner:
            taskiter_comms.switch_on(self.comms, lambda: self.mark("lost"))
        elif self.pairing.supervisor:
            from airflow.sdk._shared.secrets_masker import SecretsMasker

            SecretsMasker.add_mask = inspect.unwrap(SecretsMasker.add_mask)  # type: ignore[method-assign]
            # Without the hello the supervisor would stay stock, and the pairing would show nothing of it.
            self.comms.socket.sendall(frames.encode(frames.NO_ID, {"type": handshake.HELLO}))


def _check(key: str, reply: Any) -> None:
    expect_equal(getattr(reply, "value", reply), key, f"the variable {key}")


def in_thread(function: Callable[..., T], *args: Any) -> Future[T]:
    """Start a call on a thread that nothing waits for at exit."""
    future: Future[T] = Future()

    def run() -> None:
        try:
            future.set_result(function(*args))
        except BaseException as error:
            future.set_exception(error)

    Thread(target=run, daemon=True).start()
    return future
