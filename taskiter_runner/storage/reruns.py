"""
How a rerun is asked for: by values in the task state store, written through REST before the task is cleared.

A task that has finished has no checkpoint any more, and its next try can't count on its XComs. So the request then
comes with a copy of them. The try that takes a request over removes all of this.

A request belongs to the clear that was made for it, which its `Receipt` names. What Airflow gives to go by:

- A clear gives the instance a new id and moves ``max_tries``. A retry gives it a new id and leaves ``max_tries``.
- A second clear, before the instance is scheduled, leaves ``max_tries``. From 3.4 it leaves the id too.
- Every clear in a Dag run raises the run's ``clear_number``. Tasks can see that, and REST does not show it.
- A mark changes none of these, but a marked task runs only after another clear.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import msgspec

from taskiter_runner.storage.results.format import Account, upgraded_account

T = TypeVar("T")

VERSION = 2
_READABLE_VERSIONS = (1, 2)
"""They differ only in the version of a request's account."""
PENDING_KEY = "taskiter.rerun"
MOST_BYTES = 60_000
"""By default REST refuses a state value above 64 KB."""
RECEIPT_SECONDS = 15.0
"""How long a try waits for a receipt, which can only be written after the clear."""
DATABASE_BACKEND = "airflow.state.metastore.MetastoreBackend"
"""REST reads and writes task state there, whichever ``[state_store] backend`` serves the tasks."""


class Pending(msgspec.Struct):
    """A task can't list its keys, so this names the requests. Each is stored, in pieces if need be, under its key."""

    version: int
    keys: list[str]


class Request(msgspec.Struct, kw_only=True):
    version: int
    failed: bool = False
    indexes: list[tuple[int, int]] = []
    """Runs of (first index, count), for the items that have no key from an ``ItemPolicy.key``."""
    keys: list[str] = []
    account: Account
    """The one in which the items were chosen."""
    copied: list[str]
    """The keys of the XComs that hold its records, and if it `is_finished`, all its other pages."""
    gets_receipt: bool = False
    """False from release 0.2.0."""
    step: str | None = None
    """In a group, the one from which the items start. With an empty name, they run the steps that are left."""


class Receipt(msgspec.Struct, kw_only=True):
    """Whoever asked has seen the task cleared, and will say that the items run."""

    version: int = VERSION
    ti_id: str | None = None
    max_tries: int | None = None
    """The instance as the clear left it. None if the request has joined another's clear."""
    was_scheduled: bool = False
    """It was seen scheduled with no clear in between. Any later one moves ``max_tries``."""
    clears_renew_id: bool = False
    """On this server a second clear changes the id, too."""
    clears: int = 0
    """By how much the asking has raised the run's ``clear_number``, at least."""


class Start(NamedTuple):
    """What Airflow tells a try about itself."""

    ti_id: str
    try_number: int
    max_tries: int
    retries: int
    clear_number: int

    @property
    def cleared_after(self) -> int:
        """The number of the last try before the latest clear."""
        return self.max_tries - self.retries

    def follows(self, account: Account, receipts: Collection[Receipt]) -> bool:
        """Say whether the task's latest clear is surely that of one of the receipts, which are for that account."""
        known_clears = sum(receipt.clears for receipt in receipts)
        had_no_other = account.clear_number is not None and self.clear_number <= account.clear_number + known_clears
        return any(
            had_no_other or receipt.was_scheduled or (receipt.clears_renew_id and receipt.ti_id == self.ti_id)
            for receipt in receipts
            if self.may_follow(receipt)
        )

    def presumed_receipt(self) -> Receipt | None:
        """For a request of release 0.2.0, which wrote none: the run's only clear is taken for the request's own."""
        return Receipt(ti_id=self.ti_id, was_scheduled=True) if self.clear_number <= 1 else None

    def may_follow(self, receipt: Receipt) -> bool:
        """Say whether nothing shows that the task has been cleared again since the receipt's clear."""
        is_retry = self.try_number > self.cleared_after + 1
        return receipt.ti_id == self.ti_id or (is_retry and receipt.max_tries == self.max_tries)


def read(value: Any, kind: type[T]) -> T:
    """Return a `Pending`, a `Request` or a `Receipt`. Raises `ValueError`."""
    if not isinstance(value, dict) or value.get("version") not in _READABLE_VERSIONS:
        raise ValueError("a rerun was asked for in a form that this airflow-taskiter does not know; upgrade it")
    return msgspec.convert({**value, "account": upgraded_account(value["account"])} if kind is Request else value, kind)


def chosen_by(requests: Sequence[Request]) -> tuple[Iterator[int], Iterator[str]]:
    """Return the indexes and the keys that they name."""
    runs = (run for request in requests for run in request.indexes)
    indexes = (index for first, count in runs for index in range(first, first + count))
    return indexes, (key for request in requests for key in request.keys)


def pending_keys(cleared_after: int) -> tuple[str, str]:
    """Return where `Pending` is stored. No late write or delete for an earlier rerun can reach the second."""
    return PENDING_KEY, f"{PENDING_KEY}.after-{cleared_after}"


def receipt_key(key_of_request: str) -> str:
    return f"{key_of_request}.receipt"


def request_key(token: str) -> str:
    return f"{PENDING_KEY}.{token}"


def copy_key(xcom_key: str) -> str:
    """Return where the `copy_of` an XCom is stored, in pieces if need be."""
    return f"taskiter.copy.{xcom_key}.of"


def copy_of(stored: Any) -> dict[str, Any]:
    """:param stored: What the database holds, which may be an XCom backend's reference."""
    return {"stored": stored}
