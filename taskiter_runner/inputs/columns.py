"""
One input as a length and a way to get the value at a position.

``get`` raises `InputError` when the input as a whole can't be read. Any other exception belongs to that one position.
The SDK's own wrappers for map, zip and concat would take some of those for the end of the input.
"""

from __future__ import annotations

import os
import pickle
import tempfile
from array import array
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from inspect import isasyncgenfunction, isgeneratorfunction
from typing import Any, NamedTuple

from airflow.sdk.definitions.xcom_arg import ConcatXComArg, MapXComArg, PlainXComArg, ZipXComArg
from airflow.sdk.execution_time.lazy_sequence import LazyXComSequence

from taskiter_runner.core.ambient import turns
from taskiter_runner.core.extent import MOST_ITEMS
from taskiter_runner.core.keys import Origin
from taskiter_runner.inputs import upstreams
from taskiter_runner.inputs.calls import refuse_uncalled
from taskiter_runner.inputs.chunks import chunks_of
from taskiter_runner.inputs.snapshots import Snapshots
from taskiter_runner.sdk import xcoms
from taskiter_runner.sdk.isolation import own_copy
from taskiter_runner.sdk.xcom_args import is_arg_set, sequences_under
from taskiter_runner.storage.results.format import ResultUnavailable
from taskiter_runner.storage.results.iterable import XComIterable, refuse_gaps
from taskiter_runner.storage.results.opening import opened_from
from taskiter_runner.storage.results.sequence import StoredSequence, origins_in


class InputError(RuntimeError):
    pass


class Column(NamedTuple):
    length: int
    get: Callable[[int], Any]
    origin: Callable[[int], Origin] | None = None
    """For values that are the outcomes of items, unless a position says all about those."""


def refuse_generator(value: Any, what: str) -> None:
    refuse_uncalled(value)
    if isinstance(value, Iterator | AsyncIterator) or isgeneratorfunction(value) or isasyncgenfunction(value):
        raise TypeError(
            f"can't iterate over {what}, which is of type {type(value).__name__}, as a retry could not read it again; "
            "put @source on a generator function and pass a call of that, or pass a list"
        )


def check_iterable(value: Any, what: str) -> None:
    refuse_generator(value, what)
    if isinstance(value, str | bytes | bytearray) or not isinstance(value, Sequence | Mapping):
        remedy = "use sorted(), as it has no order" if isinstance(value, set | frozenset) else "pass a list or a dict"
        raise TypeError(f"can't iterate over {what}, which is of type {type(value).__name__}; {remedy}")
    if isinstance(value, range) and value[MOST_ITEMS:]:  # It may be too long for len().
        raise ValueError(f"{what} has too many items, and the limit is {MOST_ITEMS:,}; make each item a batch")


class Opener:
    """Opens the inputs of one try, reading each upstream once. What it returns is for one thread."""

    def __init__(self, context: Any, repeated: set[tuple[str, str]], check_stop: Callable[[], None]) -> None:
        self._context = context
        self._repeated = repeated
        """The upstream XComs, as (task id, key), whose values are wanted more than once."""
        self._check_stop = check_stop
        self._opened: dict[Any, tuple[Any, Column]] = {}

    def open(self, value: Any, what: str) -> Column:
        if isinstance(value, MapXComArg):
            return _mapped(self.open(value.arg, what), value.callables)
        if isinstance(value, ZipXComArg):
            parts = [self.open(arg, what) for arg in value.args]
            for reference in value.iter_references():
                for sequence in sequences_under(self._leaf(PlainXComArg(*reference), what)[0]):
                    if isinstance(sequence, XComIterable) and sequence:  # With no values, no row can be mispaired.
                        refuse_gaps(sequence)
            return _zipped(parts, value.fillvalue)
        if isinstance(value, ConcatXComArg):
            return _concatenated([self._open_for_concat(arg, what) for arg in value.args])
        return self._leaf(value, what)[1]

    def _open_for_concat(self, value: Any, what: str) -> Column:
        if isinstance(value, PlainXComArg) and isinstance(resolved := self._leaf(value, what)[0], Mapping):
            return _held(list(resolved))  # As with .expand(), a dict gives its keys here.
        return self.open(value, what)

    def _leaf(self, value: Any, what: str) -> tuple[Any, Column]:
        key = (value.operator.task_id, value.key) if isinstance(value, PlainXComArg) else id(value)
        if key not in self._opened:
            self._check_stop()
            resolved = upstreams.resolve(value, self._context)
            check_iterable(resolved, what)
            if isinstance(resolved, LazyXComSequence | StoredSequence):
                column = (
                    _of_result(resolved) if isinstance(resolved, StoredSequence) else _of_mapped_task(resolved, what)
                )
                column = _spooled(column, what, self._check_stop) if key in self._repeated else column
            else:
                column = _held(list(resolved.items()) if isinstance(resolved, Mapping) else resolved)
            self._opened[key] = resolved, column
        return self._opened[key]


