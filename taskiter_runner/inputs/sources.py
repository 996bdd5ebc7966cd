"""``@source``, as a Dag file sees it. `taskiter_runner.inputs.reader` runs one."""

from __future__ import annotations

import copy
from collections.abc import AsyncGenerator, AsyncIterable, Callable, Generator, Iterable
from contextlib import AsyncExitStack, ExitStack, aclosing, closing
from typing import Any, Generic, NoReturn, ParamSpec, TypeVar, overload

from airflow.sdk import XComArg

from taskiter_runner.inputs.calls import Arguments, GeneratorCall, GeneratorFunction, Yielding
from taskiter_runner.inputs.resources import Resource

P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")
G_co = TypeVar("G_co", covariant=True)

Mapped = tuple[Any, BaseException | None]
"""A source's value after its ``.map()`` callables, or what one of those raised."""


class SourceFunction(GeneratorFunction, Generic[P, G_co]):
    kind = "source"

    def __init__(self, function: Callable[P, G_co]) -> None:
        super().__init__(function)
        self.function = function
        """The generator function itself."""

    def __call__(self: SourceFunction[P, Iterable[T] | AsyncIterable[T]], /, *args: Any, **kwargs: Any) -> Source[T]:
        """Any argument may be a template, a task's output, a resource or another source."""
        return Source(self, Arguments(args, kwargs))


class Source(GeneratorCall, XComArg, Generic[T_co]):
    """
    A call of a ``@source`` function. In a unit test, ``for`` or ``async for`` runs it.

    It is an `XComArg` only so that ``.expand()`` gets as far as asking for its references, and is told the way out.
    """

    misuse = (
        "runs inside the task that iterates over it, so it can only be passed to .iterate(), .iterate_kwargs() or "
        "another source. Use .iterate() in place of .expand(); to zip or join it, write a source that takes it as an "
        "argument; for its values as a list, take the result of a task that iterates over it"
    )

    def __new__(cls, *_: Any) -> Source[T_co]:
        return object.__new__(cls)

    def __init__(self, of: SourceFunction[..., Any], arguments: Arguments) -> None:
        super().__init__(of, arguments)
        self.callables: tuple[Callable[[Any], Any], ...] = ()
        for inner in self.inner:
            if isinstance(inner, Resource):
                inner.check_user(str(of), is_async=of.is_async)
            elif inner.of.is_async != of.is_async:
                raise TypeError(f"{of} takes {inner.of}, and only one of them is async. Make both async, or neither")

    def map(self, f: Callable[[T_co], T]) -> Source[T]:  # type: ignore[override]
        """An error of ``f`` fails that value's item alone."""
        if not callable(f) or getattr(f, "_airflow_is_task_decorator", False):
            raise TypeError(f".map() of {self.of} needs a plain function, not a {type(f).__name__}")
        other: Source[Any] = copy.copy(self)
        other.callables = (*self.callables, f)
        return other

    def zip(self, *others: Any, fillvalue: Any = None) -> NoReturn:
        raise TypeError(f"{self.of} {self.misuse}")

    def concat(self, *others: Any) -> NoReturn:
        raise TypeError(f"{self.of} {self.misuse}")

    def mapped(self, value: Any) -> Any:
        for function in self.callables:
            value = function(value)
        return value

    def __iter__(self) -> Generator[T_co]:
        if self.of.is_async:
            raise TypeError(f"{self.of} is async; use async for")
        with ExitStack() as stack:
            arguments = self.arguments.with_each(lambda x: stack.enter_context(x) if isinstance(x, Resource) else x)
            yield from map(self.mapped, stack.enter_context(closing(self.of.start(arguments, {}))))

    async def __aiter__(self) -> AsyncGenerator[T_co]:
        if not self.of.is_async:
            raise TypeError(f"{self.of} is not async; use a plain for")
        async with AsyncExitStack() as stack:
            inner = {id(x): await stack.enter_async_context(x) for x in self.inner if isinstance(x, Resource)}
            arguments = self.arguments.with_each(lambda x: inner.get(id(x), x))
            async for value in await stack.enter_async_context(aclosing(self.of.start(arguments, {}))):
                yield self.mapped(value)


@overload
def source(function: Callable[P, Yielding], /) -> SourceFunction[P, Yielding]: ...


@overload
def source() -> Callable[[Callable[P, Yielding]], SourceFunction[P, Yielding]]: ...


def source(function: Any = None, /) -> Any:
    """Make a generator function, sync or async, an input of ``.iterate()``. Items start with its first value."""
    return SourceFunction if function is None else SourceFunction(function)
