"""The number of shares."""

from __future__ import annotations

from typing import Any

from airflow.sdk.exceptions import AirflowFailException

from taskiter_runner.sdk.xcom_args import Reference
from taskiter_runner.task.handles import longest_expansion

SHARES_SUFFIX = "__shares"
ACROSS_SUFFIX = "__across"


def checked(across: Any, name: str, *, least: int = 1) -> int:
    """Return the number that a value spells, or raise `ValueError`."""
    most = longest_expansion()
    try:
        number = float(across) if isinstance(across, str | float) else across.__index__()
        if not isinstance(across, bool) and least <= number <= most and number == int(number):
            return int(number)
    except (AttributeError, TypeError, ValueError):
        pass
    raise ValueError(
        f"{name} can't be spread across {across!r:.100} task instances; across must be a whole number "
        f"from 1 to {most:,} ([core] max_map_length), or the output of a task that returns one"
    )


def resolved(across: int | Reference, name: str, context: Any) -> int:
    """Return the number in force. It can be 0, which is what a task that sizes it by an empty input returns."""
    if not isinstance(across, Reference):
        return across
    value = across.resolve(context)
    try:
        return checked(value, name, least=0)
    except ValueError as error:
        raise AirflowFailException(str(error)) from None


def numbers(across: int) -> list[int]:
    """Even for 0 there is one share, which finds out whether the input is empty."""
    return list(range(max(across, 1)))
