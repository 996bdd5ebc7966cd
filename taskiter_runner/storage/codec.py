"""One value as one line of ASCII JSON, in the form that Airflow's serde gives it."""

from __future__ import annotations

import json
from typing import Any

from airflow.sdk import serde

_to_json = json.JSONEncoder(separators=(",", ":")).encode
_from_json = json.JSONDecoder().raw_decode
_SCALARS = frozenset({int, str, float, bool, type(None)})


def encode(value: Any) -> str:
    """Raises if serde can't serialize the value. The text holds no tab and no line break."""
    if type(value) is int:
        return str(value)
    if value is None:
        return "null"
    return _to_json(value if _is_plain(value) else serde.serialize(value))


def decode(text: str) -> Any:
    if len(text) < 20 and text.isdecimal():
        return int(text)
    value = _from_json(text)[0]
    return serde.deserialize(value) if needs_serde(text) else value


def unescaped_size(text: str) -> int:
    """Return how many bytes the text would take in UTF-8. In it, a character that is not ASCII takes 6 or 12."""
    if "\\u" not in text:
        return len(text)
    return len(json.dumps(_from_json(text)[0], ensure_ascii=False, separators=(",", ":")).encode(errors="replace"))


def needs_serde(text: str) -> bool:
    """Say whether the text may hold more than JSON's own types. All of serde's marks start with two underscores."""
    return '"__' in text


def _is_plain(value: Any) -> bool:
    """Say whether serde would return the value as it is. It takes ten times as long to find out."""
    kind = type(value)
    if kind is dict:
        for key, member in value.items():
            if type(key) is not str or key.startswith("__") or not (type(member) in _SCALARS or _is_plain(member)):
                return False
        return True
    if kind is list:
        return _SCALARS.issuperset(map(type, value)) or all(map(_is_plain, value))
    return kind in _SCALARS
