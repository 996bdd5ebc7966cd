"""Giving an item that will run in a batch a fingerprint of its own."""

from __future__ import annotations

import contextvars

from msgspec.structs import replace

from taskiter_runner.core import fingerprint
from taskiter_runner.core.current import CURRENT
from taskiter_runner.core.item import Item
from taskiter_runner.items.builder import Builder
from taskiter_runner.items.task import IndexedTask


class MemberFingerprints:
    """
    For one thread.

    Templates count as they render, but a batch's own rendering would depend on who else is in it. So the partial
    arguments are rendered once, for a batch of no items. Only an item that needs it is rendered as a batch of one.
    """

    def __init__(self, builder: Builder) -> None:
        self._builder = builder
        self._of_partials: dict[tuple[str, ...], int] = {}
        """By the names of an item's arguments."""

    def of(self, item: Item) -> int | None:
        """None if the item holds a template that can't be rendered, and so would fail any batch that it is in."""
        builder = self._builder
        if item.literals and builder.has_template(item):
            return self._alone(item)
        if not builder.has_templates:
            return builder.fingerprints.of(item, None)
        if (shape := tuple(item.arguments)) not in self._of_partials:
            of_none = self._rendered(Item(0, {name: [] for name in shape}, ()))
            self._of_partials[shape] = fingerprint.parts_of(of_none or fingerprint.NONE)[1]
        if shared := self._of_partials[shape]:
            return builder.fingerprints.of(item, [shared])
        return self._alone(item) or fingerprint.joined(builder.fingerprints.of_arguments(item), fingerprint.NONE)

    def _alone(self, item: Item) -> int | None:
        found = self._rendered(replace(item, arguments={name: [value] for name, value in item.arguments.items()}))
        of_arguments = self._builder.fingerprints.of_arguments(item)
        return None if found is None else fingerprint.joined(of_arguments, fingerprint.parts_of(found)[1])

    def _rendered(self, item: Item) -> int | None:
        task, variables = IndexedTask(self._builder, item), contextvars.copy_context()
        variables.run(CURRENT.set, task)
        try:
            variables.run(task.prepare)
        except Exception:  # The call will raise it again.
            return None
        finally:
            task.release()
        return task.fingerprint
