"""A measured figure beside its target, and the table of them."""

from __future__ import annotations

import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import eq, ge, le, lt

_COMPARISONS = {"≥": ge, "≤": le, "<": lt, "=": eq}
HEADINGS = ("Work", "Measured", "Rounds", "From")


class Median(float):
    """A figure that remembers each round's. Of two that took turns, the quotient remembers each round's quotient."""

    rounds: Sequence[float] = ()

    @classmethod
    def of(cls, rounds: Sequence[float], figure: float | None = None) -> Median:
        median = cls(statistics.median(rounds) if figure is None else figure)
        median.rounds = rounds
        return median

    def __truediv__(self, other: float) -> float:
        quotient = float(self) / other
        if not isinstance(other, Median):
            return quotient
        return Median.of([one / two for one, two in zip(self.rounds, other.rounds, strict=True)], quotient)


@dataclass(frozen=True)
class Row:
    work: str
    measured: float
    format: str
    """Writes the figure and its limits, such as ``{:.2f}x``."""
    source: str
    """The raw figures that this one comes from."""
    comparison: str = ""
    """One of ``≥ ≤ < =``, or empty for a figure without a target."""
    limit: float = 0
    rates: dict[str, float] = field(default_factory=dict)
    """Items per second by label, for the plot."""

    @property
    def target(self) -> str:
        return f"{self.comparison} {self.format.format(self.limit)}" if self.comparison else ""

    @property
    def verdict(self) -> str:
        if not self.comparison:
            return ""
        return "met" if _COMPARISONS[self.comparison](self.measured, self.limit) else "missed"

    @property
    def spread(self) -> str:
        rounds = self.measured.rounds if isinstance(self.measured, Median) else ()
        return " to ".join(map(self.format.format, (min(rounds), max(rounds)))) if len(rounds) > 1 else ""

    def cells(self) -> tuple[str, ...]:
        return self.work, self.format.format(self.measured), self.spread, self.source

    def __str__(self) -> str:
        against = f", target {self.target}: {self.verdict}" if self.comparison else ""
        spread = f" ({self.spread})" if self.spread else ""
        return f"{self.work}: {self.format.format(self.measured)}{spread}{against}\n    {self.source}"


def markdown(rows: Sequence[Row]) -> str:
    lines = [HEADINGS, ("---", "---:", "---:", "---"), *(row.cells() for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
