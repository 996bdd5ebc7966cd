"""``@resource``, as a Dag file sees it. `taskiter_runner.items.resources` opens and closes them."""

from __future__ import annotations

from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from typing import Any, Generic, Literal, ParamSpec, Protocol, TypeVar, overload

from taskiter_runner.core.ambient import turns
from taskiter_runner.core.ambient.owners import Owner
from taskiter_runner.inputs.calls import Arguments, GeneratorCall, GeneratorFunction, Yielding

P = ParamSpec("P")
T_co = TypeVar("T_co", covariant=True)
T = TypeVar("T")
G_co = TypeVar("G_co", covariant=True)

Per = Literal["task", "thread"]

_ENDED: Any = object()


class ResourceFunction(GeneratorFunction, Generic[P, G_co]):
    kind = "resource"

    def __init__(self, function: Callable[P, G_co], per: Per, buffered: bool | None = None) -> None:
        super().__init__(function)
        self.function = function
        """The generator function itself."""
        self.per = per
        self.buffered = buffered
        if self.is_async and per == "thread":
            raise TypeError(f'{self} is async, so it lives on the loop and not on a thread; remove per="thread"')

    def __call__(
        self: ResourceFunction[P, Iterable[T] | AsyncIterable[T]], /, *args: Any, **kwargs: Any
    ) -> Resource[T]:
        """Any argument may be a template, a task's output or another resource."""
        return Resource(self, Arguments(args, kwargs))


class Resource(GeneratorCall, Generic[T_co]):
    """A call of a ``@resource`` function. In a unit test, ``with`` or ``async with`` opens it."""

    misuse = (
        "can only be an argument of a source, of another resource, or of the .partial() of a task that iterates. "
        "In any other task, open it in the task's code, in a with block"
    )
    of: ResourceFunction[..., Any]

    def __init__(self, of: ResourceFunction[..., Any], arguments: Arguments) -> None:
        super().__init__(of, arguments)
        self._entered: list[Any] = []
        for inner in self.inner:
            if not isinstance(inner, Resource):
                raise TypeError(f"{of} can't take {inner.of}; a source can only be iterated over")
            inner.check_user(str(of), is_async=of.is_async)
            if inner.of.per == "thread" and of.per == "task":
                raise TypeError(f'{of} is for all threads, and {inner.of} for one; give both the same "per"')

    def check_user(self, user: str, *, is_async: bool) -> None:
        if self.of.is_async and not is_async:
            raise TypeError(
                f"{self.of} is async and lives on the event loop, where {user} does not run. "
                "Make both async, or neither"
            )
        if self.of.per == "thread" and is_async:
            raise TypeError(f'{user} is async and has no thread of its own; remove per="thread" from {self.of}')

    def is_same_as(self, other: Any) -> bool:
        """Calls of one function with equal arguments are one resource."""
        if self is other:
            return True
        if not isinstance(other, Resource) or self.of is not other.of:
            return False
        mine, theirs = self.arguments, other.arguments
        if len(mine.positional) != len(theirs.positional) or mine.named.keys() != theirs.named.keys():
            return False
        return all(map(_is_equal, mine.values(), [*theirs.positional, *map(theirs.named.get, mine.named)]))

    def __enter__(self) -> T_co:
        if self.of.is_async:
            raise TypeError(f"{self.of} is async; use async with")
        with ExitStack() as stack:
            arguments = self.arguments.with_each(lambda x: stack.enter_context(x) if isinstance(x, Resource) else x)
            value: T_co = stack.enter_context(opened(self.of, arguments, {}))
            self._entered.append(stack.pop_all())
        return value

    def __exit__(self, *_: object) -> None:
        self._entered.pop().close()

    async def __aenter__(self) -> T_co:
        async with AsyncExitStack() as stack:
            inner = {id(x): await stack.enter_async_context(x) for x in self.inner if isinstance(x, Resource)}
            arguments = self.arguments.with_each(lambda x: inner.get(id(x), x))
            value: T_co = await stack.enter_async_context(aopened(self.of, arguments, {}))
            self._entered.append(stack.pop_all())
        return value

    async def __aexit__(self, *_: object) -> None:
        await self._entered.pop().aclose()


