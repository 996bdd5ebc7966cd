"""
Letting an owner that changes the process run alone.

- Code of an owner runs between `enter` and `leave`. Any number may, unless one is alone or wants to be.
- One that wants to be alone waits until each of the others has left or is waiting too. Meanwhile none enters.
- It stays alone until it leaves or has undone its changes. The process is then as it was.
- In the middle of a change, the items' loop can wait only for other threads, and only briefly. Some waits can't end.
  Either stops the task.

Any thread may call anything. `enter` and `leave` take no lock while nobody wants to be alone: one side adds itself
and then reads `_is_contended`, and the other sets that and then looks who is there.
"""

from __future__ import annotations

import asyncio
import dis
import logging
import os
import threading
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import aclosing, asynccontextmanager, closing, contextmanager, suppress
from threading import get_ident
from types import FrameType
from typing import Any, NoReturn, TypeVar

from taskiter_runner.core.ambient.owners import SOURCE, Owner, Setting, caller
from taskiter_runner.core.frames import current_frames
from taskiter_runner.core.stop import Stop, Stopped

T = TypeVar("T")

log = logging.getLogger("taskiter")

SECONDS_AT_A_LOCK = 10.0
"""How long all those that are waited for may stand at a lock, or run on after their timeout."""
SECONDS_WITHOUT_AN_END = 600.0
"""How long a wait may last in which none of the others ends, unless the one that is alone is at work."""

_END: Any = object()

variables: dict[bytes, bytes] = vars(os.environ)["_data"]
"""The task's own environment."""
stop: Stop | None = None
alone: Owner | None = None
replaced: dict[Setting, Any] = {}
"""The task's own value of each setting that the owner who is alone has touched."""
changed = threading.Condition()
"""Held for any change to the process."""

_inside: dict[Owner, int] = {}
"""With the thread on which each has entered."""
_queue: list[Owner] = []
"""Those inside that wait to be alone."""
_parked: list[Owner] = []
"""Those inside that wait for the queue to empty."""
_guests: set[Owner] = set()
"""Those that are inside only for a change that they have made outside a step."""
_abandoned: set[Owner] = set()
_sleepers: list[tuple[asyncio.AbstractEventLoop, asyncio.Future[None]]] = []
_environ = os.environ
_is_contended = False
_last_change = ""
_moved_at = _seen_busy_at = _looked_at = 0.0


# -- Steps


def enter(owner: Owner) -> None:
    """It may wait, and then raise `Stopped`. Either way `leave` must follow."""
    _inside[owner] = get_ident()
    if _is_contended or owner.own is not None:
        _wait(_entry(owner))


def try_to_enter(owner: Owner) -> bool:
    """For a loop. If this says no, `finish_entering` must follow."""
    _inside[owner] = get_ident()
    return not _is_contended and owner.own is None


async def finish_entering(owner: Owner) -> None:
    loop, waits = asyncio.get_running_loop(), _entry(owner)
    try:
        while True:
            with changed:
                if next(waits, _END) is _END:
                    return
                _sleepers.append((loop, woken := loop.create_future()))
            await asyncio.wait([woken], timeout=1)
    finally:
        with changed:
            waits.close()


async def until_uncontended() -> None:
    if _is_contended:
        async with atake(Owner()):
            pass


def leave(owner: Owner, *, goes_on: bool = False) -> None:
    """:param goes_on: Whether the threads that it has started stay its own."""
    if os.environ is not _environ:
        _put_environ_back(owner)
    if owner.own is None:
        _inside.pop(owner, None)
        if not _is_contended:
            return
    with changed:
        _inside.pop(owner, None)
        _guests.discard(owner)
        _abandoned.discard(owner)
        if owner.own is not None and not goes_on:
            owner.own.steps_ended += 1
        if alone is owner:
            _restore(owner)
        _move_on()


def abandon(owner: Owner) -> None:
    """Its step has timed out, and may never leave."""
    with changed:
        if owner in _inside:
            owner.owned()
            _abandoned.add(owner)


def seconds_waited(owner: Owner) -> float:
    if (own := owner.own) is None:
        return 0.0
    with changed:
        return own.waited + (0.0 if own.waiting_since is None else time.monotonic() - own.waiting_since)


@contextmanager
def take(owner: Owner) -> Iterator[None]:
    """A step that is not the engine's, such as a callback."""
    if owner in _inside:  # Its step has timed out and still runs.
        yield
        return
    try:
        try:
            if not is_on_the_loop():
                enter(owner)
        except Stopped:
            raise RuntimeError("the task was stopped while an item had the process to itself") from None
        yield
    finally:
        leave(owner)


def in_turn(function: Callable[..., T], /, *args: Any) -> T:
    """Call what is no step, but may use a relative path. On the loop, or after a stop, it does not wait."""
    if (owner := caller() or Owner()) in _inside:
        return function(*args)
    _guests.add(owner)
    try:
        if not try_to_enter(owner) and not is_on_the_loop() and [*_inside.values()].count(get_ident()) == 1:
            with suppress(Stopped):
                _wait(_entry(owner))
        return function(*args)
    finally:
        leave(owner, goes_on=True)
        _guests.discard(owner)
        if owner.own is not None:
            owner.own.waited = 0.0  # No timeout was running.


