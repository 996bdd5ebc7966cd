"""Groups failed items by cause, and keeps a bounded list of them and a bitmap of them all."""

from __future__ import annotations

import hashlib
import re
from collections import Counter

import msgspec

from taskiter_runner.core.outcome import Fault, Outcome
from taskiter_runner.report.format import Cause, Failure
from taskiter_runner.sdk.masking import one_line

MAX_CAUSES = 20
MAX_SHAPES_PER_PLACE = 5
MAX_LISTED = 1000
MAX_LISTED_BYTES = 150_000
ALWAYS_LISTED = 3
"""The first failures of a cause are listed even when the list is full, so that a late cause has examples."""
MESSAGE_LENGTH = 300

# What differs from item to item within one cause: quoted text, paths, addresses and words with a digit.
# An HTTP status is the exception, because a 404 and a 503 call for different remedies.
_PARTICULARS = re.compile(
    r"""(?P<status> (?: ^ | \b(?:http|status|code|error) \W{1,3} ) [45]\d\d \b )
        | '[^']*' | "[^"]*" | (?<!\S) \S* [/@] \S* | (?<![\w.-]) [\w.-]* \d [\w.-]*""",
    re.VERBOSE | re.IGNORECASE,
)


class Failures:
    """Not thread-safe. Holds no exception, and so none of an item's data."""

    def __init__(self, start: int) -> None:
        self.listed: list[Failure] = []
        self.bitmap = bytearray()
        self._start = start
        self._causes: dict[tuple[str, str, str | None], Cause] = {}
        self._shapes: Counter[tuple[str, str]] = Counter()
        self._other = Cause("other", "Other causes", "", "", "")
        self._listed_bytes = 0

    @property
    def causes(self) -> list[Cause]:
        """The most frequent first."""
        ordered = sorted(self._causes.values(), key=lambda cause: -cause.count)
        return [*ordered, self._other] if self._other.count else ordered

    @property
    def has_ungrouped(self) -> bool:
        return self._other.count > 0

    def add(self, outcome: Outcome) -> tuple[Cause, Failure] | None:
        """Count a failure. Return it with its cause if it is among the first of that cause."""
        byte, bit = divmod(outcome.index - self._start, 8)
        self.bitmap += bytes(max(0, byte + 1 - len(self.bitmap)))
        self.bitmap[byte] |= 1 << bit

        fault = outcome.fault or Fault("Failed", "")
        message = fault.message if len(fault.message) <= MESSAGE_LENGTH else fault.message[: MESSAGE_LENGTH - 1] + "…"
        cause = self._cause(fault, message)
        cause.count += 1
        among_first = cause.count <= ALWAYS_LISTED
        if not among_first and (len(self.listed) >= MAX_LISTED or self._listed_bytes >= MAX_LISTED_BYTES):
            return None
        if cause is self._other:
            message = f"{fault.type}: {message}"
        seconds = round(outcome.seconds, 6)
        failure = Failure(outcome.index, one_line(outcome.label), seconds, outcome.attempts, cause.id, message)
        self.listed.append(failure)
        self._listed_bytes += len(msgspec.json.encode(failure))
        return (cause, failure) if among_first else None

    def _cause(self, fault: Fault, message: str) -> Cause:
        place = (fault.type, fault.where)
        shape = _PARTICULARS.sub(lambda match: match["status"] or "*", message.partition("\n")[0])
        key: tuple[str, str, str | None] = (*place, shape)
        if key not in self._causes and self._shapes[place] >= MAX_SHAPES_PER_PLACE:
            key, message = (*place, None), "(various other messages)"
        if key not in self._causes:
            if len(self._causes) >= MAX_CAUSES:
                return self._other
            self._shapes[place] += 1
            # The same in every process, so that the causes of a spread task's shares add up.
            identity = hashlib.blake2s(ascii(key).encode(), digest_size=4).hexdigest()
            self._causes[key] = Cause(identity, fault.type, message, fault.where, fault.traceback)
        return self._causes[key]
