"""Telling one item's Kubernetes pods from its siblings'."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

LABEL = "taskiter_index"
ITEM_LABEL = "taskiter_item"


def label(operator: Any, index: int, item_name: Callable[[], str]) -> None:
    """
    Add to the labels that a pod operator puts on its pod, and later finds and deletes pods by.

    The provider's ``map_index`` label is not enough: in a mapped task group it is the same for all items, and in the
    next try it may be another item's.
    """
    if stock := getattr(operator, "_get_ti_pod_labels", None):

        def labels(*args: Any, **kwargs: Any) -> dict[str, str]:
            return {**stock(*args, **kwargs), LABEL: str(index), ITEM_LABEL: item_name()}

        vars(operator)["_get_ti_pod_labels"] = labels
