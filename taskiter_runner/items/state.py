"""An indexed task's own corner of the task state store."""

from __future__ import annotations

from collections.abc import Callable
from hashlib import blake2b
from typing import Any

from taskiter_runner.core.block import Block, Slice
from taskiter_runner.core.keys import identity_of, is_policy_key
from taskiter_runner.sdk.state import awaited


class StateNames:
    """
    An item's state belongs to its key, or else its index, with its input, until an outcome of it is taken back.

    Any thread may call `of`, once `resume` has been called.
    """

    def __init__(self, try_number: int, inputs_digest: str | None) -> None:
        self._try_number = try_number
        self._common: tuple[Any, ...] = (inputs_digest,)
        self._restarts_of: Callable[[int | None], int] = lambda row: 0

    def resume(self, began: int, restarts_of: Callable[[int | None], int]) -> None:
        """:param began: The try in whose round the checkpoint began."""
        self._common, self._restarts_of = (*self._common, began), restarts_of

    def of(self, given: Slice) -> str:
        described = sorted(repr(self._described(given.block, position)) for position in given.positions)
        return blake2b(repr((self._common, described)).encode(), digest_size=16).hexdigest()

    def of_step(self, name: str, given: Slice, *, outlasts_try: bool) -> str:
        """A step's belongs to its item, and to the runs of the steps before it."""
        described = sorted((self.of(m.flight.item), m.after, m.position or 0, m.fingerprint) for m in given.members)
        return blake2b(repr((name, described, outlasts_try or self._try_number)).encode(), digest_size=16).hexdigest()

    def _described(self, block: Block, at: int) -> tuple[Any, ...]:
        key, row = (column[at] if column else None for column in (block.keys, block.stored_rows))
        name = identity_of(key) if is_policy_key(key) else block.indexes[at]
        return name, block.fingerprints[at] or f"unknown in try {self._try_number}", self._restarts_of(row)  # type: ignore[arg-type]


class IndexedStateStore:
    """Stands in for ``task_state_store``, with the task's ``state_name`` put before each key."""

    __slots__ = ("_keys", "_store", "_task")

    def __init__(self, store: Any, task: Any) -> None:
        self._store = store
        self._task = task
        self._keys: list[str] | None = None

    def get(self, key: str, default: Any = None) -> Any:
        return self._store.get(self._own(key), default)

    def set(self, key: str, value: Any, **options: Any) -> None:
        if key not in self._listed():  # The store can't list keys, and clear() must find them on a later try.
            self._store.set(self._list_key(), [*self._listed(), key], **options)
            self._listed().append(key)
        self._store.set(self._own(key), value, **options)

    def delete(self, key: str) -> None:
        self._store.delete(self._own(key))

    def clear(self) -> None:
        for key in self._listed():
            self.delete(key)
        self._store.delete(self._list_key())
        self._keys = []

    async def aget(self, key: str, default: Any = None) -> Any:
        return await awaited(self.get, key, default)

    async def aset(self, key: str, value: Any, **options: Any) -> None:
        await awaited(lambda: self.set(key, value, **options))

    async def adelete(self, key: str) -> None:
        await awaited(self.delete, key)

    async def aclear(self) -> None:
        await awaited(self.clear)

    def _list_key(self) -> str:
        return f"taskiter.item.{self._task.state_name}"

    def _own(self, key: str) -> str:
        return f"{self._list_key()}.{key}"

    def _listed(self) -> list[str]:
        if self._keys is None:
            self._keys = self._store.get(self._list_key(), [])
        return self._keys
