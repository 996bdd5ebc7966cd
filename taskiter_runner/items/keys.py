"""Giving each item its key, and the label of the item that it came from."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from airflow.sdk.exceptions import AirflowFailException

from taskiter_runner.core.block import Block
from taskiter_runner.core.errors import message_of
from taskiter_runner.core.key_table import KeyTable
from taskiter_runner.core.keys import Key, Origin
from taskiter_runner.sdk.masking import are_fit_to_store, fit_to_store


class DuplicateKey(AirflowFailException):
    """No retry would help."""

    position = 0
    """That of the second item, among those that were checked together."""


class Keys:
    """
    For one thread at a time.

    :param text: The ``ItemPolicy.key``.
    :param shared: The partial arguments, which it may name too.
    :param expected: About how many items there are.
    """

    def __init__(self, task_name: str, text: str | None, shared: Mapping[str, Any], expected: int) -> None:
        self._task_name = task_name
        self._text = text
        self._shared = dict(shared)
        self._expected = expected
        self._seen: KeyTable | None = None

    def give_to(self, block: Block, origin: Callable[[int], Origin] | None) -> None:
        """Raises `DuplicateKey`."""
        if origin is not None:
            block.keys, block.labels = map(list, zip(*map(origin, block.indexes), strict=True))
        if self._text is not None:
            block.keys = self._own_keys(self._text, block)
        self.check_unique(block.keys, block.indexes)

    def check_unique(self, keys: Sequence[Key | None], indexes: Sequence[int]) -> None:
        if str not in (kinds := set(map(type, keys))):
            return
        positions = range(len(keys)) if len(kinds) == 1 else [at for at, key in enumerate(keys) if type(key) is str]
        texts: Any = keys
        if len(kinds) > 1:
            texts, indexes = [keys[at] for at in positions], [indexes[at] for at in positions]
        self._seen = self._seen or KeyTable(self._expected)
        if (at := self._seen.add_all(texts, indexes)) is not None:
            name = self._task_name
            duplicate = DuplicateKey(
                f"{name}[{self._seen.get(texts[at])}] and {name}[{indexes[at]}] have the same key, {texts[at]!r}. "
                "Remove one of them from the input, or add to ItemPolicy.key what tells them apart"
            )
            duplicate.position = positions[at]
            raise duplicate

    def _own_keys(self, text: str, block: Block) -> list[Any]:
        names = [self._shared | own for own in block.arguments] if self._shared else block.arguments
        with suppress(Exception):
            if not block.errors and are_fit_to_store(keys := list(map(text.format_map, names))):
                return keys
        return [self._own_key(text, block, position, each) for position, each in enumerate(names)]

    def _own_key(self, text: str, block: Block, position: int, names: dict[str, Any]) -> str | None:
        try:
            return None if block.errors and block.errors[position] else fit_to_store(text.format_map(names))
        except Exception as error:
            cause = f"{type(error).__name__}: {message_of(error)}"
            block.put("errors", position, ValueError(f"ItemPolicy.key {text!r} can't be made from this item ({cause})"))
            return None
