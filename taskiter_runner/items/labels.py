"""What an item is called in logs, errors and reports."""

from __future__ import annotations

from collections import ChainMap
from typing import Any

from taskiter_runner.sdk.instance import InstanceOwner
from taskiter_runner.sdk.masking import masked

_LONGEST_LABEL = 200


class Labels:
    """Any thread may use it."""

    def __init__(self, task_name: str, label: str | None, template: Any, shared: dict[str, Any]) -> None:
        self.task_name = task_name
        self._label = label
        self._template = template
        self.shared = shared
        """The partial arguments."""
        self.are_own = label is not None or template is not None
        """If not, an item has the label of the one that it came from."""
        self.needs_context = label is None and template is not None

    def of(self, arguments: dict[str, Any], inherited: str | None, task: InstanceOwner | None) -> str | None:
        """
        None if there is no label, or if it can't be made from this item.

        :param task: Without one, a label that needs the context is not made.
        """
        try:
            if self._label is not None:
                return masked(self._label.format_map(ChainMap(arguments, self.shared)), _LONGEST_LABEL)
            if self._template is not None and task is not None:
                return masked(str(self._template.render(task.context)), _LONGEST_LABEL)
        except Exception:
            return None
        return inherited

    def name(self, index: int, label: str | None) -> str:
        return f"{self.task_name}[{index}] ({label})" if label else f"{self.task_name}[{index}]"
