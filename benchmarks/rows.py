"""A measured figure beside its target, and the table of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from operator import eq, ge, le, lt

_COMPARISONS = {"≥": ge, "≤": le, "<": lt, "=": eq}
HEADINGS = ("Work", "Measured", "From")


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

    def cells(self) -> tuple[str, ...]:
        return self.work, self.format.format(self.measured), self.source

    def __str__(self) -> str:
        against = f", target {self.target}: {self.verdict}" if self.comparison else ""
        return f"{self.work}: {self.format.format(self.measured)}{against}\n    {self.source}"


def markdown(rows: Sequence[Row]) -> str:
    lines = [HEADINGS, ("---", "---:", "---"), *(row.cells() for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)
