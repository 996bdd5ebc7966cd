"""The stored form of a result: a small handle, and the pages that it names. docs/formats.md describes both."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain
from typing import Any

import msgspec

from taskiter_runner.storage.parcels import Holder
from taskiter_runner.storage.results.marks import HANDLE_MARK

VERSION = 2
READABLE_VERSIONS = (1, 2)

HANDLE_FIELDS = (HANDLE_MARK, "dag_id", "run_id", "task_id", "items")
PAGE_FIELDS = ("version", "name")
"""The fields that stay readable when the rest is packed."""


class ResultUnavailable(RuntimeError):
    """A result can't be read whole. It is no IndexError or KeyError, which Airflow's wrappers would swallow."""


class Page(msgspec.Struct):
    version: int
    name: str
    """The XCom key that it was written for, which holds a token of the producer's try."""
    runs: list[tuple[int, int]]
    """The indexes of its values, as runs of (first index, count)."""
    values: str
    """One value a line."""

    def indexes(self) -> Iterator[int]:
        return chain.from_iterable(range(first, first + count) for first, count in self.runs)


class Part(msgspec.Struct, omit_defaults=True):
    """Consecutive pages that one task instance wrote."""

    task_id: str
    name: str
    """Page ``n`` is the XCom ``{name}.{n}``, unless the pages are inline."""
    counts: list[int]
    """How many values each page holds."""
    inline: list[Page] = []


class Handle(msgspec.Struct, omit_defaults=True):
    version: int = msgspec.field(name=HANDLE_MARK)
    dag_id: str
    run_id: str
    task_id: str
    items: int
    """How many items the task had. With fewer values than that, the result has gaps."""
    parts: list[Part]
    failures: list[Part] = []
    """The tolerated failures; each value is ``[label, error]``."""


def to_stored(struct: Page | Handle) -> Any:
    """Return a struct as nothing but JSON's own types, which any XCom backend can keep."""
    return msgspec.json.decode(msgspec.json.encode(struct))


def read_handle(stored: dict[str, Any], previous_pass: bool | None) -> Handle:
    """A handle that is too long for one XCom costs a request for each further piece."""
    version = stored.get(HANDLE_MARK)
    if type(version) is int and version > VERSION:
        raise ResultUnavailable(f"a result has format version {version}; upgrade airflow-taskiter on this worker")
    try:
        if type(version) is not int or version not in READABLE_VERSIONS:
            raise ValueError(f"its format version is {version!r:.40}")
        address = msgspec.convert({**stored, "parts": []}, Handle)
        holder = Holder(address.dag_id, address.run_id, address.task_id, previous_pass)
        return msgspec.convert(holder.whole(stored), Handle)
    except Exception as error:
        raise ResultUnavailable(
            f"the handle of a result is damaged or can't be read: {error}. Clear its task with downstream tasks"
        ) from error
