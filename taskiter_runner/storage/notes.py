"""`Note`: all that is stored about an item but for its values. The command and the tab read it without Airflow."""

from __future__ import annotations

import json
from collections.abc import Sequence

import msgspec

from taskiter_runner.core.item import Key
from taskiter_runner.core.outcome import Fault

MOST_SHOWN_BYTES = 64_000
"""A longer value or input is not shown to people, and so is not searched for secrets."""


class Note(msgspec.Struct, array_like=True, gc=False):
    """Format versions 1 and 2 have none, which reads as one that knows nothing."""

    try_number: int | None = None
    attempts: int | None = None
    microseconds: int | None = None
    preview: str | None = None
    key: Key | None = None
    label: str | None = None
    fault: Fault | None = None
    secret_in: list[str] | None = None
    """Has ``value`` if that holds a secret, which only the task can tell. From release 0.2.0, also ``input``."""
    ran_at: int | None = None
    """The index that it had in that try, if it has moved since. The try's log knows it by that."""
    call: tuple[int, int] | None = None
    """If its batch's call pushed XComs or has callbacks: the index of the item that holds those, and its size."""
    owes: list[str] | None = None
    """What had yet to happen when this was written: its ``callback``, or the ``flush`` of a resource that it used."""
    input_is_masked: bool | None = None

    @property
    def seconds(self) -> float | None:
        return None if self.microseconds is None else self.microseconds / 1e6


_encode_lines = msgspec.json.Encoder().encode_lines
_decode = msgspec.json.Decoder(Note).decode


def encode(notes: Sequence[Note]) -> list[str]:
    """Return each as ASCII JSON, without the empty fields at its end."""
    text = _encode_lines(notes).decode()
    for count in (6, 4, 2, 1):  # Most have six, and then the rest find nothing.
        text = text.replace(",null" * count + "]\n", "]\n")
    lines = text.split("\n")[:-1]
    return lines if text.isascii() else [json.dumps(json.loads(line), separators=(",", ":")) for line in lines]


def moved_from(index: int, text: str) -> str:
    """Return the note of an item that no longer has this index."""
    note = decode(text)
    note.ran_at = index if note.ran_at is None else note.ran_at
    return encode([note])[0]


def decode(text: str) -> Note:
    return _decode(text) if text else Note()
