"""
A claim: the Variable in which one try of an incremental task says that it has begun, which keys it may have changed
in the world outside, and how it has ended.

Variables are all that Airflow keeps beyond a run's deletion or a clear, and they have no compare-and-set. So each try
writes only its own, each time under a new key, and writes the first before it lists those of the others. Of two tries
that begin together at least one then sees the other, and a write that lands late overwrites nothing.
"""

from __future__ import annotations

import logging
import struct
import zlib
from collections.abc import Iterable
from concurrent.futures import Future
from contextlib import suppress
from hashlib import blake2b
from itertools import islice
from typing import Any, Literal

import msgspec
from msgspec.structs import replace

from taskiter_runner.core.keys import identity_of
from taskiter_runner.sdk import other_runs
from taskiter_runner.sdk.background import in_background
from taskiter_runner.sdk.masking import describe

log = logging.getLogger("taskiter")

VERSION = 1
MOST_TOUCHED = 50_000
"""A try that changes more keys claims them all, which keeps their hashes below 300 KB."""
_MOST_ADDED_BYTES, _ADDED_AT_ONCE = 100_000, 500
_MOST_LISTINGS = 20


class Claim(msgspec.Struct, frozen=True, omit_defaults=True):
    version: int
    ti_id: str
    serial: int = 0
    run_id: str = ""
    task_id: str = ""
    """For a share, that of the shares."""
    map_index: int = -1
    try_number: int = 0
    began_at: float = 0
    state: Literal["running", "ended", "whole", "outdated"] = "running"
    """
    It is whole if each key that is not in its account has been reported as removed. It is outdated if its account holds
    outcomes from before another run's, which are of no use to a later run.
    """
    after: frozenset[str] = frozenset()
    """The names of the claims whose tries were over when this one began."""
    runs: bytes = b""
    """The hashes of the Dag runs in which the task had ended by then."""
    touched: bytes | None = b""
    """The hashes of the keys that it may have run or reported as removed. None stands for all."""
    added: tuple[bytes, ...] = ()
    """
    The keys among those that were new, as far as they fit, in compressed lists. If a kill or a clear leaves no row of
    one, it can still be reported as removed.
    """
    key: str = ""
    """The digest of the ``ItemPolicy.key`` that made them."""
    input: str | None = None
    """For a spread task, a digest of the input and of how it is cut. Shares with the same one have no key in common."""
    shares: frozenset[str] = frozenset()
    """For a collector, the names of the claims of the shares that it has joined."""
    has_unnamed: bool = False
    """Whether an item has failed before its key was known."""

    @property
    def name(self) -> str:
        return f"{self.ti_id}.{self.serial}"

    @property
    def instance(self) -> tuple[str, str, int]:
        return self.run_id, self.task_id, self.map_index

    def added_keys(self) -> list[str]:
        return [key for some in self.added for key in msgspec.json.decode(zlib.decompress(some), type=list[str])]


def hash_of_key(key: str) -> int:
    return int(identity_of(key)[:8], 16)


def hash_of_run(run_id: str) -> int:
    return int.from_bytes(blake2b(run_id.encode(), digest_size=4).digest())


def packed(hashes: Iterable[int]) -> bytes:
    return struct.pack(f"<{len(numbers := list(hashes))}I", *numbers)


def unpacked(data: bytes) -> set[int]:
    return set(struct.unpack_from(f"<{len(data) // 4}I", data))


