"""How a case says what it expects, and of which sides."""

from __future__ import annotations

from typing import NamedTuple


class Failure(Exception):
    """A case saw something other than it should."""


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failure(otherwise)


def expect_equal(found: object, expected: object, what: str) -> None:
    expect(found == expected, f"{what} is {found!r:.80}, not {expected!r:.80}")


class Pairing(NamedTuple):
    """Which sides are patched."""

    runner: bool
    supervisor: bool

    def __str__(self) -> str:
        return ", ".join(f"{'patched' if on else 'stock'} {side}" for side, on in self._asdict().items())


STOCK = Pairing(runner=False, supervisor=False)
RUNNER = Pairing(runner=True, supervisor=False)
SUPERVISOR = Pairing(runner=False, supervisor=True)
PATCHED = Pairing(runner=True, supervisor=True)
PAIRINGS = (STOCK, RUNNER, SUPERVISOR, PATCHED)

# Who must pass a case.
EVERY_PAIRING = frozenset(PAIRINGS)
WITH_RUNNER = frozenset({RUNNER, PATCHED})
WITH_SUPERVISOR = frozenset({SUPERVISOR, PATCHED})
WITH_EITHER = WITH_RUNNER | WITH_SUPERVISOR
WITH_BOTH = frozenset({PATCHED})
