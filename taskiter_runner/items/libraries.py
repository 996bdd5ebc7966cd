"""
Giving each item its own of the settings that providers and their libraries keep for the whole process.

A module is adapted when it is imported into a process that iterates. Code that has no owner, such as the Dag file or a
resource, uses the library's own settings, and each item starts from those.

These were searched for such state: cncf-kubernetes 12.0.0, google 22.8.0, amazon 9.39.0, microsoft-azure 15.3.1 and
sftp 7.0.0. None was found in standard 1.22.1, http 6.4.1, common-sql 3.2.1, postgres 7.1.2, mysql 6.7.1, snowflake
6.20.0, databricks 7.23.0, ssh 7.0.1 or docker 4.6.1.
"""

from __future__ import annotations

import copy
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

import wrapt

from taskiter_runner.core.ambient.changes import owner_of_change
from taskiter_runner.core.ambient.owners import caller

_lock = threading.RLock()


def _default_of_class(cls: Any, start_from: Callable[[Any], Any]) -> None:
    """Kubernetes' hook loads a cluster into the default, and its client then copies whatever is there by now."""

    def with_own(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        owner = owner_of_change()
        with _lock:
            if owner is None or cls in swapped:
                return stock(*args, **kwargs)
            values, shared = owner.owned().values, cls._default
            cls._default = values[cls] if cls in values else start_from(shared)
            swapped.add(cls)
            try:
                return stock(*args, **kwargs)
            finally:
                swapped.remove(cls)
                values[cls], cls._default = cls._default, shared

    swapped: set[type] = set()
    for name, member in list(vars(cls).items()):
        if isinstance(member, classmethod) and "default" in name:
            setattr(cls, name, classmethod(_around(member.__func__, with_own)))


def _one_at_a_time(module: ModuleType, name: str) -> None:
    """The name of a certificate's file is handed to the next caller before the file is written."""

    def locked(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        with _lock:
            return stock(*args, **kwargs)

    if hasattr(module, name):
        setattr(module, name, _around(getattr(module, name), locked))


def _one_poll_at_a_time(popen: Any) -> None:
    """Starting a child collects every ended one. Until its exit code is noted, a ``join()`` gets none, or 255."""

    def locked(stock: Any, child: Any, /, flag: int = os.WNOHANG) -> Any:
        turn = vars(child).setdefault("_taskiter_turn", threading.RLock())
        if not turn.acquire(blocking=flag != os.WNOHANG):  # A join() has it for as long as the child runs.
            return child.returncode
        try:
            return stock(child, flag)
        finally:
            turn.release()

    popen.poll = _around(popen.poll, locked)


def _constants_on_instance(cls: Any, *names: str) -> None:
    """The constructor sets them on the class, from its arguments."""

    def construct(stock: Any, operator: Any, /, *args: Any, **kwargs: Any) -> None:
        with _lock:
            stock(operator, *args, **kwargs)
            vars(operator).update({name: getattr(operator, name) for name in names})

    cls.__init__ = _around(cls.__init__, construct)


def _cache_of_class(cls: Any, name: str) -> None:
    """Its key is the connection alone, though a client also has its hook's host and scopes, and any hook closes it."""

    def construct(stock: Any, hook: Any, /, *args: Any, **kwargs: Any) -> None:
        if owner := caller():
            vars(hook)[name] = owner.owned().values.setdefault(cls, {})
        stock(hook, *args, **kwargs)

    cls.__init__ = _around(cls.__init__, construct)


def _attributes_of(singleton: Any) -> None:
    """Vertex AI's hooks call ``init()`` with a project and credentials, and the next call reads them back."""
    base: Any = type(singleton)

    def get(self: Any, name: str) -> Any:
        own = (owner := caller()) and owner.own
        return own.values[base, name] if own and (base, name) in own.values else base.__getattribute__(self, name)

    def put(self: Any, name: str, value: Any) -> None:
        if (owner := owner_of_change()) is None or name not in vars(self):
            base.__setattr__(self, name, value)
        else:
            owner.owned().values[base, name] = value

    singleton.__class__ = type(base.__name__, (base,), {"__getattribute__": get, "__setattr__": put})


def _around(stock: Any, ours: Callable[..., Any]) -> Any:
    return wraps(stock)(lambda *args, **kwargs: ours(stock, *args, **kwargs))


_ADAPTATIONS: dict[str, Callable[[Any], None]] = {
    "multiprocessing.popen_fork": lambda it: _one_poll_at_a_time(it.Popen),
    "multiprocessing.popen_forkserver": lambda it: _one_poll_at_a_time(it.Popen),
    "kubernetes.client.configuration": lambda it: _default_of_class(it.Configuration, copy.deepcopy),
    "kubernetes.client.api_client": lambda it: _default_of_class(it.ApiClient, lambda client: client),
    "kubernetes.config.kube_config": lambda it: _one_at_a_time(it, "_create_temp_file_with_content"),
    "kubernetes_asyncio.client.configuration": lambda it: _default_of_class(it.Configuration, copy.deepcopy),
    "google.cloud.aiplatform.initializer": lambda it: _attributes_of(it.global_config),
    "google.cloud.aiplatform.metadata.metadata": lambda it: _attributes_of(it._experiment_tracker),
    "airflow.providers.amazon.aws.sensors.bedrock": lambda it: _constants_on_instance(
        it.BedrockBatchInferenceSensor, "INTERMEDIATE_STATES", "SUCCESS_STATES"
    ),
    "airflow.providers.microsoft.azure.hooks.msgraph": lambda it: _cache_of_class(
        it.KiotaRequestAdapterHook, "cached_request_adapters"
    ),
}


@cache
def install() -> None:
    for name, adapt in _ADAPTATIONS.items():
        wrapt.register_post_import_hook(partial(_adapt, adapt), name)
    os.register_at_fork(after_in_child=_forget_lock)


def _adapt(adapt: Callable[[Any], None], module: ModuleType) -> None:
    with suppress(AttributeError):  # This release does not have the setting.
        adapt(module)


def _forget_lock() -> None:
    global _lock
    _lock = threading.RLock()
