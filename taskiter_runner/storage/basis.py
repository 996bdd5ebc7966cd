"""`Basis`: what stored outcomes rest on, beside each item's own input. A checkpoint and an account both hold it."""

from __future__ import annotations

from hashlib import blake2b

import msgspec

_MOST_NAMED = 100


class Basis(msgspec.Struct, frozen=True):
    shared: dict[str, str] = {}
    """Digests of the partial arguments, the params and the revision, by what a message calls each."""
    upstreams: dict[str, str] | None = None
    """The same for what only a clear looks at: the upstream tasks' runs, and a source's arguments. None if unknown."""
    key: str | None = None
    """For a task over a source, its ``ItemPolicy.key``."""
    began: int = 1
    """The first try of the round in which the checkpoint began, or the last that took over a rerun."""
    since: int = 1
    """The first try after the last clear that was no rerun."""
    renewed: int = 0
    """The last try that took back every outcome, though it went on with the checkpoint."""


def upstream_name(task_id: str) -> str:
    """Return its name among a basis's `upstreams`."""
    return f"the upstream task {task_id} has run again"


def bounded(digests: dict[str, str], others: str) -> dict[str, str]:
    """Return the digests with all but the first few joined into one, under the name ``others``."""
    ordered = sorted(digests.items())
    if rest := ordered[_MOST_NAMED:]:
        ordered[_MOST_NAMED:] = [(others, blake2b(repr(rest).encode(), digest_size=6).hexdigest())]
    return dict(ordered)
