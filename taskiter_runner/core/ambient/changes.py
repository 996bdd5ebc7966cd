"""
Noticing that code changes the process, and giving each owner its own view of ``os.environ``.

Python and child processes get an owner's variables from that view. C libraries read the process's, so most changes
also take running alone. The wrappers stay for the life of the process, and change nothing for code that has no owner.
"""

from __future__ import annotations

import contextlib
import locale
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from functools import cache, partial, wraps
from types import FrameType, ModuleType
from typing import Any

import wrapt

from taskiter_runner.core import current
from taskiter_runner.core.ambient import turns
from taskiter_runner.core.ambient.first_use import runs_once
from taskiter_runner.core.ambient.owners import Owner, Setting, Work, caller, is_shared_thread
from taskiter_runner.core.stop import Stop

_PLACE_OF_CWD = 8
"""Among the positional arguments of `subprocess.Popen`."""

_is_guarding = False
_has_views = False
"""Whether any owner has set a variable. Until then, a read need not ask who reads."""
_changed_names: set[bytes] = set()
_has_left_directory = False
_umask, _setlocale = os.umask, locale.setlocale


def _directory() -> str | None:
    with contextlib.suppress(FileNotFoundError):
        return os.getcwd()
    return None


def _read_umask() -> int:
    _umask(mask := _umask(0o077))
    return mask


_DIRECTORY = Setting("the working directory", _directory, os.chdir)
_UMASK = Setting("the umask", _read_umask, _umask)
_LOCALE = Setting("the locale", partial(_setlocale, locale.LC_ALL), partial(_setlocale, locale.LC_ALL))
_TIMEOUT = Setting("the default timeout of sockets", socket.getdefaulttimeout, socket.setdefaulttimeout)
_STDOUT, _STDERR = (
    Setting(f"sys.{name}", partial(getattr, sys, name), partial(setattr, sys, name)) for name in ("stdout", "stderr")
)


@contextlib.contextmanager
def guarded(stop: Stop) -> Iterator[None]:
    """For the whole of a try, from before its worker processes are forked."""
    global _is_guarding
    _install()
    turns.begin(stop)
    _is_guarding = current.is_iterating = True
    try:
        yield
    finally:
        _is_guarding = current.is_iterating = False
        turns.end()


def owner_of_change(*, may_last: bool = True) -> Owner | None:
    """
    What a module sets as it is imported, or on first use, is for all, as that happens only once.

    :param may_last: False for what nobody sets up for good, such as the working directory.
    """
    if (owner := caller()) and may_last and runs_once(sys._getframe()):
        return None
    frame: FrameType | None = sys._getframe()
    while owner and frame:
        if frame.f_code.co_filename == "<frozen importlib._bootstrap>":
            return None
        frame = frame.f_back
    return owner


# -- Variables


def _own_variables() -> dict[bytes, bytes | None]:
    if not _is_guarding:
        return {}
    if (owner := caller()) and owner.own and owner.own.variables:
        return owner.own.variables
    # While one item is alone, that is whom a shared thread can be working for.
    return alone.owned().variables if (alone := turns.alone) and is_shared_thread() else {}


class _Environ(os._Environ):  # type: ignore[type-arg]
    @property
    def _data(self) -> dict[bytes, bytes]:
        if not (_has_views and (own := _own_variables())):
            return turns.variables
        view: dict[bytes, Any] = turns.variables | own
        for name in [name for name, value in own.copy().items() if value is None]:
            view.pop(name, None)
        return view

    def __reduce__(self) -> Any:
        """A copy has variables of its own."""
        return object.__new__, (os._Environ,), vars(self) | {"_data": dict(self._data)}

    def __setitem__(self, key: Any, value: Any) -> None:
        _set_variable(self.encodekey(key), self.encodevalue(value))

    def __delitem__(self, key: Any) -> None:
        if self.encodekey(key) not in self._data:
            raise KeyError(key)
        _set_variable(self.encodekey(key), None)


