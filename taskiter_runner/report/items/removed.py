"""The keys that have left the input of an incremental task. For a spread task, the collector has them."""

from __future__ import annotations

from functools import partial

import msgspec

from taskiter_runner.report.accounts import StoredEntries
from taskiter_runner.report.items.listing import SEGMENTS_AT_ONCE, Found
from taskiter_runner.report.items.row import row_of
from taskiter_runner.report.items.search import Search
from taskiter_runner.report.rest import ENDED, Rest
from taskiter_runner.report.tries import TaskTry
from taskiter_runner.storage.keys import REMOVALS_KEY
from taskiter_runner.storage.results.entries import Entries
from taskiter_runner.storage.results.format import Removals, ResultUnavailable


async def removals_in(rest: Rest, found: TaskTry) -> Removals | None:
    """None until the present try has ended, and for an earlier one. Raises `ResultUnavailable`."""
    if found.own is None or found.is_earlier or (instance := found.own.instance)["state"] not in ENDED:
        return None
    try:
        whole = await (xcoms := rest.xcoms(instance)).completed(await xcoms.last(REMOVALS_KEY))
        removals = whole and msgspec.convert(whole, Removals)
    except ValueError as error:
        raise ResultUnavailable(f"the removed keys are damaged or can't be read: {error}") from None
    return removals if removals and removals.try_number == instance["try_number"] else None


async def find_removed(rest: Rest, found: TaskTry, search: Search, start: int | None, limit: int) -> Found:
    """As `Listing.find` with counting. A row's index is only its position among them."""
    if found.own is None or (removals := await removals_in(rest, found)) is None:
        return Found()
    stored = StoredEntries(rest, found.own.instance, removals.removed)
    return await stored.read(partial(_some, search, range(start or 0, removals.removed.items), limit))


def _some(search: Search, positions: range, limit: int, entries: Entries) -> Found:
    stretch = entries.reach(positions, "success", SEGMENTS_AT_ONCE)
    found = Found(next=stretch.stop if stretch.stop < positions.stop else None)
    for entry in filter(search.has_words, entries.between(stretch, "success", search.may_match)):
        found.matches += 1
        if search.is_key_of(entry) or len(found.rows) < limit:
            row = msgspec.structs.replace(row_of(entry), state="removed", attempts=None, seconds=None)
            (found.first if search.is_key_of(entry) else found.rows).append(row)
        elif found.more is None:
            found.more = entry.index
    return found
