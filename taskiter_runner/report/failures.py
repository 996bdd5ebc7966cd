"""Groups failed items by cause, and keeps a bounded list of them and a bitmap of them all."""

from __future__ import annotations

import copy
from collections.abc import Container

import msgspec
from msgspec.structs import replace

from taskiter_runner.core.outcome import FailedItem, Fault
from taskiter_runner.report.causes import MOST_VARIANTS, OTHER, CauseIds, are_data, ids_of, largest_family, shortened
from taskiter_runner.report.format import Cause, Failure
from taskiter_runner.sdk.masking import one_line

MAX_CAUSES = 20
MAX_SHAPES_PER_PLACE = 8
_LEAST_WHEN_CROWDED = 3
"""So many messages that begin or end alike become one cause, if another needs the room."""
MAX_FURTHER_VARIANTS = 10
"""How many causes may be added to those by telling quoted words apart."""
MAX_LISTED = 1000
MAX_LISTED_BYTES = 150_000
ALWAYS_LISTED = 3
"""The first failures of a cause are listed even when the list is full, so that a late cause has examples."""


class Failures:
    """Not thread-safe. Holds no exception, and so none of an item's data."""

    def __init__(self, start: int) -> None:
        self.listed: list[Failure] = []
        self.bitmap = bytearray()
        self._start = start
        self._groups: dict[str, Cause] = {}
        self._variants: dict[str, dict[str, Cause]] = {}
        """For each group that is still told apart by its quoted words."""
        self._ids: dict[str, CauseIds] = {}
        """For each group, those of its first failure."""
        self._other = Cause(OTHER, "Other causes", "", "", "")
        self._listed_bytes = 0

    @property
    def causes(self) -> list[Cause]:
        """Copies, the most frequent first."""
        found = (each for key, group in self._groups.items() for each in self._variants.get(key, {key: group}).values())
        ordered = sorted(found, key=lambda cause: -cause.count)
        return list(map(copy.copy, [*ordered, self._other] if self._other.count else ordered))

    @property
    def has_ungrouped(self) -> bool:
        return self._other.count > 0

    def add(self, item: FailedItem) -> tuple[Cause, Failure] | None:
        """Count a failure. Return it with its cause if it is among the first of that cause."""
        byte, bit = divmod(item.index - self._start, 8)
        self.bitmap += bytes(max(0, byte + 1 - len(self.bitmap)))
        self.bitmap[byte] |= 1 << bit

        fault = item.fault
        message, ids = shortened(fault.message), ids_of(fault)
        group = self._group(fault, ids)
        variant = self._variant(group, fault, ids)
        for each in filter(None, (group, variant)):
            each.count += 1
            each.varies |= each.id not in (ids.place, OTHER) and each.message != message
        cause = variant or group
        among_first = cause.count <= ALWAYS_LISTED
        if not among_first and (len(self.listed) >= MAX_LISTED or self._listed_bytes >= MAX_LISTED_BYTES):
            return None
        if cause is self._other:
            message = f"{fault.type}: {message}"
        seconds = round(item.seconds, 6)
        failure = Failure(item.index, one_line(item.label), seconds, item.attempts, cause.id, message)
        self.listed.append(failure)
        self._listed_bytes += len(msgspec.json.encode(failure))
        return (cause, failure) if among_first else None

    def _group(self, fault: Fault, ids: CauseIds) -> Cause:
        if (key := ids.among(self._groups)) not in (ids.place, OTHER):
            return self._groups[key]
        shapes = {key: each for key, each in self._ids.items() if key == each.shape}
        is_full = len(self._groups) >= MAX_CAUSES
        is_crowded = sum(each.place == ids.place for each in self._ids.values()) >= MAX_SHAPES_PER_PLACE
        rivals = [each for each in (*shapes.values(), ids) if is_full or each.place == ids.place]
        if family := largest_family(rivals, _LEAST_WHEN_CROWDED if is_full or is_crowded else MOST_VARIANTS + 1):
            self._join([key for key, each in shapes.items() if family in each.families], family)
            return self._group(fault, ids)
        key, message = (ids.place, "(various other messages)") if is_crowded else (ids.shape, shortened(fault.message))
        if key not in self._groups:
            if is_full:
                return self._other
            self._groups[key], self._ids[key] = Cause(key, fault.type, message, fault.where, fault.traceback), ids
            if key == ids.shape:
                self._variants[key] = {}
        return self._groups[key]

    def _join(self, shapes: list[str], family: str) -> None:
        groups, self._ids[family] = [self._groups.pop(key) for key in shapes], self._ids[shapes[0]]
        self._groups[family] = replace(groups[0], id=family, count=sum(each.count for each in groups), varies=True)
        for key in shapes:
            del self._ids[key]
            self._rename({key, *self._variants.pop(key, ())}, family)

    def _variant(self, group: Cause, fault: Fault, ids: CauseIds) -> Cause | None:
        if (variants := self._variants.get(group.id)) is None:
            return None
        if ids.variant not in variants:
            further = sum(len(each) - 1 for each in self._variants.values() if each)
            if are_data([*variants, ids.variant], group.id) or (variants and further >= MAX_FURTHER_VARIANTS):
                self._rename(self._variants.pop(group.id), group.id)
                return None
            variants[ids.variant] = Cause(
                ids.variant, fault.type, shortened(fault.message), fault.where, fault.traceback, variant_of=group.id
            )
        return variants[ids.variant]

    def _rename(self, causes: Container[str], new: str) -> None:
        self.listed = [replace(one, cause=new) if one.cause in causes else one for one in self.listed]
