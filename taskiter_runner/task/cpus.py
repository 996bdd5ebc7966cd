"""The default width of a run."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

_ROOT = Path("/")
_QUOTA_FILES = {"cgroup2": ("cpu.max",), "cgroup": ("cpu.cfs_quota_us", "cpu.cfs_period_us")}
"""Where versions 2 and 1 of cgroups keep a quota and its period."""


def usable_cpus() -> int:
    """Return how many CPUs this process may use, by its affinity and the quotas of its cgroup and of those above."""
    cpus = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):  # Not Linux.
        for folder, names in _cgroups():
            with suppress(OSError, ValueError):  # There is no such file, or the quota is "max".
                quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                cpus = min(cpus, math.ceil(quota / period)) if quota > 0 else cpus
    return cpus


def _cgroups() -> Iterator[tuple[Path, tuple[str, ...]]]:
    """Yield the folder of each cgroup that may limit this process's CPU time, with the names of its files."""
    own = {}
    for line in (_ROOT / "proc/self/cgroup").read_text(errors="replace").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in (_ROOT / "proc/self/mountinfo").read_text(errors="replace").splitlines():
        mount, _, file_system = line.partition(" - ")
        kind, *_, options = file_system.split(" ")
        if kind in own and (kind == "cgroup2" or "cpu" in options.split(",")):
            # A container is often shown only its own part of the tree.
            shown, at = (
                re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), each) for each in mount.split()[3:5]
            )
            is_inside = own[kind].is_relative_to(shown) and ".." not in own[kind].parts
            below = own[kind].relative_to(shown) if is_inside else PurePosixPath()
            yield from ((_ROOT / at.lstrip("/") / each, _QUOTA_FILES[kind]) for each in (below, *below.parents))
