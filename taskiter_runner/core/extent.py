"""`Extent`: which indexes one task instance runs, as far as that is known."""

from __future__ import annotations

from collections.abc import Iterator

from taskiter_runner.core.item import Item

MOST_ITEMS = 10_000_000


class Extent:
    """
    Any thread may read it. If the input's length is not known, the thread that reads the input extends it.

    :param total: The length of the whole input, or None.
    :param window: The indexes to run, if not all.
    """

    def __init__(self, total: int | None, window: range | None = None) -> None:
        self.is_known = total is not None
        self.total = total or 0
        """The whole input's length, or how much of it has been read."""
        self.possible = range(MOST_ITEMS + 1 if total is None else total) if window is None else window
        """The indexes that may turn out to be in it."""

    @property
    def indexes(self) -> range:
        """Those that are known so far."""
        return range(self.possible.start, min(self.possible.stop, self.total))

    @property
    def most(self) -> int:
        """The greatest length that the whole input may turn out to have."""
        return self.total if self.is_known else MOST_ITEMS

    def measured(self, items: Iterator[Item]) -> Iterator[Item]:
        """Pass the items on. Each is inside the extent before anyone else sees it."""
        return items if self.is_known else self._counted(items)

    def _counted(self, items: Iterator[Item]) -> Iterator[Item]:
        for item in items:
            self.total = checked_total(item.index + 1)
            yield item
        self.is_known = True


def checked_total(total: int) -> int:
    if total > MOST_ITEMS:
        raise ValueError(f"the input has {total:,} items, and the limit is {MOST_ITEMS:,}; make each item a batch")
    return total
