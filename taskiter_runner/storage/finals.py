"""
Reading a task's XComs although the server may carry out a write or a delete late, or twice.

- A try writes its account and its report again and again, so it also puts the last under a key that it writes once.
- On Airflow 3.3 all tries of a task instance share their keys. There a later try does the same for its handles, and
  first leaves a sign that it has begun, which is never deleted. A value that says it is of an earlier try gives way.
"""

from __future__ import annotations

from collections.abc import Iterator
from itertools import count
from typing import Any

from taskiter_runner.sdk import xcoms
from taskiter_runner.sdk.features import airflow_version
from taskiter_runner.storage.keys import BEGUN_KEY, final_key
from taskiter_runner.storage.xcom_access import XComOwner

_AT_ONCE = 64


def begin(ti: Any) -> None:
    """Leave the sign of this try, and of any before it that did not get so far."""
    if not _tries_share_keys():
        return
    holder, number = XComOwner(ti.dag_id, ti.run_id, ti.task_id), ti.try_number
    while number > 2 and _one(holder, f"{BEGUN_KEY}.{number - 1}", ti.map_index) is None:
        number -= 1
    for each in range(max(number, 2), ti.try_number + 1):
        xcoms.put_stored(ti, f"{BEGUN_KEY}.{each}", {"map_index": ti.map_index})


def keep(ti: Any, key: str, value: Any) -> None:
    """Store the last value that this try gives a key. It bypasses the XCom backend, so must hold no user's value."""
    xcoms.put_stored(ti, final_key(key, ti.try_number), value)


def push(ti: Any, key: str, value: dict[str, Any], mapped_length: int | None = None) -> None:
    """Push a value that a try writes once, and that says which try and map index it is of."""
    if ti.try_number > 1 and _tries_share_keys():
        keep(ti, key, value)
    xcoms.push(ti, key, value, mapped_length)


def latest(holder: XComOwner, key: str, found: dict[str, Any] | None, map_index: int) -> Any:
    """Return what one instance's latest try has under a key, given what was found there. Either may be None."""
    if not _tries_share_keys() or (found is not None and found.get("map_index") is None):
        return found
    number = written_in = found["try_number"] if found else 1
    while _one(holder, f"{BEGUN_KEY}.{number + 1}", map_index) is not None:
        number += 1
    return found if number == written_in else _one(holder, final_key(key, number), map_index)


def latest_of_all(holder: XComOwner, key: str, found: list[Any]) -> list[Any]:
    """The same for all instances, in the order of their map indexes."""
    tries: dict[int, int] = {}
    for number in count(2) if _tries_share_keys() else ():
        if not (signs := list(all_stored(holder, f"{BEGUN_KEY}.{number}"))):
            break
        tries |= {sign["map_index"]: number for sign in signs}
    stamps = [each if isinstance(each, dict) and each.get("map_index") is not None else None for each in found]
    if not tries or None in stamps:  # An earlier release wrote one, and so it is not known whose that is.
        return found
    values = {each["map_index"]: each for each in found}
    for index, number in tries.items():
        if index not in values or values[index]["try_number"] < number:
            values[index] = _one(holder, final_key(key, number), index)
    return [values[index] for index in sorted(values) if values[index] is not None]


def ended(holder: XComOwner, key: str, found: list[Any]) -> list[Any]:
    """Return the values, with a try's last in place of one that it wrote while it was running."""
    running = {each["try_number"] for each in found if isinstance(each, dict) and each.get("state") == "running"}
    last = {each["ti_id"]: each for number in running for each in all_stored(holder, final_key(key, number))}
    return [last.get(each.get("ti_id"), each) for each in found] if last else found


def all_stored(holder: XComOwner, key: str) -> Iterator[Any]:
    for start in count(0, _AT_ONCE):
        yield from (some := xcoms.fetch_stored(*holder[:3], key, start, start + _AT_ONCE, previous_pass=False))
        if len(some) < _AT_ONCE:
            return


def _one(holder: XComOwner, key: str, map_index: int) -> Any:
    return xcoms.fetch_one_stored(*holder[:3], key, map_index)


def _tries_share_keys() -> bool:
    return airflow_version() == "3.3"