def _set_variable(name: bytes, value: bytes | None) -> None:
    global _has_views
    if not name or b"=" in name or b"\0" in name + (value or b""):
        return turns.put(name, value)  # It raises.
    owner = caller() if name in _own_variables() else owner_of_change()
    if owner is None or not _is_guarding:
        return _set_for_all(name, value)
    own = owner.owned().variables
    if own.get(name, turns.variables.get(name)) == value:
        return
    # A constructor's take effect with the step, and an on_kill() must not wait.
    goes_alone = turns.is_in_step(owner) and threading.current_thread().name != "taskiter-kill"
    is_real = goes_alone and turns.needs_the_process(name)
    with turns.changing(owner, f"the variable {os.fsdecode(name)}") if is_real else turns.changed:
        own[name], _has_views = value, True
        _changed_names.add(name)
        if value == turns.variables.get(name):
            del own[name]
        if turns.alone is owner:
            turns.put(name, value)


def _set_for_all(name: bytes, value: bytes | None) -> None:
    with turns.changed:
        if turns.alone is None or name not in turns.alone.owned().variables:
            turns.put(name, value)
        turns.variables.pop(name, None) if value is None else turns.variables.update({name: value})


def _putenv(stock: Any, name: Any, value: Any = None, /) -> None:
    if not _is_guarding or owner_of_change() is None:
        stock(name) if value is None else stock(name, value)
    else:
        _set_variable(os.fsencode(name), None if value is None else os.fsencode(value))


# -- Other settings


