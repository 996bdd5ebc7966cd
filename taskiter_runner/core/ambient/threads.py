"""
Passing an item on to its threads, timers and jobs.

- A thread is its starter's, and a job or its callback its submitter's, until the step ends that they came from.
- A thread or an asyncio task that takes work from a queue which others fill is nobody's, and nor is a thread that a
  resource has started. To put back what one has taken, as with a pool of clients, is not to fill the queue.

The wrappers stay for the life of the process, and call straight through while it does not iterate.
"""

from __future__ import annotations

import asyncio
import dis
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache, partial, wraps
from itertools import pairwise
from types import CodeType, ModuleType
from typing import Any

import wrapt

from taskiter_runner.core import current
from taskiter_runner.core.ambient import changes, turns
from taskiter_runner.core.ambient.owners import SOURCE, WORK, Job, Owner, Work, caller, is_shared_thread
from taskiter_runner.core.current import CURRENT

_POOL_METHODS = ("apply_async", "map", "map_async", "starmap", "starmap_async", "imap", "imap_unordered")
_MANY, _TAKEN = object(), object()

_users: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
"""For a queue or a pool of processes: the `Own` of the only owner that has given it work, or `_MANY`."""


@cache
def install() -> None:
    _wrap(threading.Thread, "start", _start)
    _wrap(ThreadPoolExecutor, "submit", _submit)
    _wrap(Future, "add_done_callback", _add_done_callback)
    _wrap(queue.Queue, "put", _put)
    _wrap(queue.Queue, "get", _get)
    _wrap(threading.Semaphore, "acquire", _acquire)
    _wrap(threading.Semaphore, "__enter__", _acquire)
    _wrap(asyncio.Queue, "put_nowait", _put)
    _wrap(asyncio.Queue, "get_nowait", _get_on_loop)
    wrapt.register_post_import_hook(_wrap_pools, "multiprocessing.pool")
    wrapt.register_post_import_hook(_wrap_process_executor, "concurrent.futures.process")


def _wrap(owner: type, name: str, ours: Callable[..., Any]) -> None:
    stock = getattr(owner, name)

    @wraps(stock)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return ours(stock, *args, **kwargs) if current.is_iterating else stock(*args, **kwargs)

    setattr(owner, name, wrapper)


def _for_caller(function: Callable[..., Any], *, is_known: bool = True) -> Callable[..., Any]:
    """Return a function that runs for the caller's owner, on whatever thread."""
    is_known = is_known and not is_shared_thread()
    owner, item, source = (caller(), CURRENT.get(), SOURCE.get()) if is_known else (None, None, None)
    work = Work(owner, is_for_the_task=is_known and owner is None)

    def run(*args: Any, **kwargs: Any) -> Any:
        tokens = WORK.set(work), CURRENT.set(item), SOURCE.set(source)
        try:
            return function(*args, **kwargs)
        finally:
            WORK.reset(tokens[0])
            CURRENT.reset(tokens[1])
            SOURCE.reset(tokens[2])

    return run


# -- Threads and executors


def _start(stock: Any, thread: threading.Thread) -> None:
    if thread.name.startswith("taskiter-") or thread.ident is not None:
        return stock(thread)  # type: ignore[no-any-return]
    own_run = vars(thread).get("run")
    is_known = caller() is not None and not any(isinstance(each, queue.SimpleQueue | deque) for each in _shared(thread))
    run = _for_caller(thread.run, is_known=is_known and not _pops_a_global_list(thread))

    def run_once() -> None:
        vars(thread).update(run=own_run) if own_run else vars(thread).pop("run", None)  # It refers to the thread.
        run()

    vars(thread)["run"] = run_once
    stock(thread)


def _shared(thread: threading.Thread) -> Iterator[Any]:
    """Yield what a thread may take others' work from. Queues that are written in C can't be watched, only found."""
    target = getattr(thread, "_target", None) or thread.run
    names = set(getattr(getattr(target, "__code__", None), "co_names", ()))
    if names.isdisjoint(("get", "get_nowait", "popleft", "pop")):
        return
    variables = getattr(target, "__globals__", {})
    attributes = getattr(getattr(target, "__self__", None), "__dict__", {})
    yield from (each[name] for each in (variables, attributes) for name in names if name in each)
    everyones = {id(each) for each in list(variables.values())}
    yield from (each for each in getattr(thread, "_args", ()) if id(each) in everyones)


def _pops_a_global_list(thread: threading.Thread) -> bool:
    target: Any = getattr(thread, "_target", None) or thread.run
    if not isinstance(code := getattr(target, "__code__", None), CodeType) or "pop" not in code.co_names:
        return False
    return any(isinstance(getattr(target, "__globals__", {}).get(name), list) for name in _popped_globals(code))


@lru_cache(maxsize=256)
def _popped_globals(code: CodeType) -> list[str]:
    pairs = pairwise(dis.get_instructions(code))
    return [first.argval for first, second in pairs if first.opname == "LOAD_GLOBAL" and second.argval == "pop"]


