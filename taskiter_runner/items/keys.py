"""Giving each item its key, and the label of the item that it came from."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from airflow.sdk.exceptions import AirflowFailException

from taskiter_runner.core.errors import message_of
from taskiter_runner.core.item import Item, Origin, is_policy_key
from taskiter_runner.core.key_table import KeyTable
from taskiter_runner.inputs.feed import CutShort
from taskiter_runner.sdk.masking import fit_to_store


class DuplicateKey(AirflowFailException):
    """No retry would help."""


class Keys:
    """
    For the one thread that reads the input.

    :param text: The ``ItemPolicy.key``.
    :param shared: The partial arguments, which it may name too.
    :param expected: About how many items there are.
    """

    def __init__(self, task_name: str, text: str | None, shared: Mapping[str, Any], expected: int) -> None:
        self._task_name = task_name
        self._text = text
        self._shared = shared
        self._expected = expected
        self._seen: KeyTable | None = None

    def given_to(self, items: Iterator[Item], origin: Callable[[int], Origin] | None) -> Iterator[Item]:
        """A duplicate ends them with `CutShort`."""
        return items if self._text is None and origin is None else self._keyed(items, origin)

    def check_unique(self, key: str, index: int) -> None:
        if self._seen is None:
            self._seen = KeyTable(self._expected)
        if (first := self._seen.setdefault(key, index)) != index:
            raise DuplicateKey(
                f"{self._task_name}[{first}] and {self._task_name}[{index}] have the same key, {key!r}. Remove one of "
                "them from the input, or add to ItemPolicy.key what tells them apart"
            )

    def _keyed(self, items: Iterator[Item], origin: Callable[[int], Origin] | None) -> Iterator[Item]:
        for item in items:
            if origin is not None:
                item.key, item.label = origin(item.index)
            if self._text is not None:
                item.key = None if item.error else self._own_key(self._text, item)
            if is_policy_key(item.key):
                try:
                    self.check_unique(item.key, item.index)
                except DuplicateKey as duplicate:
                    raise CutShort from duplicate
            yield item

    def _own_key(self, text: str, item: Item) -> str | None:
        arguments = ChainMap(item.arguments, self._shared) if self._shared else item.arguments  # type: ignore[arg-type]
        try:
            return fit_to_store(text.format_map(arguments))
        except Exception as error:
            cause = f"{type(error).__name__}: {message_of(error)}"
            item.error = ValueError(f"ItemPolicy.key {text!r} can't be made from this item ({cause})")
            return None
