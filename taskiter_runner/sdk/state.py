"""Where checkpoints are kept: the task state store, and for their rows the XCom backend."""

from __future__ import annotations

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any, TypeVar

from airflow.sdk.configuration import conf
from airflow.sdk.execution_time import comms

from taskiter_runner.sdk import background, xcoms

T = TypeVar("T")


class CheckpointStorage:
    """One task instance's keys. Any thread may call any method."""

    def __init__(self, ti: Any, accessor: Any) -> None:
        self._ti = ti
        self._accessor = accessor

    def get(self, key: str) -> Any:
        return self._accessor.get(key)

    def set(self, key: str, value: Any) -> None:
        if not has_worker_backend():
            return set_in_database(self._ti, key, value)  # The accessor would log a warning for each value above 64 KB.
        with xcoms.size_refusals():
            self._accessor.set(key, value)

    def delete(self, key: str) -> None:
        self._accessor.delete(key)

    @property
    def holds_data_elsewhere(self) -> bool:
        return not xcoms.is_default_backend()

    def store(self, name: str, value: Any) -> Any:
        return xcoms.store(self._ti, name, value)

    def load(self, stored: Any) -> Any:
        return xcoms.load(stored)

    def purge(self, stored: Any) -> None:
        xcoms.purge("taskiter.checkpoint", stored)


@cache
def has_worker_backend() -> bool:
    return bool(conf.get("workers", "state_store_backend", fallback=""))


def set_in_database(ti: Any, key: str, value: Any) -> None:
    """Store a value past any worker's backend, for Airflow's usual time."""
    days = conf.getint("state_store", "default_retention_days")
    expires_at = datetime.now(UTC) + timedelta(days=days) if days > 0 else None
    with xcoms.size_refusals():
        xcoms.send(comms.SetTaskStateStore(ti_id=ti.id, key=key, value=value, expires_at=expires_at))


async def awaited(use: Callable[..., T], *args: Any) -> T:
    """Return what a blocking function that uses the state store does, without blocking the loop."""
    return await background.awaited(use, *args, has_own_io=has_worker_backend())


def is_backend_wiped() -> bool:
    return has_worker_backend() and conf.getboolean("state_store", "clear_on_success")


def postpone_wipe(accessor: Any) -> Callable[[], None]:
    """
    Hold back what ``[state_store] clear_on_success`` does to a worker's backend, and return a function that does it.

    Up to 3.4.0, Airflow wipes the backend before it reports the success. If that report is lost, the retry needs the
    checkpoint.
    """
    if not hasattr(accessor, "_clear_backend_only"):
        return lambda: None
    wipes: list[Callable[[], None]] = []
    wipe = accessor._clear_backend_only
    accessor._clear_backend_only = lambda: wipes.append(wipe)
    return lambda: wipes.pop()() if wipes else None
