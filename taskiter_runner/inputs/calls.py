"""What sources and resources have in common: a generator function, and a call of it that waits for its task to run."""

from __future__ import annotations

import functools
import inspect
from collections.abc import AsyncIterable, Callable, Collection, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar

from airflow.sdk.definitions.context import KNOWN_CONTEXT_KEYS

from taskiter_runner.sdk.isolation import private_copy
from taskiter_runner.sdk.node import references_in
from taskiter_runner.sdk.partials import IN_GROUP
from taskiter_runner.sdk.xcom_args import Reference

Yielding = TypeVar("Yielding", bound=Iterable[Any] | AsyncIterable[Any])
"""What a generator function is declared to return."""


class Arguments(NamedTuple):
    positional: tuple[Any, ...]
    named: dict[str, Any]

    def values(self) -> list[Any]:
        return [*self.positional, *self.named.values()]

    def with_each(self, change: Callable[[Any], Any]) -> Arguments:
        named = {name: change(value) for name, value in self.named.items()}
        return Arguments(tuple(map(change, self.positional)), named)


class GeneratorFunction:
    """What ``@source`` or ``@resource`` makes of a function."""

    kind: ClassVar[str]

    def __init__(self, function: Callable[..., Any]) -> None:
        plain = inspect.unwrap(function) if callable(function) else function
        self.name: str = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        self.is_async = inspect.isasyncgenfunction(function) or inspect.isasyncgenfunction(plain)
        if not (self.is_async or inspect.isgeneratorfunction(function) or inspect.isgeneratorfunction(plain)):
            raise TypeError(f"@{self.kind} needs a function that uses yield, and {self.name} is not one")
        functools.update_wrapper(self, function, updated=())  # type: ignore[arg-type]
        self._function = function
        self._signature = inspect.signature(function)

    def __repr__(self) -> str:
        return f"the {self.kind} {self.name}"

    def checked(self, arguments: Arguments) -> Arguments:
        """Refuse arguments that the function does not take, or lacks. The context may give the rest."""
        try:
            wanted = dict.fromkeys(self._left_to_context(arguments))
            self._signature.bind(*arguments.positional, **arguments.named, **wanted)
        except TypeError as error:
            raise TypeError(f"{self} can't be called like that: {error}") from None
        for value in arguments.values():
            refuse_uncalled(value)
            if not isinstance(value, GeneratorCall) and (inner := calls_in(value)):
                raise TypeError(
                    f"{self} has {inner[0].of} inside a {type(value).__name__}; make it an argument of its own"
                )
        return arguments

    def start(self, arguments: Arguments, context: Any) -> Any:
        """Return the generator."""
        wanted = self._left_to_context(arguments)
        offered = {name: context[name] for name in wanted if name in context}
        for name in wanted:  # As for a @task: a run with no logical date has no `ds`.
            if name not in offered and self._signature.parameters[name].default is inspect.Parameter.empty:
                offered[name] = None
        if any(each.kind is each.VAR_KEYWORD for each in self._signature.parameters.values()):
            given = self._signature.bind_partial(*arguments.positional).arguments
            offered |= {name: value for name, value in context.items() if name not in given}
        if "params" in offered:
            offered["params"] = private_copy(offered["params"])
        return self._function(*arguments.positional, **offered | arguments.named)

    def names_from_context(self, arguments: Arguments) -> Collection[str]:
        takes_all = any(each.kind is each.VAR_KEYWORD for each in self._signature.parameters.values())
        return KNOWN_CONTEXT_KEYS if takes_all else self._left_to_context(arguments)

    def _left_to_context(self, arguments: Arguments) -> list[str]:
        given = self._signature.bind_partial(*arguments.positional, **arguments.named).arguments
        return [name for name in self._signature.parameters if name in KNOWN_CONTEXT_KEYS and name not in given]


class GeneratorCall(Reference):
    """
    A call in a Dag file, which runs nothing.

    Airflow asks every reference among a task's arguments for its upstreams. Only an iterated task can take a call, and
    that finds them with `outputs_in`. So the question is where any other use is refused, while the Dag is parsed.
    """

    misuse: ClassVar[str]

    def __init__(self, of: GeneratorFunction, arguments: Arguments) -> None:
        self.of = of
        self.arguments = of.checked(arguments)

    def names_from_context(self) -> set[str]:
        """Return those that it takes, or the calls among its arguments."""
        own = self.of.names_from_context(self.arguments)
        return {*own, *(name for each in self.inner for name in each.names_from_context())}

    def __repr__(self) -> str:
        return f"{self.of.name}(...)"  # A Dag's default_args are serialized through this text.

    def iter_references(self) -> Iterator[Any]:
        if IN_GROUP.get():  # Any task there is a step, and is checked as an iterated task is.
            return iter(())
        raise TypeError(f"{self.of} {self.misuse}")

    def resolve(self, context: Any) -> Any:
        raise TypeError(f"{self.of} {self.misuse}")

    @property
    def inner(self) -> list[GeneratorCall]:
        """The calls among its arguments."""
        return [value for value in self.arguments.values() if isinstance(value, GeneratorCall)]

    def rendered(self, context: Any) -> Arguments:
        """Return its arguments with templates rendered and task outputs read. Inner calls stay as they are."""
        node = context["ti"].task

        def render(value: Any) -> Any:
            return value if isinstance(value, GeneratorCall) else node.render_template(private_copy(value), context)

        return self.arguments.with_each(render)


def calls_in(value: Any) -> list[GeneratorCall]:
    return [each for each in references_in(value) if isinstance(each, GeneratorCall)]


def outputs_in(value: Any) -> list[Any]:
    """Return the references to other tasks' values, with those that a call takes in place of the call."""
    found = []
    for each in references_in(value):
        found += outputs_in(each.arguments.values()) if isinstance(each, GeneratorCall) else [each]
    return found


def refuse_uncalled(value: Any) -> None:
    if isinstance(value, GeneratorFunction):
        raise TypeError(f"{value} has to be called, as in {value.name}()")


def blame(error: BaseException, note: str) -> None:
    """Name the culprit, and leave the error's type alone, which decides whether the task is retried."""
    if note not in getattr(error, "__notes__", ()):
        error.add_note(note)
