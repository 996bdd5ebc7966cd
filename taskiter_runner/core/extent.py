"""`Extent`: which indexes one task instance runs, as far as that is known."""

from __future__ import annotations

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

    def reach(self, total: int, *, is_end: bool = False) -> None:
        """So much of the input has been read. Call it before anyone else sees those items."""
        if not self.is_known:
            self.total, self.is_known = checked_total(total), is_end


def checked_total(total: int) -> int:
    if total > MOST_ITEMS:
        raise ValueError(f"the input has {total:,} items, and the limit is {MOST_ITEMS:,}; make each item a batch")
    return total
