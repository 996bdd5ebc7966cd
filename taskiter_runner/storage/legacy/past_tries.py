"""Earlier tries of version 1. Release 0.1.0 kept only the last try's report, under the report's own key."""

from __future__ import annotations

from typing import Any

from taskiter_runner.core.outcome_block import FAILED, OutcomeBlock
from taskiter_runner.storage.keys import REPORT_KEY
from taskiter_runner.storage.legacy import rows

KEY = REPORT_KEY


def is_one(whole: Any) -> bool:
    return isinstance(whole, dict) and (whole.get("version") == 1 or "counts" in whole)


def past_try(whole: dict[str, Any]) -> tuple[int, Any, OutcomeBlock]:
    """Return its number, its report and its failures, of which each line is an index, a space and a note."""
    report, failures = (whole["report"], whole.get("failures", "")) if "report" in whole else (whole, "")
    lines = (line.partition(" ") for line in failures.splitlines())
    block = rows.block_of(rows.record(int(index), FAILED, "0", note) for index, _, note in lines)
    return whole.get("try_number", 0), report, block
