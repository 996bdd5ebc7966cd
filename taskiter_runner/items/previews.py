"""What a record holds of its item's arguments: a preview for people, and the input itself."""

from __future__ import annotations

import datetime
import decimal
import enum
import json
import os
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from taskiter_runner.core.fingerprint import SCALARS
from taskiter_runner.sdk.isolation import is_data, members
from taskiter_runner.sdk.masking import describe, holds_a_secret, is_sensitive, masked, without_secrets
from taskiter_runner.storage import codec

PREVIEW_LENGTH = 100
MOST_INPUT_BYTES = 64_000
"""For one argument."""

_HIDDEN = "'***'"
_PLAIN = SCALARS - {bytes} | {dict, list, tuple}
_PLAIN_DEPTH, _PLAIN_PARTS = 3, 40
_SHOWN_AS_TEXT = (datetime.date, datetime.time, datetime.timedelta, decimal.Decimal, uuid.UUID, enum.Enum, os.PathLike)


def previews(all_arguments: Sequence[dict[str, Any]]) -> list[str]:
    """Return the masked beginning of each, much as Python writes it."""
    if _are_plain(all_arguments):
        with suppress(ValueError):  # An int has too many digits.
            texts = list(map(repr, all_arguments))
            if not holds_a_secret("\n".join(texts)):
                return texts if max(map(len, texts), default=0) <= PREVIEW_LENGTH else list(map(_cut, texts))
    return list(map(preview, all_arguments))


def of_flat(texts: dict[str, list[str]]) -> list[Any]:
    """
    Return the same from each argument's ``ascii()`` texts, or nothing if that takes more than joining them.

    A secret would stand in these whole and as it is, and so is masked with the rest of the row.
    """
    if any(is_sensitive(name) or not name.isidentifier() for name in texts):
        return []
    template = "{" + ", ".join([f"{name!a}: %s" for name in texts]) + "}"
    shown = list(map(template.__mod__, zip(*texts.values(), strict=True)))
    return shown if max(map(len, shown)) <= PREVIEW_LENGTH and "\\" not in "".join(shown) else []


def preview(arguments: dict[str, Any]) -> str:
    """It reads no more of a large value than it shows."""
    text = ""
    try:
        for piece in _pieces(arguments):
            if len(text := text + piece) > PREVIEW_LENGTH:
                break
    except Exception:  # A value's own code has failed, or a thread is changing it.
        text += "…"
    return masked(_cut(text), PREVIEW_LENGTH)


def encoded_input(arguments: dict[str, Any]) -> str:
    return f"{{{','.join([f'{json.dumps(name)}:{_encoded(value)}' for name, value in arguments.items()])}}}"


def _are_plain(values: Sequence[Any]) -> bool:
    """Say whether they are small, made of scalars and built-in containers, and hold no name or text to hide."""
    dicts, most = values, _PLAIN_PARTS * len(values)
    lists: Sequence[Any] = []
    for _ in range(_PLAIN_DEPTH):
        if sum(map(len, dicts)) + sum(map(len, lists)) > most:
            return False
        names = set(chain.from_iterable(dicts))
        if not all(type(name) is str and not is_sensitive(name) and not holds_a_secret(name) for name in names):
            return False
        parts = [*chain.from_iterable(map(dict.values, dicts)), *chain.from_iterable(lists)]
        if not (kinds := set(map(type, parts))) <= _PLAIN:
            return False
        if str in kinds:  # Before they are quoted, which would change a secret with a backslash.
            texts = [part for part in parts if type(part) is str]
            if sum(map(len, texts)) > 25 * most or holds_a_secret("\n".join(texts)):
                return False
        if kinds <= SCALARS:
            return True
        dicts = [part for part in parts if type(part) is dict] if dict in kinds else []
        lists = [part for part in parts if type(part) is list or type(part) is tuple]
    return False


def _pieces(value: Any) -> Iterator[str]:
    kind: Any = type(value)
    if isinstance(value, str):
        yield repr(_beginning(value))
    elif kind in SCALARS:
        yield _beginning(repr(value))
    elif isinstance(value, _SHOWN_AS_TEXT):
        yield _beginning(str(value))
    elif isinstance(value, dict):
        yield from _enclosed("{", map(_pair, value.items()), "}")
    elif isinstance(value, list | tuple | set | frozenset) and not hasattr(value, "_asdict"):
        opening, closing = "[]" if isinstance(value, list) else "()" if isinstance(value, tuple) else "{}"
        yield from _enclosed(opening, map(_pieces, value), ",)" if closing == ")" and len(value) == 1 else closing)
    elif is_data(kind):
        fields = value._asdict() if hasattr(value, "_asdict") else getattr(value, "__dict__", {})
        yield from _enclosed(f"{kind.__name__}(", map(_pair, fields.items()), ")")
    else:  # Its own text may show a secret.
        yield f"<{kind.__name__}>"


def _pair(pair: tuple[Any, Any]) -> Iterator[str]:
    name, value = pair
    yield from _pieces(name)
    yield ": "
    yield from [_HIDDEN] if isinstance(name, str) and is_sensitive(name) else _pieces(value)


def _enclosed(opening: str, parts: Iterable[Iterator[str]], closing: str) -> Iterator[str]:
    yield opening
    for number, part in enumerate(parts):
        yield ", " if number else ""
        yield from part
    yield closing


def _beginning(text: str) -> str:
    return without_secrets(text)[:10_000]


def _cut(text: str) -> str:
    return text if len(text) <= PREVIEW_LENGTH else text[: PREVIEW_LENGTH - 1] + "…"


def _encoded(value: Any) -> str:
    try:
        if not _has_too_many_parts(value) and _is_small(text := codec.encode(value)):
            return text
        reason = f"it is larger than {MOST_INPUT_BYTES // 1000} KB"
    except Exception as error:
        reason = describe(error)
    return json.dumps(f"(not kept: {reason})")


def _is_small(text: str) -> bool:
    size = len(text)
    return size <= MOST_INPUT_BYTES or (size <= 3 * MOST_INPUT_BYTES and codec.unescaped_size(text) <= MOST_INPUT_BYTES)


def _has_too_many_parts(value: Any) -> bool:
    """Serializing would read a lazy upstream whole, and write a part as often as it occurs."""
    waiting, room = [value], MOST_INPUT_BYTES // 2
    while waiting and room >= 0:
        if type(part := waiting.pop()) not in SCALARS:
            parts = list(islice(members(part), room + 1))
            room -= len(parts) or (len(part) if isinstance(part, Sequence) else 0)
            waiting += parts
    return room < 0
