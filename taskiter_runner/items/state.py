"""An indexed task's own corner of the task state store."""

from __future__ import annotations

from hashlib import blake2b
from typing import Any

from taskiter_runner.core.item import Key, is_policy_key
from taskiter_runner.sdk.state import awaited


class IndexedStateStore:
    """Stands in for ``task_state_store``, with the item's key, or else its index, put before each key."""

    __slots__ = ("_index", "_key", "_keys", "_store")

    def __init__(self, store: Any, index: int, key: Key | None) -> None:
        self._store = store
        self._index, self._key = index, key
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
        key = self._key
        name = f"key-{blake2b(key.encode(), digest_size=16).hexdigest()}" if is_policy_key(key) else self._index
        return f"taskiter.item.{name}"

    def _own(self, key: str) -> str:
        return f"{self._list_key()}.{key}"

    def _listed(self) -> list[str]:
        if self._keys is None:
            self._keys = self._store.get(self._list_key(), [])
        return self._keys
