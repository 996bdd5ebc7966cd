"""
Results, accounts and shares' summaries of versions 1 to 3, whose columns were pages of lines.

Each page becomes a link that says in ``legacy`` what its lines are. Versions 1 and 2 have no notes: they know only
their values and their failures, and the other items were skipped.
"""

from __future__ import annotations

import json
from typing import Any

from taskiter_runner.core.outcome_block import CODES, FAILED, SUCCESS, OutcomeBlock
from taskiter_runner.storage.keys import HANDLE_MARK
from taskiter_runner.storage.legacy import rows

VERSIONS = (1, 2, 3)

_RETURN_KEY = "return_value"


def upgraded_handle(handle: dict[str, Any]) -> dict[str, Any]:
    if (notes := handle.get("notes")) is None:
        records = {
            "success": _links(handle["parts"], "successes"),
            "failed": _links(handle.get("failures"), "failures"),
        }
    else:
        records = {state: _links(parts, state) for state, parts in notes.items()}
    return {
        **handle,
        "values": _links(handle["parts"], "values"),
        "records": records,
        "inputs": {state: _links(parts, "inputs") for state, parts in handle.get("inputs", {}).items()},
        "rest": "skipped" if notes is None else "unfinished",
    }


def upgraded_account(account: dict[str, Any]) -> dict[str, Any]:
    return {**account, "result": upgraded_handle(account["result"]), "pushed": _by_key(account["pushed"])}


def upgraded_summary(summary: dict[str, Any]) -> dict[str, Any]:
    pushed = dict(summary["parts"])
    address = {HANDLE_MARK: summary["version"], "dag_id": "", "run_id": "", "task_id": "", "items": summary["total"]}
    result = upgraded_handle({**summary, **address, "parts": pushed.pop(_RETURN_KEY, [])})
    return {**summary, "result": result, "pushed": _by_key(pushed)}


def block_of(kind: str, name: str, page: dict[str, Any]) -> OutcomeBlock:
    if page["version"] not in VERSIONS or page["name"] != name:
        raise LookupError("it is from another run of that task")
    indexes = [index for first, count in page["runs"] for index in range(first, first + count)]
    if len(lines := page["values"].split("\n")) != len(indexes):
        raise LookupError("it is damaged")
    if kind in ("values", "inputs"):
        return OutcomeBlock(indexes, **{kind: lines})
    return rows.block_of(_record(kind, index, line) for index, line in zip(indexes, lines, strict=True))


def _record(kind: str, index: int, line: str) -> dict[str, Any]:
    if kind == "successes":
        return rows.record(index, SUCCESS, "0", "")
    if kind == "failures":
        label, error = json.loads(line)
        return rows.record(index, FAILED, "0", "") | {"labels": label, "faults": error.partition(": ")[::2]}
    fingerprint, _, rest = line.partition(" ")
    note, _, assets = rest.partition("\t")
    return rows.record(index, CODES[kind], fingerprint, note) | {"assets": assets or None}  # type: ignore[index]


def _by_key(pushed: dict[str, Any]) -> dict[str, Any]:
    return {key: _links(parts, "values") for key, parts in pushed.items()}


def _links(parts: list[dict[str, Any]] | None, kind: str) -> list[dict[str, Any]]:
    return [
        {
            "task_id": part["task_id"],
            "name": f"{part['name']}.{number}",
            "count": count,
            "first": part["firsts"][number] if part.get("firsts") else None,
            "inline": part["inline"][number] if part.get("inline") else None,
            "legacy": kind,
        }
        for part in parts or ()
        for number, count in enumerate(part["counts"])
    ]
