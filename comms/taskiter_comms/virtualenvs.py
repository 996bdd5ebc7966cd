"""Gives the child of a virtualenv or external-Python operator a socket of its own."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any


def give_socket(wrapped: Callable[..., Any], _: Any, args: Any, kwargs: Any) -> Any:
    adapter = sys.modules.get("taskiter_comms.adapter")  # Imported only once a channel is switched on.
    link = adapter and adapter.current_link()
    if not link:
        return wrapped(*args, **kwargs)

    def run(cmd: Any, cwd: Any = None, env: Any = None, *more: Any, **options: Any) -> Any:
        # The child may have Airflow without this package, so it is told in Airflow's own way.
        with link.address.inheritable_socket() as descriptor:
            env = {**(os.environ if env is None else env), "__AIRFLOW_SUPERVISOR_FD": str(descriptor)}
            return wrapped(cmd, cwd, env, *more, **options)

    return run(*args, **kwargs)
