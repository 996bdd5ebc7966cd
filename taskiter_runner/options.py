"""The package's Airflow options: one description each, read through Airflow's own configuration."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

ALL: list[Option[object]] = []


class Option(Generic[T]):
    """An Airflow option. Calling it reads the value in force."""

    def __init__(self, section: str, key: str, default: str, parse: Callable[[str], T], description: str) -> None:
        self.section = section
        self.key = key
        self.default = default
        self.description = description
        self._parse = parse
        ALL.append(self)  # type: ignore[arg-type]

    def __str__(self) -> str:
        return f"[{self.section}] {self.key}"

    def __call__(self) -> T:
        from airflow.configuration import conf

        text = str(conf.get(self.section, self.key, fallback=self.default)).strip() or self.default
        try:
            return self._parse(text.lower())
        except ValueError as error:
            raise ValueError(f"{self} is {text!r}, but must be {error}; the default is {self.default}") from None


def _boolean(text: str) -> bool:
    if text in ("true", "t", "1", "yes", "on"):
        return True
    if text in ("false", "f", "0", "no", "off"):
        return False
    raise ValueError("True or False")


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ValueError("a whole number, 1 or more")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise ValueError("a number of seconds, 0 or more")


def _channel(text: str) -> str:
    if text not in ("iterated", "all"):
        raise ValueError("iterated or all")
    return text


enabled = Option("taskiter", "enabled", "True", _boolean, "False leaves Airflow unpatched, and .iterate() unavailable.")
channel = Option(
    "taskiter",
    "channel",
    "iterated",
    _channel,
    "Which tasks use the concurrent channel and supervisor: iterated ones, or all.",
)
checkpoint_seconds = Option(
    "taskiter",
    "checkpoint_seconds",
    "2",
    _seconds,
    "How often finished items are stored. A hard kill repeats at most this much finished work.",
)
lookup_cache_seconds = Option(
    "taskiter",
    "lookup_cache_seconds",
    "5",
    _seconds,
    "How long the items of an iterated task share a connection or variable lookup. 0 turns the sharing off.",
)
kill_grace_seconds = Option(
    "taskiter",
    "kill_grace_seconds",
    "3",
    _seconds,
    "How long a killed or timed-out iterated task may take to call on_kill(), store finished work and end.",
)
xcom_sequence_chunk_size = Option(
    "core",
    "xcom_sequence_chunk_size",
    "32",
    _count,
    "The most values of a mapped upstream that one request fetches. Large values are fetched fewer at a time.",
)
