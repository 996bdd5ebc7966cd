"""The stored report. docs/monitoring.md describes every field."""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterator
from typing import Any, Literal

import msgspec

from taskiter_runner.core import packing
from taskiter_runner.core.extent import Packed, Selection, selected
from taskiter_runner.core.keys import Key
from taskiter_runner.core.outcome import StepCounts
from taskiter_runner.core.wait import Wait

VERSION = 2
READABLE_VERSIONS = (1, 2)
PACKED_FIELDS = ("causes", "failures", "failed_bitmap", "own", "unfinished")
"""These are packed if the report is too large for one stored value."""

MAX_CELLS = 1000
MAX_STEPS = 120
MAX_SLOWEST = 10

LATENCY_EDGES = [10 ** (step / 10 - 6) for step in range(111)]
"""The upper edges of the histogram's buckets in seconds: ten a decade, from a microsecond. The last has no limit."""

State = Literal["running", "success", "failed", "skipped", "stopped"]


class UnreadableReport(Exception):
    """What is stored under the report's key is damaged, or of another version."""


class Counts(msgspec.Struct):
    """A finished item is in exactly one of the first four."""

    success: int = 0
    kept: int = 0
    skipped: int = 0
    failed: int = 0
    running: int = 0
    retries: int = 0
    unchanged: int = 0
    """How many of the kept items have their outcome from an earlier run."""
    unchecked: int = 0
    """The stored outcomes whose items have not been reached. Each is kept if its item's input is the same."""
    outdated: int = 0
    """Those whose items have been reached, and run again."""
    retrying: int = 0
    """The items that wait for a retry."""

    @property
    def done(self) -> int:
        return self.success + self.kept + self.skipped + self.failed


class ItemMap(msgspec.Struct):
    """Finished items by state and cell. Index ``i`` is in cell ``i // cell_size``; the lists begin at ``first``."""

    cell_size: int
    first: int
    success: list[int]
    kept: list[int]
    skipped: list[int]
    failed: list[int]


class Timeline(msgspec.Struct, omit_defaults=True):
    """How many items ended, and how many of those failed, in each ``step`` seconds. Kept items are not in it."""

    step: float
    ended: list[int]
    failed: list[int]
    width: list[int] = []
    """For an adaptive task, how many calls could run at once at the end of each step."""
    last: float | None = None
    """When the last item ended, in seconds into the try."""


class TimedItem(msgspec.Struct):
    index: int
    label: str | None
    """Among the slowest, failing that, its key."""
    seconds: float
    attempts: int


class RunningItem(msgspec.Struct):
    index: int
    label: str | None
    """Failing that, its key."""
    seconds: float


class UnfinishedItem(msgspec.Struct, omit_defaults=True):
    index: int
    key: Key | None = None
    label: str | None = None
    preview: str | None = None
    """If it has neither of those."""
    is_running: bool = False
    attempts: int | None = None
    error: str | None = None
    retry_in: float | None = None
    """These three, if it waits for a retry. The seconds count from the report's ``updated_at``."""


class Failure(TimedItem):
    cause: str
    message: str


class Cause(msgspec.Struct, omit_defaults=True):
    """Failures with one exception type, raised in one place, with messages of one shape."""

    id: str
    type: str
    message: str
    where: str
    traceback: str
    count: int = 0
    varies: bool = False
    """Whether some have another message than the first, which is the one here."""
    variant_of: str | None = None
    """The id of the cause that it becomes part of if there are too many like it."""


class ShareTime(msgspec.Struct):
    """How one share of a spread task has fared in its latest try."""

    number: int
    state: State
    items: int
    done: int
    seconds: float


