"""Awaiting a blocking read without the loop's default executor, which the caller's own work may have filled."""

from __future__ import annotations

import asyncio
import contextvars
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar

T = TypeVar("T")


def in_background(function: Callable[..., T], *args: Any) -> Future[T]:
    return _executor(os.getpid()).submit(contextvars.copy_context().run, function, *args)


async def offloaded(function: Callable[..., T], *args: Any) -> T:
    return await asyncio.wrap_future(in_background(function, *args))


@cache
def _executor(_pid: int) -> ThreadPoolExecutor:
    """One for each process: a forked child has none of its parent's threads."""
    return ThreadPoolExecutor(8, thread_name_prefix="taskiter-read")