@contextmanager
def standing_aside() -> Iterator[None]:
    """Around a wait for what a sibling may hold. If the item has no other thread, that one may be alone."""
    owner = caller()
    is_idle = owner and _inside.get(owner) == get_ident() and not (owner.own and owner.own.has_helpers)
    if owner is None or not is_idle or alone is owner or is_on_the_loop():
        yield
        return
    with changed:
        _parked.append(owner)
        _move_on()
    try:
        yield
    finally:
        with changed:
            with suppress(ValueError):  # Its try has ended.
                _parked.remove(owner)
            if _is_contended:
                _wait(_waiting(owner, _parked, lambda: not _is_contended))


@asynccontextmanager
async def atake(owner: Owner) -> AsyncIterator[None]:
    try:
        if not try_to_enter(owner):
            await finish_entering(owner)
        yield
    finally:
        leave(owner)


def of_source(values: Generator[Any]) -> Generator[Any]:
    """Make each read a step. Like an upstream task, a source keeps its changes to itself. Closing this closes it."""
    with _new_source() as owner, closing(values):
        while True:
            try:
                enter(owner)
                value = next(values, _END)
            finally:
                leave(owner, goes_on=True)
            if value is _END:
                return
            yield value


async def of_async_source(values: AsyncGenerator[Any]) -> AsyncGenerator[Any]:
    with _new_source() as owner:
        async with aclosing(values):
            while True:
                try:
                    if not try_to_enter(owner):
                        await finish_entering(owner)
                    value = await anext(values, _END)
                finally:
                    leave(owner, goes_on=True)
                if value is _END:
                    return
                yield value


@contextmanager
def _new_source() -> Iterator[Owner]:
    SOURCE.set(owner := Owner())
    owner.name = "the source"
    try:
        yield owner
    finally:  # It may have made a change as it was closed.
        leave(owner, goes_on=True)
        SOURCE.set(None)


# -- Changes


def is_in_step(owner: Owner) -> bool:
    return owner in _inside and owner not in _guests


def stay_alone(owner: Owner, what: str) -> None:
    global _last_change
    with changed:
        if alone is not owner:
            if not _last_change and len(_inside) > 1:
                log.info('It changes %s, so it runs alone. With run_in="process" such items run side by side', what)
            _last_change = f"{owner.name} changes {what}"
            if owner not in _inside:
                _inside[owner] = get_ident()
                _guests.add(owner)
            _wait(_going_alone(owner))


@contextmanager
def changing(owner: Owner, what: str) -> Iterator[None]:
    """Wait until the owner is alone, for it to change the process. If that undoes its last change, let others go on."""
    with changed:
        stay_alone(owner, what)
        try:
            yield
        finally:
            is_undone = all(each.read() == value for each, value in replaced.items())
            if is_undone and not any(map(needs_the_process, owner.owned().variables)):
                _step_back(owner)


def put(name: bytes, value: bytes | None) -> None:
    """Set a variable where C libraries read it."""
    _unsetenv(name) if value is None else _putenv(name, value)


def refuse(cause: str) -> NoReturn:
    if stop is None:
        raise _refusal(cause)
    stop.set(_refusal(cause))
    raise Stopped


def _refusal(cause: str) -> RuntimeError:
    return RuntimeError(f'{cause}. Items share one process; give each its own with ItemPolicy(run_in="process")')


def _put_environ_back(owner: Owner) -> None:
    """Nothing notices ``os.environ = ...`` as it happens."""
    with changed:
        other, os.environ = os.environ, _environ
        had_company = alone is not owner and bool(_inside.copy().keys() - {owner})
        as_bytes = {os.fsencode(str(name)): os.fsencode(str(value)) for name, value in list(other.items())}
        if stop is not None and had_company and other is not _environ and as_bytes != variables:
            stop.set(_refusal("os.environ was replaced while several items were running; change it in place"))


def needs_the_process(name: bytes) -> bool:
    """Airflow's variables, and one that EksHook sets for botocore, are read by Python and child processes alone."""
    return not name.startswith((b"AIRFLOW", b"_AIRFLOW", b"__AIRFLOW", b"AWS_STS_REGIONAL_ENDPOINTS"))


def begin(flag: Stop | None) -> None:
    """For a try, or a forked process, in which no step has begun."""
    global stop, alone, changed, _is_contended, _last_change, _environ
    _environ = os.environ
    stop, alone, changed, _is_contended, _last_change = flag, None, threading.Condition(), False, ""
    for each in (replaced, _inside, _queue, _parked, _guests, _abandoned, _sleepers):
        each.clear()


def end() -> None:
    """Undo the changes of a step that has outlived its try."""
    with changed:
        if alone is not None:
            _restore(alone)


_putenv, _unsetenv = os.putenv, os.unsetenv