def _held(values: Sequence[Any]) -> Column:
    return Column(len(values), values.__getitem__)


def _of_result(result: StoredSequence[Any]) -> Column:
    def get(position: int) -> Any:
        try:
            return result[position]
        except ResultUnavailable as error:
            raise InputError(str(error)) from error

    return Column(len(result), get, origins_in(result))


def _of_mapped_task(sequence: LazyXComSequence[Any], what: str) -> Column:
    def get(position: int) -> Any:
        try:
            stored = chunks_of(sequence).stored(position)
        except Exception as error:
            raise InputError(f"{what} can't be read: {error}") from error
        return opened_from(sequence, xcoms.load(stored))

    return Column(chunks_of(sequence).length(), get)


def _spooled(column: Column, what: str, check_stop: Callable[[], None]) -> Column:
    """Keep what has been read in a file with no name, which only this process can reach, and so can safely unpickle."""
    try:
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - It goes when the column does.
    except OSError as error:
        raise _no_room(what, error) from error
    ends = array("q", [0])
    errors: dict[int, Exception] = {}

    def append(data: bytes) -> None:
        written = 0
        try:
            while written < len(data):
                written += file.write(data[written:])
        except OSError as error:
            raise _no_room(what, error) from error
        ends.append(ends[-1] + written)

    def get(position: int) -> Any:
        while (unread := len(ends) - 1) <= position:
            check_stop()
            try:
                data = pickle.dumps(column.get(unread))
            except InputError:
                raise
            except Exception as error:
                errors[unread], data = error, b""
            append(data)
        if position in errors:
            raise errors[position].with_traceback(None)
        return pickle.loads(os.pread(file.fileno(), ends[position + 1] - ends[position], ends[position]))

    return Column(column.length, get)


def _no_room(what: str, error: OSError) -> InputError:
    return InputError(
        f"{what} is read more than once, so it is kept in a temporary file, and that can't be written: {error}. "
        f"Make room in {tempfile.tempdir or 'the temporary folder'}, or set TMPDIR to another folder"
    )


def _mapped(column: Column, callables: Sequence[Callable[[Any], Any]]) -> Column:
    snapshots = Snapshots(".map()")

    def get(position: int) -> Any:
        value = own_copy(column.get(position))  # A callable may change it, and it may be wanted again.
        for function in callables:
            value = turns.in_turn(function, value)
        return snapshots.of(value)

    return column._replace(get=get)


def _zipped(columns: list[Column], fill: Any) -> Column:
    length = (max if is_arg_set(fill) else min)(column.length for column in columns)
    return Column(length, lambda at: tuple([column.get(at) if at < column.length else fill for column in columns]))


def _concatenated(columns: list[Column]) -> Column:
    def get(position: int) -> Any:
        for column in columns[:-1]:
            if position < column.length:
                return column.get(position)
            position -= column.length
        return columns[-1].get(position)

    return Column(sum(column.length for column in columns), get)