def _submit(stock: Any, executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (item := caller()) is None or item is not CURRENT.get():
        return stock(executor, _for_caller(function), *args, **kwargs)
    job, jobs, run = Job(), item.owned().jobs, _for_caller(function)
    # s3transfer drops its own jobs, and waits for each of them to say so.
    may_be_dropped = not type(function).__module__.startswith("s3transfer.")

    def run_job(*args: Any, **kwargs: Any) -> Any:
        job.thread = threading.get_ident()
        try:
            if may_be_dropped and not job.is_wanted:
                raise CancelledError("the item that submitted this job has timed out")
            return run(*args, **kwargs)
        finally:
            job.thread = None
            jobs.discard(job)

    jobs.add(job)
    return stock(executor, run_job, *args, **kwargs)


def give_up_jobs(owner: Owner) -> list[Job]:
    """Keep what it has submitted so far from starting, and return the jobs that are running."""
    jobs = owner.own.jobs.copy() if owner.own else set()
    for job in jobs:
        job.is_wanted = False
    return [job for job in jobs if job.thread is not None]


def _add_done_callback(stock: Any, future: Any, fn: Any) -> Any:
    """asyncio's callbacks only wake a loop, and the engine adds one for each handover."""
    is_ours = (getattr(fn, "__module__", None) or "").startswith(("asyncio", "taskiter_"))
    return stock(future, fn if is_ours else _for_caller(fn))


# -- Queues


def _note_user(shared: Any, user: Owner | None) -> bool:
    """Say whether this is its only user so far."""
    own = user.owned() if user else _MANY
    if _users.setdefault(shared, own) is not own:
        _users[shared] = _MANY
    return _users[shared] is not _MANY


def _user_of(jobs: Any) -> Owner | None:
    # Connection pools are LIFO, and what they pass between items is no work.
    user = None if isinstance(jobs, queue.LifoQueue | asyncio.LifoQueue) or not jobs.__hash__ else caller()
    return None if isinstance(user, Work) else user


def _put(stock: Any, jobs: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (user := _user_of(jobs)) and (_TAKEN, id(jobs)) not in user.owned().values:
        _note_user(jobs, user)
    return stock(jobs, *args, **kwargs)


def _note_taker(jobs: Any) -> bool:
    """Say whether others have filled the queue."""
    if user := _user_of(jobs):
        user.owned().values[_TAKEN, id(jobs)] = jobs
    own = user and user.own
    return bool(jobs.__hash__) and _users.get(jobs, own) is not own


def _get(stock: Any, jobs: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _aside_if(not jobs._qsize(), *args, **kwargs):
        job = stock(jobs, *args, **kwargs)
    if _note_taker(jobs) and (work := WORK.get()):
        work.share()
    return job


def _acquire(stock: Any, semaphore: Any, /, *args: Any, **kwargs: Any) -> Any:
    with _aside_if(not semaphore._value, *args, **kwargs):
        return stock(semaphore, *args, **kwargs)


def _aside_if(
    is_empty: bool, block: bool = True, timeout: float | None = None, blocking: bool = True
) -> AbstractContextManager[None]:
    return turns.standing_aside() if is_empty and block and blocking and timeout != 0 else nullcontext()


def _get_on_loop(stock: Any, jobs: Any, /) -> Any:
    job = stock(jobs)
    if _note_taker(jobs) and caller() and _is_in_started_task():
        WORK.set(Work(None))
    return job


def _is_in_started_task() -> bool:
    """Say whether this is an asyncio task on the items' loop, and not the one that runs the item itself."""
    if not turns.is_on_the_loop() or (task := asyncio.current_task()) is None:
        return False
    frame = getattr(task.get_coro(), "cr_frame", None)
    return frame is not None and not str(frame.f_globals.get("__name__")).startswith("taskiter_runner.")


def may_work_for_any_item() -> bool:
    """Also true of an asyncio task that has outlived its item's step."""
    return is_shared_thread() or bool((item := CURRENT.get()) and not turns.is_in_step(item) and _is_in_started_task())


# -- Pools


def _wrap_pools(module: ModuleType) -> None:
    def make(stock: Any, pool: Any, /, *args: Any, **kwargs: Any) -> None:
        _note_user(pool, caller())
        stock(pool, *args, **kwargs)

    def give(stock: Any, pool: Any, /, func: Any, *args: Any, **kwargs: Any) -> Any:
        func = _for_caller(func) if isinstance(pool, module.ThreadPool) else _for_processes(pool, func)
        # The callbacks are the last two parameters, and the only others that can be called.
        args = tuple(_for_caller(each) if callable(each) and at > 1 else each for at, each in enumerate(args))
        kwargs.update({name: _for_caller(each) for name, each in kwargs.items() if name.endswith("callback") and each})
        return stock(pool, func, *args, **kwargs)

    _wrap(module.Pool, "__init__", make)
    for name in _POOL_METHODS:
        _wrap(module.Pool, name, give)


def _wrap_process_executor(module: ModuleType) -> None:
    def submit(stock: Any, executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return stock(executor, _for_processes(executor, function), *args, **kwargs)

    _wrap(module.ProcessPoolExecutor, "submit", submit)


def _for_processes(pool: Any, function: Any) -> Any:
    """A forked process has the context of whoever forked it."""
    if _note_user(pool, user := caller()):
        return function
    return changes.in_callers_surroundings(function if user is None else partial(_for_nobody, function))


def _for_nobody(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _for_caller(function, is_known=False)(*args, **kwargs)
