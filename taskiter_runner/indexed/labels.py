"""What an item, and what went wrong with it, are called in logs, errors and reports."""

from __future__ import annotations

import traceback
from collections import ChainMap
from typing import TYPE_CHECKING, Any

from taskiter_runner.report.masking import masked

if TYPE_CHECKING:
    from taskiter_runner.indexed.task import IndexedTask

_LONGEST_LABEL = 200
_LONGEST_ERROR = 500


class Labels:
    """Any thread may use it."""

    def __init__(self, task_name: str, label: str | None, template: Any, shared: dict[str, Any]) -> None:
        self._task_name = task_name
        self._label = label
        self._template = template
        self._shared = shared
        self.needs_only_arguments = label is not None
        self.needs_context = label is None and template is not None

    def of(self, task: IndexedTask) -> str | None:
        """None if there is no label, or if it can't be made from this item."""
        try:
            if self._label is not None:
                return masked(self._label.format_map(ChainMap(task.item.arguments, self._shared)), _LONGEST_LABEL)
            if self._template is not None:
                return masked(str(self._template.render(task.context)), _LONGEST_LABEL)
        except Exception:
            pass
        return None

    def name(self, index: int, label: str | None) -> str:
        return f"{self._task_name}[{index}] ({label})" if label else f"{self._task_name}[{index}]"


def describe(error: BaseException) -> str:
    summary = traceback.TracebackException(type(error), error, None, compact=True)
    return masked(f"{type(error).__name__}: {summary}".removesuffix(": "), _LONGEST_ERROR)
