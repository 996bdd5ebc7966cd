"""Telling one item's Kubernetes pods from its siblings'."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

LABEL = "taskiter_index"


def label(operator: Any, index: int) -> None:
    """
    Add the index to the labels that a pod operator puts on its pod, and later finds and deletes pods by.

    The provider's ``map_index`` label is not enough: in a mapped task group it is the same for all items.
    """
    if stock := getattr(operator, "_get_ti_pod_labels", None):
        vars(operator)["_get_ti_pod_labels"] = partial(_with_index, stock, index)


def _with_index(stock: Callable[..., dict[str, str]], index: int, /, *args: Any, **kwargs: Any) -> dict[str, str]:
    return {**stock(*args, **kwargs), LABEL: str(index)}
