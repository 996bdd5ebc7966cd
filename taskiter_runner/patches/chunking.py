"""The wrappers that make `LazyXComSequence` read a mapped upstream in chunks."""

from __future__ import annotations

import operator
from collections.abc import AsyncIterator, Callable
from contextvars import ContextVar
from itertools import count
from typing import TYPE_CHECKING, Any

from taskiter_runner.storage.results.opening import opened_from

if TYPE_CHECKING:
    from taskiter_runner.inputs.chunks import Chunks

_ONE_VALUE: ContextVar[bool] = ContextVar("taskiter_one_value", default=False)


def chunks_of(sequence: Any, chunk_size: int | None = None) -> Chunks:
    from taskiter_runner.inputs import chunks  # Not before a task reads a mapped upstream.

    return chunks.chunks_of(sequence, chunk_size)


def init(wrapped: Callable[..., Any], sequence: Any, args: Any, kwargs: Any) -> None:
    chunk_size = kwargs.pop("chunk_size", None)
    if chunk_size is not None and (type(chunk_size) is not int or chunk_size < 1):
        raise ValueError(f"chunk_size is {chunk_size!r}, but must be a whole number, 1 or more")
    wrapped(*args, **kwargs)
    if chunk_size:
        chunks_of(sequence, chunk_size)


def getitem(wrapped: Callable[..., Any], sequence: Any, args: Any, kwargs: Any) -> Any:
    from taskiter_runner.sdk import features, xcoms

    key = args[0] if args else kwargs["key"]
    if features.ITERATION.misfit or not xcoms.backend_fits():  # Then no task of this Dag iterates.
        return wrapped(key)
    if isinstance(key, slice):
        return [opened_from(sequence, xcoms.load(stored)) for stored in chunks_of(sequence).sliced(key)]
    if not hasattr(key, "__index__"):
        return wrapped(key)  # Raises the stock TypeError.
    index = operator.index(key)
    if index < 0 and (index := index + len(sequence)) < 0:
        raise IndexError(key)
    return opened_from(sequence, xcoms.load(chunks_of(sequence).stored(index, alone=_ONE_VALUE.get())))


async def aget(self: Any, index: int) -> Any:
    from taskiter_runner.sdk import xcoms

    if xcoms.is_default_backend() and isinstance(index, int) and chunks_of(self).holds(index):
        return self[index]
    return await xcoms.awaited(self.__getitem__, index)


async def aiterate(self: Any) -> AsyncIterator[Any]:
    for index in count():
        try:
            value = await aget(self, index)
        except IndexError:
            return
        yield value


def resolve_one(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    token = _ONE_VALUE.set(True)
    try:
        return wrapped(*args, **kwargs)
    finally:
        _ONE_VALUE.reset(token)
