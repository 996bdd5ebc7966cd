"""
Which indexes fall to a share. Each share works that out alone, and the collector checks that they agree.

- An item with a key goes by that, so it stays in its share wherever it stands in the input.
- The others are dealt out in short runs, so that slow items which stand together are shared.
"""

from __future__ import annotations

import string
from collections.abc import Callable, Iterator

from taskiter_runner.core.extent import Selection
from taskiter_runner.core.keys import digest_of, identity_of, is_policy_key
from taskiter_runner.core.policy import label_fields
from taskiter_runner.inputs.items import Items

_FEWEST_ROUNDS = 128
_LONGEST_RUN = 1024
_CHECKED_EVERY = 1024


def in_runs(number: int, across: int, total: int) -> Selection:
    """Each round has a run for every share, and begins with another, or slow items that recur would meet in one."""
    run = min(_LONGEST_RUN, 1 << max(0, (total // (across * _FEWEST_ROUNDS)).bit_length() - 1))
    mask = bytearray(total)
    for count, first in enumerate(range(0, total, across * run)):
        turn = int(digest_of(str(count)), 16) if count else 0
        start = min(total, first + (number + turn) % across * run)
        mask[start : start + run] = b"\1" * min(run, total - start)
    return Selection(bytes(mask))


def dealt(number: int, across: int, items: Items, key: str | None, check_stop: Callable[[], None]) -> Selection:
    """With ``key`` it reads the whole input. An item whose key can't be made goes by its index."""
    assert items.total is not None
    by_index = in_runs(number, across, items.total)
    if key is not None:
        digests = _of_own_keys(items, key)
    elif items.origin is not None and items.total and is_policy_key(items.origin(0)[0]):
        inherited = (items.origin(index)[0] for index in range(items.total))
        digests = (identity_of(each) if is_policy_key(each) else None for each in inherited)
    else:
        return by_index
    mask = bytearray(by_index.mask)
    for index, digest in enumerate(digests):
        if digest is not None:
            mask[index] = int(digest, 16) % across == number
        if not index % _CHECKED_EVERY:
            check_stop()
    return Selection(bytes(mask))


def window(number: int, across: int, total: int) -> range:
    """Return the indexes that releases up to 0.2.0 gave a share. Sizes differ by at most one, the larger first."""
    size, larger = divmod(total, max(across, 1))
    start, stop = (min(total, each * size + min(each, larger)) for each in (number, number + 1))
    return range(start, stop)


def _of_own_keys(items: Items, key: str) -> Iterator[str | None]:
    """Partial arguments are the same for all, so they are left out."""
    parts = (part[1:] for part in string.Formatter().parse(key) if part[1] is not None)
    fields = ["{" + f"{name}{f'!{how}' if how else ''}:{spec}" + "}" for name, spec, how in parts]
    named = [(label_fields(field)[0], field) for field in fields]
    for arguments, _, error in items.read(range(items.total or 0)):
        try:
            texts = [] if error else [field.format_map(arguments) for name, field in named if name in arguments]
        except Exception:
            texts = []
        yield digest_of("\0".join(texts)) if texts else None