class Claims:
    """Those of one task. One thread at a time may use it."""

    def __init__(self, dag_id: str, name: str, own: Claim) -> None:
        self.own = own
        self._prefix = f"taskiter.{blake2b(f'{dag_id} {name}'.encode(), digest_size=10).hexdigest()}."
        self._description = f"What the incremental task {name} of {dag_id} has run. Without it, its items run again."
        self._keys: dict[str, list[str]] = {}
        """By the id of a try, as last listed."""
        self._read: dict[str, Claim] = {}
        self._stored_key: str | None = None
        self._added: list[str] = []
        """For the next write."""
        self._deletions: list[Future[None]] = []

    def write(self, **changes: Any) -> None:
        self.own = claim = replace(self.own, serial=self.own.serial + 1, added=self._all_added(), **changes)
        try:
            other_runs.put_variable(key := self._prefix + claim.name, _encode(claim), self._description)
        except Exception as error:
            raise RuntimeError(
                f"an incremental task must note in a variable what it runs: {describe(error)}"
            ) from error
        outdated, self._stored_key = self._stored_key, key
        self._delete(filter(None, [outdated]))

    def add(self, keys: Iterable[str]) -> None:
        """Before they are touched: these are new. That alone is not worth a request."""
        self._added += islice(keys, MOST_TOUCHED - len(self._added))

    def touch(self, keys: Iterable[str] | None) -> None:
        """Before anything happens to these keys, or with None to any."""
        if (touched := self.own.touched) is not None:
            more = None if keys is None else touched + packed(map(hash_of_key, keys))
            if more != touched:
                self.write(touched=None if more is None or len(more) > 4 * MOST_TOUCHED else more)

    def others(self) -> list[Claim]:
        """Return the latest of each other try."""
        for _ in range(_MOST_LISTINGS):  # One that is listed may have been replaced by the time it is read.
            self._keys = {}
            for key in sorted(other_runs.variable_keys(self._prefix), key=lambda key: (len(key), key)):
                self._keys.setdefault(key.removeprefix(self._prefix).partition(".")[0], []).append(key)
            if self._stored_key and self.own.ti_id not in self._keys:
                raise RuntimeError(f"Airflow does not list the variable {self._stored_key}, which this task has set")
            latest = {ti_id: keys[-1] for ti_id, keys in self._keys.items() if ti_id != self.own.ti_id}
            reads = {key: in_background(other_runs.get_variable, key) for key in {*latest.values()} - {*self._read}}
            texts = {key: text for key, read in reads.items() if (text := read.result()) is not None}
            self._read |= {key: _decode(text, key.removeprefix(self._prefix)) for key, text in texts.items()}
            if len(texts) == len(reads):
                return [self._read[key] for key in latest.values()]
        raise RuntimeError(f"the variables whose keys begin with {self._prefix} are listed, but can't be read")

    def remove(self, claims: Iterable[Claim]) -> None:
        """Some of those that `others` has last returned. It never raises."""
        self._delete(key for claim in claims for key in self._keys[claim.ti_id])
        if errors := [error for deletion in self._deletions if (error := deletion.exception())]:
            log.warning("An outdated variable of this task is left for a later run to delete: %s", describe(errors[0]))
        self._deletions = []

    def _all_added(self) -> tuple[bytes, ...]:
        added, keys, self._added = self.own.added, self._added, []
        for start in range(0, len(keys), _ADDED_AT_ONCE):
            if sum(map(len, added)) < _MOST_ADDED_BYTES:
                added += (zlib.compress(msgspec.json.encode(keys[start : start + _ADDED_AT_ONCE])),)
        return added

    def _delete(self, keys: Iterable[str]) -> None:
        self._deletions += [in_background(other_runs.delete_variable, key) for key in keys]


def absorbed_by(wholes: Iterable[Claim]) -> set[str]:
    """Return the names of those that they stand for. A collector began after its shares, and is not one for them."""
    return {name for each in wholes for name in each.after - each.shares}


def later_than(dag_id: str, name: str, run_id: str, try_number: int) -> list[Claim]:
    """Return those of the tries in other runs that a try has not seen the end of, and for which no other stands."""
    found = [each for each in Claims(dag_id, name, Claim(VERSION, "")).others() if each.run_id]
    own = [each for each in found if (each.instance, each.try_number) == ((run_id, name, -1), try_number)]
    others = [each for each in found if each.run_id != run_id]
    if not (own or any(hash_of_run(run_id) in unpacked(each.runs) for each in others)):
        return []  # It was not a later run that removed its claim.
    later = [each for each in others if not any(each.name in claim.after for claim in own)]
    absorbed = absorbed_by(each for each in later if each.state == "whole")
    return [each for each in later if each.name not in absorbed]


def _encode(claim: Claim) -> str:
    return msgspec.json.encode(claim, order="deterministic").decode()


def _decode(text: str, name: str) -> Claim:
    """One that can't be read may have touched anything, in a run that nobody knows."""
    with suppress(ValueError, zlib.error):
        if (claim := msgspec.json.decode(text, type=Claim)).version == VERSION and claim.name == name:
            claim.added_keys()
            return claim
    return Claim(VERSION, name.partition(".")[0], state="whole", touched=None)
