"""
Rows as they may be stored. A task learns secrets while it runs, so rows may have to be masked more than once.

A value is the user's XCom, and stays as it is. Its row says that it holds a secret, so that it is not shown.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

from msgspec.structs import replace

from taskiter_runner.core.keys import is_policy_key
from taskiter_runner.core.outcome import Fault
from taskiter_runner.core.outcome_block import INPUT_IS_MASKED, VALUE_HAS_SECRET, OutcomeBlock
from taskiter_runner.sdk.masking import holds_a_secret, masked_key, without_secrets

MOST_SHOWN_BYTES = 64_000
"""A value or an input that takes more in UTF-8 is not shown to people."""
MOST_SEARCHED = 3 * MOST_SHOWN_BYTES
"""So much of a stored value is searched for secrets. An escape takes up to three times its character's bytes."""

_TEXTS_OF_A_FAULT = ("message", "where", "frames", "long_message")
_ESCAPES = re.compile(r'(?:\\u[0-9a-f]{4}|\\["\\bfnrt])+')


def masked_block(block: OutcomeBlock) -> OutcomeBlock:
    """Return a masked copy; or if there is nothing to mask, the block itself."""
    masked = replace(block, flags=block.flags.copy())
    if _positions_with_secret(block.previews):
        masked.previews = list(map(_masked, block.previews))
        masked.fingerprints = [*block.all_fingerprints()] if block.states else []
    if _positions_with_secret(block.labels):
        masked.labels = list(map(_masked, block.labels))
    if _positions_with_secret(block.reasons):
        masked.reasons = list(map(_masked, block.reasons))
    if _positions_with_secret([key if is_policy_key(key) else None for key in block.keys]):
        masked.keys = [masked_key(key) if is_policy_key(key) else key for key in block.keys]
    faults = list(filter(None, block.faults))
    if holds_a_secret("\n".join({getattr(each, name) or "" for each in faults for name in _TEXTS_OF_A_FAULT})):
        masked.faults = [each and _masked_fault(each) for each in block.faults]
    if holds_a_secret("\n".join(row.error for steps in filter(None, block.steps) for row in steps if row.error)):
        masked.steps = [
            steps and tuple(replace(row, error=_masked(row.error)) for row in steps) for steps in block.steps
        ]
    values = block.values
    if max(map(len, filter(None, values)), default=0) > MOST_SHOWN_BYTES:
        values = [text and text[: MOST_SEARCHED if "\\u" in text else MOST_SHOWN_BYTES] for text in values]
    for position in _positions_with_secret(values, _shows_a_secret):
        masked.flag(position, VALUE_HAS_SECRET)
    if positions := _positions_with_secret(block.inputs, _shows_a_secret):
        masked.inputs = block.inputs.copy()
    for position in positions:
        whole = json.loads(block.inputs[position] or "")
        if (hidden := {name: _masked(value) for name, value in whole.items()}) != whole:
            masked.inputs[position] = json.dumps(hidden, separators=(",", ":"))
            masked.flag(position, INPUT_IS_MASKED)
    return block if masked == block else masked


def _positions_with_secret(texts: Sequence[str | None], has_one: Callable[[str], bool] = holds_a_secret) -> list[int]:
    if not has_one("\n".join(filter(None, texts))):
        return []
    return [position for position, text in enumerate(texts) if text and has_one(text)]


def _masked_fault(fault: Fault) -> Fault:
    return replace(fault, **{name: _masked(getattr(fault, name)) for name in _TEXTS_OF_A_FAULT})


def _masked(value: Any) -> Any:
    if isinstance(value, dict):
        return {_masked(name): _masked(member) for name, member in value.items()}
    if isinstance(value, list):
        return list(map(_masked, value))
    return without_secrets(str(value)) if value is not None and holds_a_secret(str(value)) else value


def _shows_a_secret(text: str) -> bool:
    """For JSON."""
    return holds_a_secret(_ESCAPES.sub(lambda match: json.loads(f'"{match[0]}"'), text) if "\\" in text else text)
