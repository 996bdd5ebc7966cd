"""Calling a user's function with those of a call's arguments that it asks for."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any


class Signature:
    """Arguments go by name. A function of one parameter, such as ``len``, also takes a lone argument of any name."""

    def __init__(self, function: Callable[..., Any]) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # Some built-in functions don't say.
            parameters = [inspect.Parameter("value", inspect.Parameter.POSITIONAL_ONLY)]
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._names = {each.name for each in named}
        self._required = [each.name for each in named if each.default is each.empty]
        self._is_unary = len(self._required) == 1 and named[0].kind is not named[0].KEYWORD_ONLY

    def missing(self, own: Collection[str], shared: Collection[str]) -> list[str]:
        """Return the parameters that would get nothing."""
        if self._is_unary and len(own) == 1:
            return []
        return [name for name in self._required if name not in own and name not in shared]

    def call(self, function: Callable[..., Any], own: dict[str, Any], shared: Callable[[], Mapping[str, Any]]) -> Any:
        given = own if self._names <= own.keys() and not self._takes_all else {**shared(), **own}
        arguments = dict(given) if self._takes_all else {name: given[name] for name in self._names if name in given}
        if self._is_unary and (name := self._required[0]) in arguments:
            return function(arguments.pop(name), **arguments)
        if self._is_unary and len(own) == 1:
            return function(*own.values(), **arguments)
        return function(**arguments)
