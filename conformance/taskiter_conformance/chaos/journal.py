"""What the items of one try say they did, in a file that Airflow knows nothing of."""

from __future__ import annotations

import json
import os
import time
from pathlib import Path
from typing import NamedTuple

from taskiter_conformance.stack.notes import Notes


class Entry(NamedTuple):
    at: float
    """On the monotonic clock, which all processes share."""
    pid: int
    event: str
    item: int
    """Its number, or -1."""
    detail: str


def note(folder: Path, event: str, item: int = -1, detail: str = "") -> None:
    with (folder / "journal").open("ab", buffering=0) as file:
        file.write(f"{json.dumps([time.monotonic(), os.getpid(), event, item, detail])}\n".encode())


class Journal:
    """Any thread may read it."""

    def __init__(self, folder: Path) -> None:
        self._notes = Notes(folder / "journal")

    def __call__(self, event: str) -> list[Entry]:
        return [Entry(*line) for line in self._notes.read() if line[2] == event]

    def items(self, event: str) -> set[int]:
        return {entry.item for entry in self(event)}
