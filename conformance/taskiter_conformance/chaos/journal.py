"""What the items of one try say they did, in a file that Airflow knows nothing of."""

from __future__ import annotations

import json
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from taskiter_conformance.chaos.plan import WORK
from taskiter_conformance.stack.notes import Notes

executions_in = re.compile(r"\d+-[0-9a-f]{12}-\w+").findall
"""The name of an execution has its try, a random part and its step."""


class Entry(NamedTuple):
    at: float
    """On the monotonic clock, which all processes share."""
    pid: int
    event: str
    item: int
    """Its number, or -1."""
    detail: str
    step: str = WORK


def step_of(execution: str) -> str:
    return execution.rpartition("-")[2]


def note(folder: Path, event: str, item: int = -1, detail: str = "", step: str = WORK) -> None:
    with (folder / "journal").open("ab", buffering=0) as file:
        file.write(f"{json.dumps([time.monotonic(), os.getpid(), event, item, detail, step])}\n".encode())


class Journal:
    """Any thread may read it."""

    def __init__(self, folder: Path) -> None:
        self._notes = Notes(folder / "journal")

    def __call__(self, event: str, step: str | None = WORK) -> list[Entry]:
        """:param step: None for all."""
        return [Entry(*line) for line in self._notes.read() if line[2] == event and step in (None, line[5])]

    def items(self, event: str, step: str = WORK) -> set[int]:
        return {entry.item for entry in self(event, step)}
