"""The default width of a run."""

from __future__ import annotations


def usable_cpus() -> int:
    """Return how many CPUs this process may use, by its affinity and its container's quota."""
    import loky  # Only when no width is given: it takes 20 ms to import.

    return int(loky.cpu_count())
