"""The plot of items per second."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks.rows import Row


def draw(rows: Sequence[Row], file: Path) -> None:
    """Draw the rows' rates as bars, in the format that the file's suffix names."""
    rates = {label.replace("`", ""): rate for row in rows for label, rate in row.rates.items()}
    labels = sorted(rates, key=rates.__getitem__)
    figure = Figure(figsize=(8, 1.1 + 0.4 * len(labels)), layout="constrained")
    axes = figure.subplots()
    colours = ["#017cee" if ".iterate()" in label else "#a8b1bd" for label in labels]
    bars = axes.barh(labels, [rates[label] for label in labels], color=colours, height=0.65)
    axes.bar_label(bars, fmt=lambda rate: f"{rate:,.0f}" if rate >= 100 else f"{rate:.1f}", padding=4)
    axes.set(xscale="log", xlim=(1, 5 * max(rates.values(), default=1)))
    axes.set_xlabel("No-op items per second of task time, results stored (log scale)")
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "taskiter"}):
        figure.savefig(file, dpi=160)
