"""For mypy and pyright: the types that come out of the decorators."""

from collections.abc import AsyncIterator, Iterator
from typing import assert_type

from taskiter_runner import resource, source


@source
def numbers(stop: int) -> Iterator[int]:
    yield from range(stop)


@source()
async def words() -> AsyncIterator[str]:
    yield "word"


@resource(per="thread")
def client(url: str) -> Iterator[bytes]:
    yield url.encode()


@resource
async def session() -> AsyncIterator[float]:
    yield 1.0


async def use() -> None:
    assert_type(list(numbers(3)), list[int])
    assert_type(list(numbers("{{ params.stop }}").map(lambda x: x / 2)), list[float])
    assert_type([word async for word in words()], list[str])
    assert_type(numbers.function(3), Iterator[int])
    numbers.function("3")  # type: ignore[arg-type]
    numbers(3).map(str.upper)  # type: ignore[arg-type]
    with client("url") as opened:
        assert_type(opened, bytes)
    async with session() as entered:
        assert_type(entered, float)
