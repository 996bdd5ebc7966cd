"""What results and records have in common as values that Airflow hands to a task."""

from __future__ import annotations

import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeVar, overload

from taskiter_runner.core.keys import Origin

T = TypeVar("T", covariant=True)


class StoredSequence(Sequence[T]):
    """A sequence that is read a page at a time, by any thread."""

    @abstractmethod
    def _at(self, position: int) -> T: ...

    @abstractmethod
    def _origins(self) -> Callable[[int], Origin] | None:
        """Return a function from a position to the key and the label of its item, unless that would say nothing."""

    @overload
    def __getitem__(self, position: int) -> T: ...

    @overload
    def __getitem__(self, position: slice) -> list[T]: ...

    def __getitem__(self, position: int | slice) -> T | list[T]:
        if isinstance(position, slice):
            return [self._at(each) for each in range(len(self))[position]]
        return self._at(self._checked(position))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Sequence) or isinstance(other, str | bytes):
            return NotImplemented
        return len(self) == len(other) and all(map(operator.eq, self, other))

    def __str__(self) -> str:
        """The values as a list, which is what a template that pulls a mapped task's results shows."""
        return str(list(self))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a list: a virtualenv may have neither this package nor a way to reach Airflow."""
        return list, (), None, iter(self)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, _: object) -> Self:
        return self

    def serialize(self) -> str:
        """For Airflow, which calls this to show a rendered template field."""
        return repr(self)

    def _checked(self, position: int) -> int:
        position = operator.index(position)
        if not -len(self) <= position < len(self):
            raise IndexError(f"position {position} is outside {self!r}")
        return position % len(self)


def origins_in(sequence: StoredSequence[Any]) -> Callable[[int], Origin] | None:
    return sequence._origins()