def _set(setting: Setting, is_same: Callable[..., bool] | None, stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    global _has_left_directory
    if not _is_guarding or (owner := owner_of_change(may_last=setting in (_LOCALE, _TIMEOUT))) is None:
        return stock(*args, **kwargs)
    if turns.is_in_step(owner) and is_same and is_same(*args, **kwargs):
        return stock(*args, **kwargs)
    if isinstance(owner, Work):
        turns.refuse(f"{owner.name}, or that has outlived its item, changes {setting.name}")
    with turns.changing(owner, setting.name):
        turns.replaced.setdefault(setting, setting.read())
        _has_left_directory |= setting is _DIRECTORY
        return stock(*args, **kwargs)


def _is_same_directory(path: Any = None, fd: Any = None) -> bool:
    try:
        return os.path.samefile(fd if path is None else path, ".")
    except OSError:
        return True  # The change is about to fail too.


def _set_locale(stock: Any, category: int, locale: Any = None) -> Any:
    if locale is None:
        return stock(category)
    return _set(_LOCALE, _is_same_locale, stock, category, locale)


def _is_same_locale(category: int, name: Any) -> bool:
    """Python has taken ``LC_CTYPE`` from the environment, and ``getpreferredencoding()`` does so again."""
    return bool(name == _setlocale(category) or (category == locale.LC_CTYPE and name == "" and not _own_variables()))


# -- Child processes


def _popen(stock: Any, process: Any, /, *args: Any, **kwargs: Any) -> None:
    if _is_guarding and len(args) <= _PLACE_OF_CWD:
        alone, directory = turns.alone, turns.replaced.get(_DIRECTORY)
        if kwargs.get("env") is None and (alone or _own_variables()):
            kwargs["env"] = dict(os.environ)
        if directory and caller() is not alone and not is_shared_thread():  # As for a trigger, which does not wait.
            kwargs["cwd"] = os.path.join(directory, os.fsdecode(kwargs.get("cwd") or ""))
    stock(process, *args, **kwargs)


def _spawn(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For the ways to start a program that take no environment."""
    owner = caller() if _is_guarding else None
    if owner and owner.own and owner.own.variables and turns.is_in_step(owner):
        turns.stay_alone(owner, "a variable for a child process")
    return stock(*args, **kwargs)


def _wrap_start_methods(context: ModuleType) -> None:
    """A fork server gives every child the surroundings in which it was started, so it serves only the task's own."""
    spawn, serve = _wrapped(context.SpawnProcess._Popen, _spawn), context.ForkServerProcess._Popen
    context.SpawnProcess._Popen = staticmethod(spawn)
    context.ForkServerProcess._Popen = staticmethod(
        lambda it: (spawn if turns.alone or _own_variables() else serve)(it)
    )


def in_callers_surroundings(function: Any) -> Any:
    """For a pool's process, which has the variables and the directory of whoever started it or used it last."""
    if not (_changed_names or _has_left_directory):
        return function
    variables = {name: os.environb.get(name) for name in _changed_names.copy()}
    return partial(_call_in, variables, _directory() if _has_left_directory else None, function)


def _call_in(
    variables: dict[bytes, bytes | None], directory: str | None, function: Any, /, *args: Any, **kwargs: Any
) -> Any:
    for name, value in variables.items():
        _set_for_all(name, value)
    if directory is not None:
        _DIRECTORY.write(directory)
    return function(*args, **kwargs)


def _in_child() -> None:
    """An item's child has the process to itself. A worker goes on guarding it, for one item after another."""
    global _is_guarding
    if not _is_guarding:
        return turns.begin(None)
    owner = caller()
    own = dict(owner.own.variables) if owner and owner.own else {}
    if turns.alone is not None and turns.alone is not owner:
        turns.changed = threading.Condition()
        turns.end()
    turns.begin(None)
    _is_guarding = owner is None
    for name, value in own.items():
        _set_for_all(name, value)


# -- Installing


def _wrapped(stock: Any, ours: Callable[..., Any]) -> Any:
    @wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return ours(stock, *args, **kwargs)

    return wrapper


def _wrap(owner: Any, name: str, ours: Callable[..., Any]) -> None:
    setattr(owner, name, _wrapped(getattr(owner, name), ours))


@cache
def _install() -> None:
    for environ in (os.environ, os.environb):
        object.__setattr__(environ, "__class__", _Environ)
    _wrap(subprocess.Popen, "__init__", _popen)
    for redirect, setting in ((contextlib.redirect_stdout, _STDOUT), (contextlib.redirect_stderr, _STDERR)):
        for name in ("__enter__", "__exit__"):
            _wrap(redirect, name, partial(_set, setting, None))
    functions: dict[Any, Callable[..., Any]] = {
        os.chdir: partial(_set, _DIRECTORY, _is_same_directory),
        os.fchdir: partial(_set, _DIRECTORY, _is_same_directory),
        os.umask: partial(_set, _UMASK, None),
        os.putenv: _putenv,
        os.unsetenv: _putenv,
        os.system: _spawn,
        locale.setlocale: _set_locale,
        socket.setdefaulttimeout: partial(_set, _TIMEOUT, lambda seconds: seconds == socket.getdefaulttimeout()),
    }
    _replace_everywhere(functions)
    os.supports_fd.add(os.chdir)
    wrapt.register_post_import_hook(_wrap_start_methods, "multiprocessing.context")
    os.register_at_fork(after_in_child=_in_child)


def _replace_everywhere(functions: dict[Any, Callable[..., Any]]) -> None:
    """A Dag file has had its ``from os import chdir`` by now."""
    wrappers = {stock.__name__: (stock, _wrapped(stock, ours)) for stock, ours in functions.items()}
    for stock, wrapper in wrappers.values():  # Pickle finds a function by these names.
        wrapper.__module__ = {"posix": "os", "_socket": "socket"}.get(stock.__module__, stock.__module__)
    names = wrappers.keys()
    for module_name, module in list(sys.modules.items()):
        if type(module) is ModuleType and module_name not in ("posix", "_socket"):
            for name in names & vars(module).keys():
                if vars(module)[name] is wrappers[name][0]:
                    vars(module)[name] = wrappers[name][1]
