"""
What tells one callable from another: its name, the data that it carries, and its code.

That data often includes a client. A client counts by its settings, and the locks and sockets in it by their types.
"""

from __future__ import annotations

import inspect
import io
import re
import sys
import weakref
from contextlib import suppress
from functools import lru_cache
from types import BuiltinFunctionType, MethodDescriptorType, MethodWrapperType, ModuleType, WrapperDescriptorType
from typing import Any

_HASH_OF_PATH = re.compile(r"^unusual_prefix_[0-9a-f]+_")
"""Airflow puts it before the name of a Dag file's module, and it differs between workers."""

_WITHOUT_DATA = frozenset(
    {"_thread.lock", "_thread.RLock", "_thread._local", "threading.Thread", "_queue.SimpleQueue"}
    | {"multiprocessing.synchronize.SemLock", "concurrent.futures._base.Executor", "_contextvars.ContextVar"}
    | {"_socket.socket", "_ssl._SSLContext", "asyncio.events.AbstractEventLoop", "weakref.finalize"}
    | {"logging.Logger", "logging.LoggerAdapter", "logging.Handler"}
    | {"structlog._base.BoundLoggerBase", "structlog._config.BoundLoggerLazyProxy"}
)
_RANDOM_STATES = (("random", "_inst"), ("numpy.random.mtrand", "_rand"))
"""The objects behind functions such as ``random.choice``. Each process seeds its own."""

_PICKLING = ("__reduce_ex__", "__reduce__", "__getstate__")


def full_name(named: Any) -> str:
    module = getattr(named, "__module__", None) or getattr(getattr(named, "__objclass__", None), "__module__", "")
    return f"{_HASH_OF_PATH.sub('', str(module))}.{getattr(named, '__qualname__', '')}"


def carried_by(value: Any) -> tuple[Any, ...] | None:
    """Return the data of a function, a method or a class. None for any other callable, which has a state instead."""
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isfunction(value):
        cells = {}
        for name, cell in zip(value.__code__.co_freevars, value.__closure__ or (), strict=True):
            with suppress(ValueError):  # It has not been assigned.
                cells[name] = cell.cell_contents
        return cells, value.__defaults__, value.__kwdefaults__, vars(value)
    if isinstance(value, BuiltinFunctionType | MethodWrapperType):
        return (value.__self__,)
    if isinstance(value, MethodDescriptorType | WrapperDescriptorType):
        return ()
    if not isinstance(value, type):
        return None
    own = vars(value) if "<locals>" in value.__qualname__ else {}  # A function can make many classes of one name.
    return ({name: each for name, each in own.items() if name[:1] != "_" and isinstance(each, str | int | float)},)


def functions_of(value: Any) -> list[Any]:
    """Return those that hold the code of a function or a class."""
    found = [each for kind in value.__mro__ for each in vars(kind).values()] if isinstance(value, type) else [value]
    return list(filter(inspect.isfunction, found))


def holds_no_data(value: Any) -> bool:
    """Say whether it is a lock, a logger or the like, which has no bearing on a result."""
    return is_a(value, *_WITHOUT_DATA) or any(
        value is getattr(sys.modules.get(module), name, ...) for module, name in _RANDOM_STATES
    )


def settings_of(value: Any) -> tuple[Any, ...] | None:
    """Return what counts of a part of a client that pickle would refuse, or describe by an address. Otherwise None."""
    if isinstance(value, ModuleType):
        return (_HASH_OF_PATH.sub("", value.__name__),)
    if isinstance(value, weakref.ref):
        return (weakref.ref.__call__(value),)
    if isinstance(value, io.TextIOWrapper | io.BufferedReader | io.BufferedWriter | io.BufferedRandom | io.FileIO):
        return (value.name, value.mode) if isinstance(getattr(value, "name", None), str) else None
    if is_a(value, "sqlalchemy.engine.base.Engine"):
        return value.url, value.get_execution_options()
    if is_a(value, "psycopg.Connection", "psycopg.AsyncConnection", "psycopg2.extensions.connection"):
        return (value.info.dsn if hasattr(value.info, "dsn") else value.dsn,)
    return None


def aws_settings_of(value: Any) -> tuple[Any, ...] | None:
    """The same for boto's objects. Each of their hundreds of handlers leads to the description of a whole service."""
    if "botocore" not in sys.modules:
        return None
    if is_a(value, "botocore.client.BaseClient"):
        return value.meta.service_model.service_name, value.meta.region_name, value.meta.endpoint_url
    if is_a(value, "boto3.resources.base.ServiceResource"):
        return value.meta.client, [getattr(value, name) for name in value.meta.identifiers], value.meta.data
    if is_a(value, "botocore.session.Session"):
        return value.profile, value.get_config_variable("region")
    if is_a(value, "boto3.session.Session"):
        return (value._session,)
    if is_a(value, "botocore.model.ServiceModel"):
        return (value.service_name,)
    return None


def refuses_pickling(value: Any) -> bool:
    """After pickling has failed: say whether its own Python code objected, so that its attributes are all of it."""
    return hasattr(value, "__dict__") and any(inspect.isfunction(getattr(type(value), name)) for name in _PICKLING)


def is_a(value: Any, *names: str) -> bool:
    """Like `isinstance`, for classes that need not be installed."""
    return not _ancestry(value.__class__).isdisjoint(names)


@lru_cache(maxsize=1024)
def _ancestry(kind: type) -> frozenset[str]:
    return frozenset(map(full_name, kind.__mro__))