def _step_back(owner: Owner) -> None:
    if owner in _guests:
        return leave(owner, goes_on=True)
    _restore(owner)
    _move_on()
    if not is_on_the_loop():  # Or a brief change would keep all who want to make one waiting for the rest of its step.
        _wait(_waiting(owner, _parked, lambda: not _is_contended or alone is owner))


def _apply(owner: Owner) -> None:
    own = owner.owned()
    for name, value in own.variables.items():
        put(name, value)
    if b"TZ" in own.variables:
        time.tzset()
    for setting, value in own.settings.items():
        replaced[setting] = setting.read()
        with suppress(OSError, TypeError):  # The directory has gone.
            setting.write(value)


def _restore(owner: Owner) -> None:
    global alone
    own, alone = owner.owned(), None
    for name in own.variables:
        put(name, variables.get(name))
    time.tzset()
    own.settings = {each: value for each in replaced if (value := each.read()) != replaced[each]}
    while replaced:
        setting, value = replaced.popitem()
        setting.write(value)


# -- Waits. Each is a generator that runs under the lock, and yields for as long as it must wait.


def _wait(waits: Generator[None]) -> None:
    deadline = time.monotonic() + SECONDS_AT_A_LOCK
    with changed:
        try:
            for _ in waits:
                if is_on_the_loop() and (time.monotonic() > deadline or get_ident() in map(_inside.get, _running())):
                    refuse(f"{_last_change} while other items are running, and async code can't wait for them")
                changed.wait(0.2)
        finally:
            waits.close()


def _entry(owner: Owner) -> Generator[None]:
    own = owner.own
    if own is not None and (own.settings or any(map(needs_the_process, own.variables))):
        yield from _going_alone(owner)
    elif _is_contended:
        yield from _waiting(owner, _parked, lambda: not _is_contended)


def _going_alone(owner: Owner) -> Generator[None]:
    def has_turn() -> bool:
        global alone
        if owner not in _inside:
            raise RuntimeError("this thread waited to change the process, and its item has ended meanwhile")
        if alone is None and not _running():
            alone = owner
            _apply(owner)
        return alone is owner

    return _waiting(owner, _queue, has_turn)


def _waiting(owner: Owner, among: list[Owner], is_over: Callable[[], bool]) -> Generator[None]:
    own = owner.owned()
    among.append(owner)
    _move_on(wakes=among is _parked)
    own.waiting_since = own.waiting_since or time.monotonic()
    try:
        while not is_over():
            _check_that_it_can_end()
            yield
    finally:
        if owner in among:
            among.remove(owner)
        if own.waiting_since is not None:
            own.waited, own.waiting_since = own.waited + time.monotonic() - own.waiting_since, None
        if _is_contended and alone is None and not _queue:
            _move_on()


def _running() -> set[Owner]:
    return {alone} if alone else _inside.copy().keys() - {*_queue, *_parked}


def _move_on(*, wakes: bool = True) -> None:
    global _is_contended, _moved_at, _seen_busy_at
    _is_contended = bool(alone or _queue)
    _moved_at = _seen_busy_at = time.monotonic()
    if wakes and not (_is_contended and _running()):
        changed.notify_all()
        while _sleepers:
            loop, woken = _sleepers.pop(0)
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(woken.set_result, None)


def _check_that_it_can_end() -> None:
    global _looked_at, _seen_busy_at, _moved_at
    if stop is not None:
        stop.check()
    if (now := time.monotonic()) < _looked_at + 0.1 or not (running := _running()):
        return
    _looked_at, frames = now, current_frames()
    places = [frames.get(_inside.get(each, 0)) for each in running - _abandoned]
    if not all(map(_is_at_a_lock, places)):
        _seen_busy_at = now
    if alone and not any(each and each.f_code.co_filename == threading.__file__ for each in places):
        _moved_at = now
    if now - _seen_busy_at > SECONDS_AT_A_LOCK:
        why = "waits for a lock" if places else "has timed out and still runs"
        refuse(f"{_last_change}, which takes running alone, but {running.pop().name} {why}")
    if now - _moved_at > SECONDS_WITHOUT_AN_END:
        refuse(f"{_last_change}, which takes running alone, but {running.pop().name} does not end")


def _is_at_a_lock(frame: FrameType | None) -> bool:
    """A lock is written in C, so a thread that waits for one stands at its caller's ``with`` or ``acquire()``."""
    if frame is not None and frame.f_code is threading.Condition.wait.__code__:
        return frame.f_back is not None and frame.f_back.f_code.co_qualname == "Semaphore.acquire"
    if frame is None:
        return False
    line = [each for each in dis.get_instructions(frame.f_code) if _line_of(each) == frame.f_lineno]
    if any(each.opname == "BEFORE_WITH" and each.offset == frame.f_lasti for each in line):
        return True
    return any(each.argval == "acquire" or each.opname == "LOAD_SPECIAL" for each in line)


def _line_of(instruction: dis.Instruction) -> int | None:
    return instruction.positions and instruction.positions.lineno


def is_on_the_loop() -> bool:
    return asyncio._get_running_loop() is not None and threading.current_thread().name == "taskiter-run"
