import json
from typing import Any, NamedTuple

import pytest


class Entry(NamedTuple):
    what: str
    value: Any
    try_number: int
    where: str
    """The process and the thread."""


@pytest.fixture
def book():
    """``book(run, task, *whats)`` is what a task has written through dags/logbook.py, oldest first."""

    def read(run, task, *whats):
        file = run.stack.home / f"{run.dag_id}-{run.run_id}-{task}.log"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return [entry for line in lines if (entry := Entry(*json.loads(line))).what in whats]

    return read