class Report(msgspec.Struct, kw_only=True, omit_defaults=True):
    version: int
    name: str
    ti_id: str
    try_number: int
    state: State
    started_at: float
    updated_at: float
    """Both in seconds since 1970."""
    idle_seconds: float = 0.0
    """Where shares are added up, the time between those two in which none was running."""
    start: int
    stop: int
    own: Packed | None = None
    """For a share, which of the indexes from ``start`` to ``stop`` are its own, if not all."""
    share: int | None = None
    """Its number."""
    total: int
    is_total_known: bool = True
    """If not, ``stop`` and ``total`` say how much of the input has been read so far."""
    concurrency: int
    """For an adaptive task, the ceiling."""
    batch_size: int | None = None
    policy: str
    counts: Counts
    map: ItemMap
    timeline: Timeline
    latency: list[int]
    """Count ``n`` is of the items that took up to 10^(n/10 - 6) seconds, and more than count ``n - 1`` allows."""
    slowest: list[TimedItem]
    longest_running: list[RunningItem] = []
    unfinished: list[UnfinishedItem] = []
    """Of the items that have been read and have no outcome, 500 or 40 KB; first those that wait for a retry."""
    causes: list[Cause]
    """20, and then "Other causes". One line of code makes at most nine, and quoted words add up to ten more."""
    failures: list[Failure]
    """The first 1,000 or 150 KB, and beyond that the first three of each cause. Shares add up to 5,000."""
    failed_bitmap: bytes
    """See `failed_bits`. In a live report, past 32 KB compressed, it covers the first 256,000 items."""
    cut: list[str]
    """Which of ``failures``, ``causes`` and ``failed_bitmap`` are incomplete."""
    not_kept: str | None = None
    """Why outcomes that were stored run again."""
    is_incremental: bool = False
    earlier_run: str | None = None
    """The Dag run whose outcomes an incremental task started from."""
    removed: int | None = None
    """How many keys have left the input of an incremental task. It is known once the input is read to its end."""
    error: str | None = None
    """Why the try failed or was stopped, if that is no item's doing."""
    storing: str | None = None
    """How far the storing of results has got, while the task waits for that."""
    steps: list[StepCounts] = []
    """Those of a group, whose ``concurrency`` is the number of items in flight."""
    waits: list[Wait] = []
    """What keeps calls from starting now; once the try has ended, only what ``stop_after`` has stopped."""
    shares: list[ShareTime] = []
    """Where shares are added up, those that have reported."""
    most_searched: int = 64_000
    """How much of a stored value the try has searched for secrets. A longer one is not shown."""

    @property
    def size(self) -> int:
        return self.stop - self.start if self.own is None else self.own.count

    @property
    def indexes(self) -> range | Selection:
        """Those of its items. The shares of a spread task have theirs in between each other's."""
        return selected(self.start, self.stop, self.own)

    @property
    def without_outcome(self) -> int:
        """How many items have none, not even an unchecked one. A source has yet to give the items of those."""
        return self.size - self.counts.done - self.counts.unchecked * self.is_total_known

    @property
    def seconds(self) -> float:
        return self.updated_at - self.started_at - self.idle_seconds

    def failed_bits(self) -> bytes:
        """Return the bitmap unpacked: bit ``n % 8`` of byte ``n // 8`` is set if index ``start + n`` failed."""
        return zlib.decompressobj().decompress(self.failed_bitmap, (self.stop - self.start) // 8 + 1)

    def failed_indexes(self, first: int = 0) -> Iterator[int]:
        for match in re.compile(rb"[^\0]").finditer(self.failed_bits(), max(0, first - self.start) // 8):
            byte, base = match[0][0], self.start + 8 * match.start()
            yield from (base + bit for bit in range(8) if byte >> bit & 1 and base + bit >= first)


class Absence(msgspec.Struct, omit_defaults=True):
    """Why a try has ended without a report: its input or its share was empty, or it did not get as far as its items."""

    ti_id: str
    reason: Literal["empty", "early"]
    error: str | None = None


def encode(report: Report) -> Any:
    """Return the report as JSON's own types."""
    return msgspec.json.decode(msgspec.json.encode(report))  # A tuple is no JSON to Airflow.


def decode(value: Any, *further_pieces: Any) -> Report:
    version = value.get("version") if isinstance(value, dict) else None
    if isinstance(version, int) and version not in READABLE_VERSIONS:
        raise UnreadableReport(
            f"The report has format version {version}, and this airflow-taskiter reads {VERSION}; upgrade it."
        )
    try:
        report = msgspec.convert(packing.unpack([value, *further_pieces]), Report)
        report.failed_bits()
    except (ValueError, msgspec.ValidationError, zlib.error) as error:
        raise UnreadableReport(f"The stored report is damaged: {error}") from None
    return report
