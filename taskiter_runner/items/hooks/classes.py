"""Which methods of a hook's class are set-ups, and getting in between their callers and them."""

from __future__ import annotations

import inspect
import threading
import weakref
from collections.abc import Callable, Iterator
from functools import cached_property, partial, wraps
from types import FunctionType, ModuleType
from typing import Any

from airflow.sdk.bases.hook import BaseHook

from taskiter_runner.items.hooks import aws, clients, http, sql, ssh
from taskiter_runner.items.hooks.advice import Adviser
from taskiter_runner.items.hooks.cache import cache_of_step
from taskiter_runner.items.hooks.keys import SetUp
from taskiter_runner.sdk.hooks import HookClasses, Treatments

_lock = threading.Lock()
_intercepted: weakref.WeakKeyDictionary[type, set[str]] = weakref.WeakKeyDictionary()
_advisers: weakref.WeakKeyDictionary[Any, Adviser] = weakref.WeakKeyDictionary()


def adapt(hook_class: type, *, is_asked: bool, right_to_advise: int) -> Treatments:
    """Return what to do in place of each set-up, by the class that defines it and its name."""
    family = _family_of(hook_class)
    with _lock:
        if is_asked or (family is aws and aws.is_stock(hook_class)):
            treatments = _reusing(hook_class, family)
        else:
            adviser = _advisers.setdefault(HookClasses.current, Adviser(right_to_advise))
            treatments = _timing(hook_class, family, adviser)
        for owner, name in treatments:
            if name not in _intercepted.setdefault(owner, set()):
                _intercepted[owner].add(name)
                _intercept(owner, name)
    return treatments


def _family_of(hook_class: type) -> ModuleType:
    bases = {f"{base.__module__}.{base.__name__}" for base in hook_class.__mro__}
    return next((family for family in (sql, aws, http, ssh) if family.BASE in bases), clients)


def _reusing(hook_class: type, family: ModuleType) -> Treatments:
    if family is clients and any(vars(base).get("__slots__") for base in hook_class.__mro__):
        return {}  # Its state is not all where we look.
    found = {(owner, name): family.treatment_of(name, member) for owner, name, member in _methods(hook_class)}
    if family is sql:
        # What a subclass does to its provider's connection is undone between items, so it must be done each time.
        owners = [owner for owner, name in found if name == "get_conn"]
        chosen = next((each for each in owners[:-1] if each.__module__.startswith("airflow.providers.")), owners[0])
        found.update({(owner, "get_conn"): None for owner in owners if owner is not chosen})
    return {place: treatment for place, treatment in found.items() if treatment}


def _timing(hook_class: type, family: ModuleType, adviser: Adviser) -> Treatments:
    if family is http:
        places = [(owner, name) for owner, name, _ in _methods(hook_class) if name == "run_and_check"]
        return dict.fromkeys(places, adviser.time_connecting)
    return {
        place: partial(adviser.time, only_if_kept=treatment is clients.connect)
        for place, treatment in _reusing(hook_class, family).items()
        if treatment not in (clients.close, sql.run)
    }


def _methods(hook_class: type) -> Iterator[tuple[type, str, object]]:
    """Yield the methods and properties that run as they are called, in the order in which they override each other."""
    for owner in hook_class.__mro__:
        if issubclass(owner, BaseHook) and owner is not BaseHook:
            for name, member in list(vars(owner).items()):
                function = _function_of(member)
                if type(function) is FunctionType and not _is_lazy(inspect.unwrap(function)):
                    yield owner, name, member


def _function_of(member: Any) -> Any:
    if isinstance(member, cached_property):
        return member.func
    return member.fget if type(member) is property else member


def _is_lazy(function: Callable[..., Any]) -> bool:
    kinds = (inspect.iscoroutinefunction, inspect.isgeneratorfunction, inspect.isasyncgenfunction)
    return any(is_of_kind(function) for is_of_kind in kinds)


def _intercept(owner: type, name: str) -> None:
    """It stays for the life of the process, and calls straight through for all but the items of a try."""
    member, place = vars(owner)[name], (owner, name)
    function = _function_of(member)

    @wraps(function)
    def intercepted(hook: Any, /, *args: Any, **kwargs: Any) -> Any:
        classes = HookClasses.current
        treatment = classes and classes.treatments_of(type(hook)).get(place)
        if not treatment or (cache := cache_of_step()) is None:
            return function(hook, *args, **kwargs)
        return treatment(cache, SetUp(hook, name, function, args, kwargs))

    if isinstance(member, cached_property):
        member.func = intercepted
    else:
        setattr(owner, name, member.getter(intercepted) if type(member) is property else intercepted)