class Supply:
    """A resource in one try, which the first to ask for it opens. Until then this stands in its place."""

    name: str
    resource: Resource[Any]

    def get(self) -> Any:
        raise NotImplementedError

    async def aget(self) -> Any:
        return self.get()

    def buffers(self) -> list[Any]:
        """After `get`, on the same thread: return what watches the work held by it, and by those that it takes."""
        raise NotImplementedError

    def digest(self) -> str:
        """That of its function and its arguments, which are all of it that counts as input."""
        raise NotImplementedError


@contextmanager
def opened(of: GeneratorFunction, arguments: Arguments, context: Any) -> Iterator[Any]:
    """As with a pytest fixture, the code after the yield runs whatever has happened, and sees no error."""
    generator = of.start(arguments, context)
    with turns.take(Owner()):  # It would keep what it finds in the environment of an item that is alone.
        value = next(generator, _ENDED)
    if value is _ENDED:
        raise _never_yielded(of)
    try:
        yield value
    finally:
        if turns.in_turn(next, generator, _ENDED) is not _ENDED:
            generator.close()
            raise _yielded_again(of)


@asynccontextmanager
async def aopened(of: GeneratorFunction, arguments: Arguments, context: Any) -> AsyncIterator[Any]:
    if not of.is_async:
        with opened(of, arguments, context) as value:
            yield value
        return
    generator = of.start(arguments, context)
    async with turns.atake(Owner()):
        value = await anext(generator, _ENDED)
    if value is _ENDED:
        raise _never_yielded(of)
    try:
        yield value
    finally:
        if await anext(generator, _ENDED) is not _ENDED:
            await generator.aclose()
            raise _yielded_again(of)


class _Decorator(Protocol):
    def __call__(self, function: Callable[P, Yielding], /) -> ResourceFunction[P, Yielding]: ...


@overload
def resource(
    function: Callable[P, Yielding], /, *, per: Per = ..., buffered: bool | None = ...
) -> ResourceFunction[P, Yielding]: ...


@overload
def resource(*, per: Per = ..., buffered: bool | None = ...) -> _Decorator: ...


def resource(function: Any = None, /, *, per: Any = "task", buffered: Any = None) -> Any:
    """
    Mark a generator function, sync or async, that sets something up for the items, yields it once and tears it down.

    :param per: ``"task"`` for one in each process that runs items, or ``"thread"`` for one on each of their threads.
    :param buffered: Whether it may hold an item's work until its teardown. If so, the item runs again when that is
        skipped or fails. By default an object may if it has a ``commit`` or a ``flush``, and is in a transaction.
    """
    spelt: Any = per.strip().lower() if isinstance(per, str) else per
    if spelt not in ("task", "thread") or isinstance(function, str):
        given = function if isinstance(function, str) else per
        raise ValueError(f'@resource got {given!r}, but takes only per="task" (one for each process) or per="thread"')
    if not isinstance(buffered, bool | None):
        raise ValueError(f"@resource got buffered={buffered!r}, but takes True, False or None")
    if function is None:
        return partial(resource, per=spelt, buffered=buffered)
    return ResourceFunction(function, spelt, buffered)


def _is_equal(mine: Any, theirs: Any) -> bool:
    if isinstance(mine, Resource):
        return mine.is_same_as(theirs)
    try:
        return mine is theirs or (type(mine) is type(theirs) and bool(mine == theirs))
    except Exception:  # An array, for one.
        return False


def _never_yielded(of: GeneratorFunction) -> RuntimeError:
    return RuntimeError(f"{of} ended without a yield; it must yield exactly once")


def _yielded_again(of: GeneratorFunction) -> RuntimeError:
    return RuntimeError(f"{of} yielded a second time; it must yield exactly once. For many values, use @source")
