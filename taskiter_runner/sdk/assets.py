"""The asset events and the datasets of all items, as the one set of each that the task emits."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from itertools import chain, zip_longest
from typing import Any

from airflow.sdk.exceptions import AirflowFailException

from taskiter_runner.sdk import execution, lineage

MOST_EVENTS = 1000


def emitted_by(operator: Any, context: Any, declared_outlets: list[Any]) -> list[Any] | None:
    """Return what an item that succeeded adds to the task's events, for `AssetEvents.add`, or None if nothing."""
    emitted = None
    if context["outlet_events"] or operator.outlets != declared_outlets:
        emitted = [execution.asset_profiles(operator.outlets), execution.asset_events(context)]
    if datasets := lineage.datasets_of(operator, context):
        return [*(emitted or ([], [])), datasets]
    return emitted


def declared_by(outlets: list[Any]) -> str | None:
    """Return what a step adds when it succeeds and says nothing."""
    return json.dumps([execution.asset_profiles(outlets), []]) if outlets else None


def joined(texts: Iterable[str | None]) -> str | None:
    """Return one text for `AssetEvents.add` in place of several."""
    if len(distinct := list(dict.fromkeys(filter(None, texts)))) < 2:
        return next(iter(distinct), None)
    columns = zip_longest(*map(json.loads, distinct), fillvalue=())
    return json.dumps([list(chain.from_iterable(column)) for column in columns], separators=(",", ":"))


class AssetEvents:
    """For one thread at a time."""

    def __init__(self) -> None:
        self.successes = 0
        self.announced = 0
        """How many of those are an earlier run's, which has emitted their events."""
        self.is_of_items = False
        """Whether the task emits nothing unless an item has run and succeeded."""
        self.datasets = lineage.Datasets()
        self.of_steps: list[Any] = []
        """The outlets that a group declares for its steps. Each counts only if its step has succeeded for some item."""
        self._outlets: dict[str, dict[str, Any]] = {}
        self._events: dict[str, dict[str, Any]] = {}
        self._described: Counter[tuple[str, str]] = Counter()
        """By asset, how many items said anything about its event."""

    @property
    def has_outlets(self) -> bool:
        return bool(self._outlets)

    def add(self, text: str) -> None:
        outlets, events, *more = json.loads(text)
        self.datasets.add(more[0] if more else ())
        self._outlets.update((_identity(outlet), outlet) for outlet in outlets)
        self._events.update((_identity(event), event) for event in events)
        self._described.update({_asset(event) for event in events if "source_alias_name" not in event})
        if max(len(self._events), len(self._outlets)) > MOST_EVENTS:
            raise AirflowFailException(
                f"the items emit more than {MOST_EVENTS:,} distinct asset events, the limit for one task; "
                "give them fewer distinct extras and partitions, or emit one event downstream"
            )

    def to_stored(self) -> dict[str, Any]:
        """Return all of it as JSON's own types, for `merge` in another process."""
        described = [[*asset, count] for asset, count in self._described.items()]
        events = json.dumps([list(self._outlets.values()), list(self._events.values())])
        stored = {"successes": self.successes, "events": events, "described": described}
        stored |= {"announced": self.announced} if self.announced else {}
        return stored | {"datasets": datasets} if (datasets := self.datasets.to_stored()) else stored

    def merge(self, stored: dict[str, Any]) -> None:
        described = self._described + Counter({(name, uri): count for name, uri, count in stored["described"]})
        self.add(stored["events"])
        self._described = described
        self.datasets.add(stored.get("datasets", ()))
        self.successes += stored["successes"]
        self.announced += stored.get("announced", 0)

    def add_to(self, message: Any) -> None:
        """Complete the message that reports the task's success."""
        if self.is_of_items and self.announced == self.successes:
            message.task_outlets = []
        if self.of_steps:
            unproven = set(map(_identity, execution.asset_profiles(self.of_steps))) - self._outlets.keys()
            message.task_outlets = [
                each for each in message.task_outlets if _identity(each.model_dump(mode="json")) not in unproven
            ]
        declared = {_identity(outlet.model_dump(mode="json")) for outlet in message.task_outlets}
        events = dict(self._events)
        for outlet in message.task_outlets:
            # An item that says nothing emits a bare event. Airflow adds one only if no other is there.
            if 0 < self._described[outlet.name, outlet.uri] < self.successes - self.announced:
                bare = {"dest_asset_key": {"name": outlet.name, "uri": outlet.uri}, "extra": {}}
                events[_identity(bare)] = bare
        added = [outlet for identity, outlet in self._outlets.items() if identity not in declared]
        parsed = type(message)(end_date=message.end_date, task_outlets=added)
        message.task_outlets = [*message.task_outlets, *parsed.task_outlets]
        message.outlet_events = list(events.values())


def _identity(value: dict[str, Any]) -> str:
    return json.dumps(value, sort_keys=True)


def _asset(event: dict[str, Any]) -> tuple[str, str]:
    return event["dest_asset_key"]["name"], event["dest_asset_key"]["uri"]
