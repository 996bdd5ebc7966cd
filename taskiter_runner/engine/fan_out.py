"""The calls of a step that iterates, for one item, and the one outcome that they add up to. Plain logic."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from airflow.sdk.exceptions import AirflowFailException

from taskiter_runner.core import fingerprint
from taskiter_runner.core.block import Block
from taskiter_runner.core.flight import Part, XComs
from taskiter_runner.core.graph import PARTS_KEY, RETURN_KEY, SKIP_KEY
from taskiter_runner.core.outcome_block import FAILED, SKIPPED, SUCCESS
from taskiter_runner.core.policy import failures_allowed
from taskiter_runner.sdk import assets


class Ending(NamedTuple):
    """How a step, or one call of a step that iterates, has ended for an item."""

    state: int
    xcoms: XComs | None = None
    value: Any = None
    """If it is handed on in memory."""
    error: BaseException | None = None
    attempts: int = 1
    microseconds: int = 0
    owes_flush: bool = False
    assets: str | None = None
    position: int | None = None
    """That of the call whose error it has."""


class FanOut:
    """
    For whoever holds its item's lock.

    :param earlier: The calls that earlier tries have finished. One counts for the same value at the same position.
    :param is_stored: False if the next steps need values that only this try would have.
    """

    def __init__(
        self, fingerprints: list[int], earlier: Mapping[int, Part], try_number: int, now: float, *, is_stored: bool
    ) -> None:
        self.parts = {
            position: part._replace(owes_flush=False)
            for position, part in earlier.items()
            if position < len(fingerprints) and part.fingerprint == fingerprints[position] != fingerprint.NONE
        }
        self.left = len(fingerprints) - len(self.parts)
        self._fingerprints = fingerprints
        self._try_number = try_number
        self._began = now
        self._is_stored = is_stored
        self._values: dict[int, Any] = {}
        self._failed = 0
        self._first_failure: tuple[int, BaseException | None] | None = None
        self._attempts = 1
        self._unsaved: list[int] = []

    def add(self, position: int, ending: Ending) -> None:
        self.left -= 1
        self._attempts = max(self._attempts, ending.attempts)
        if ending.state == FAILED:
            self._failed += 1
            if self._first_failure is None or position < self._first_failure[0]:
                self._first_failure = position, ending.error
            return
        xcoms = (ending.xcoms or {}) if ending.state == SUCCESS else None
        self.parts[position] = Part(
            self._fingerprints[position], self._try_number, ending.owes_flush, xcoms, ending.assets
        )
        if self._is_stored:
            self._unsaved.append(position)
        else:
            self._values[position] = ending.value

    def take_unsaved(self) -> XComs | None:
        unsaved, self._unsaved = self._unsaved, []
        return stored({position: self.parts[position] for position in unsaved})

    def ending(self, now: float, tolerated: int | str, skipped_with_any: list[str]) -> Ending:
        """:param skipped_with_any: The children that a mapped task would skip if one of its instances was."""
        common = Ending(SKIPPED, attempts=self._attempts, microseconds=int((now - self._began) * 1e6))
        if self._first_failure and self._failed > failures_allowed(tolerated, len(self._fingerprints)):
            position, error = self._first_failure
            xcoms = stored(self.parts) if self._is_stored else None
            return common._replace(state=FAILED, xcoms=xcoms, error=error, position=position)
        common = common._replace(owes_flush=any(part.owes_flush for part in self.parts.values()))
        succeeded = {at: own for at in sorted(self.parts) if (own := self.parts[at].xcoms) is not None}
        if not (succeeded or self._failed):
            return common
        texts: dict[str, list[str]] = {RETURN_KEY: []} if self._is_stored and not succeeded else {}
        for own in succeeded.values():
            for key, text in own.items():
                texts.setdefault(key, []).append(text)
        xcoms = {key: f"[{','.join(each)}]" for key, each in texts.items()}
        if len(succeeded) < len(self.parts):
            xcoms[SKIP_KEY] = json.dumps({"skipped": skipped_with_any})
        return common._replace(
            state=SUCCESS,
            xcoms=xcoms,
            value=None if self._is_stored else [self._values[at] for at in succeeded],
            assets=assets.joined(part.assets for part in self.parts.values()),
        )


def stored(parts: Mapping[int, Part]) -> XComs | None:
    return {PARTS_KEY: json.dumps(parts, separators=(",", ":"))} if parts else None


def no_longer_given(earlier: Mapping[int, Part], listed: Block) -> Exception | None:
    """For a source, which may leave out what is done. Its values have no key, so nothing says where those belong."""
    given = Counter(listed.of_arguments)
    if not (missing := (Counter(part.fingerprint for part in earlier.values() if part.fingerprint) - given).total()):
        return None
    return AirflowFailException(
        f"its source no longer gives {missing:,} of the values that had finished for this item, so the next step would "
        "lack their results. Have it give them again, or go on without them by `taskiter rerun` of this item"
    )
