import json

import pytest


@pytest.fixture
def notes():
    """``notes(run, task, what)`` is what the items of a task have noted through dags/kit.py, oldest first."""

    def read(run, task, what):
        file = run.stack.home / f"{run.dag_id}-{run.run_id}-{task}.notes"
        lines = file.read_text().split("\n")[:-1] if file.exists() else []
        return sorted((each for each in map(json.loads, lines) if each["what"] == what), key=lambda each: each["at"])

    return read
