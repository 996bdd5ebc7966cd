"""The calls of a step that iterates, for one item, and the one outcome that they add up to. Plain logic."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from airflow.sdk.exceptions import AirflowFailException

from taskiter_runner.core import fingerprint
from taskiter_runner.core.block import Block
from taskiter_runner.core.flight import Part, XComs, stored_parts
from taskiter_runner.core.graph import RETURN_KEY, SKIP_KEY
from taskiter_runner.core.outcome_block import FAILED, SKIPPED, SUCCESS
from taskiter_runner.core.policy import failures_allowed
from taskiter_runner.sdk import assets
from taskiter_runner.sdk.masking import describe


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
    reason: str = ""
    """Why it has skipped, or what it has tolerated."""


class FanOut:
    """
    For whoever holds its item's lock.

    :param listed: The values, with their fingerprints.
    :param earlier: The calls of earlier tries. A finished one counts for the same input at the same position.
    :param hands_on: Whether the next steps take its values from memory, so that no earlier call counts.
    :param has_source: If so, every value is noted, so that the next try can tell if it does not come again.
    """

    def __init__(
        self,
        listed: Block,
        earlier: Mapping[int, Part],
        try_number: int,
        now: float,
        *,
        hands_on: bool,
        has_source: bool,
    ) -> None:
        noted = zip(listed.of_arguments, listed.fingerprints, strict=True)
        self._parts = {at: Part(*each, try_number, has_finished=False) for at, each in enumerate(noted)}
        self._unsaved = list(self._parts) if has_source else []
        for at, part in () if hands_on else earlier.items():
            if (
                part.has_finished
                and at < len(listed)
                and part.fingerprint == listed.fingerprints[at] != fingerprint.NONE
            ):
                self._parts[at] = part._replace(owes_flush=False)
        self.left = len(self.to_run())
        self._began = now
        self._hands_on, self._has_source = hands_on, has_source
        self._values: dict[int, Any] = {}
        self._failed = 0
        self._first_failure: tuple[int, BaseException | None] | None = None
        self._attempts = 1
        self._has_gaps = False

    def to_run(self) -> list[int]:
        return [at for at, part in self._parts.items() if not part.has_finished]

    def add(self, position: int, ending: Ending) -> None:
        self.left -= 1
        self._attempts = max(self._attempts, ending.attempts)
        if ending.state == FAILED:
            self._failed += 1
            if self._first_failure is None or position < self._first_failure[0]:
                self._first_failure = position, ending.error
            return
        xcoms = (ending.xcoms or {}) if ending.state == SUCCESS else None
        self._parts[position] = Part(*self._parts[position][:3], ending.owes_flush, xcoms, ending.assets)
        self._unsaved.append(position)
        if self._hands_on:
            self._values[position] = ending.value

    def leave(self) -> None:
        """For a call that will never start."""
        self.left -= 1
        self._has_gaps = True

    def is_unfinished(self, tolerated: int | str) -> bool:
        """Once none is left: say whether how the step ends depends on calls that have not started."""
        return self._has_gaps and self._failed <= failures_allowed(tolerated, len(self._parts))

    def take_unsaved(self) -> XComs | None:
        unsaved, self._unsaved = self._unsaved, []
        return self._stored(unsaved)

    def ending(self, now: float, tolerated: int | str, skipped_with_any: list[str], *, stores_values: bool) -> Ending:
        """:param skipped_with_any: The children that a mapped task would skip if one of its instances was."""
        common = Ending(SKIPPED, attempts=self._attempts, microseconds=int((now - self._began) * 1e6))
        if self._first_failure and self._failed > failures_allowed(tolerated, len(self._parts)):
            position, error = self._first_failure
            return common._replace(state=FAILED, xcoms=self._stored(self._parts), error=error, position=position)
        common = common._replace(owes_flush=any(part.owes_flush for part in self._parts.values()))
        succeeded = {at: part.xcoms for at, part in self._parts.items() if part.xcoms is not None}
        if not (succeeded or self._failed):
            return common
        texts: dict[str, list[str]] = {RETURN_KEY: []} if stores_values else {}
        for own in succeeded.values():
            for key, text in own.items():
                texts.setdefault(key, []).append(text)
        xcoms = {key: f"[{','.join(each)}]" for key, each in texts.items()}
        if len(succeeded) + self._failed < len(self._parts):
            xcoms[SKIP_KEY] = json.dumps({"skipped": skipped_with_any})
        if self._hands_on:  # It may have to run again.
            xcoms |= self._stored(self._parts) or {}
        if self._first_failure and (error := self._first_failure[1]):
            left_out = f"{self._failed:,} of {len(self._parts):,} values failed and were left out"
            common = common._replace(reason=f"{left_out}, first value {self._first_failure[0]}: {describe(error)}")
        return common._replace(
            state=SUCCESS,
            xcoms=xcoms,
            value=[self._values[at] for at in succeeded] if self._hands_on else None,
            assets=assets.joined(part.assets for part in self._parts.values()),
        )

    def _stored(self, positions: Iterable[int]) -> XComs | None:
        parts = {at: self._parts[at] for at in positions}
        if not self._has_source:
            parts = {at: part for at, part in parts.items() if part.has_finished and not self._hands_on}
        return stored_parts(parts)


def no_longer_given(earlier: Mapping[int, Part], listed: Block) -> Exception | None:
    """For a source, which may leave out what is done. Its values have no key, so nothing says where those belong."""
    before = Counter(part.of_value for part in earlier.values() if part.of_value)
    if not (missing := (before - Counter(listed.of_arguments)).total()):
        return None
    return AirflowFailException(
        f"its source no longer gives {missing:,} of the values that it gave this item before, so the step would lack "
        "their results. Have it give them again, or go on without them by `taskiter rerun` of this item"
    )
