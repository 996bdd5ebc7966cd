"""Telling code that sets the process up on first use. Later items skip it, and count on what it has done."""

from __future__ import annotations

import dis
from functools import lru_cache
from inspect import CO_VARARGS, CO_VARKEYWORDS
from itertools import pairwise
from types import CodeType, FrameType

_WRAPPERS = ("taskiter_runner.core.ambient.", "taskiter_runner.items.libraries")


def runs_once(frame: FrameType | None) -> bool:
    """Say whether this is within a function that takes no arguments, and that is cached or guarded by a global."""
    while frame is not None and not _calls_users_code(frame):
        code = frame.f_code
        if code.co_name in ("__enter__", "__exit__", "__aenter__", "__aexit__"):  # The change is brief.
            return False
        if _is_given_nothing(code) and (_is_cached(frame) or _has_guard(code)):
            return True
        frame = frame.f_back
    return False


def _calls_users_code(frame: FrameType) -> bool:
    module = str(frame.f_globals.get("__name__"))
    return module.startswith("taskiter_runner.") and not module.startswith(_WRAPPERS)


def _is_given_nothing(code: CodeType) -> bool:
    """Then it can't set anything that is one item's."""
    has_arguments = code.co_argcount or code.co_kwonlyargcount or code.co_flags & (CO_VARARGS | CO_VARKEYWORDS)
    return not (has_arguments or code.co_freevars or "get_current_context" in code.co_names)


def _is_cached(frame: FrameType) -> bool:
    return hasattr(type(frame.f_globals.get(frame.f_code.co_name)), "cache_info")


@lru_cache(maxsize=256)
def _has_guard(code: CodeType) -> bool:
    """It assigns a global that it tests, or sets one to True."""
    stored, guards = set(), set()
    for first, second in pairwise(dis.get_instructions(code)):
        if second.opname == "STORE_GLOBAL":
            stored.add(second.argval)
            if first.argval is True:
                guards.add(second.argval)
        elif first.opname == "LOAD_GLOBAL" and second.opname.startswith(("POP_JUMP", "TO_BOOL")):
            guards.add(first.argval)
    return not stored.isdisjoint(guards)
