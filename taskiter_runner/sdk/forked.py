"""What a forked worker needs of the SDK's logging: a stream of its own, and the task to mask what it masks."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from typing import Any

import structlog
from airflow.sdk.execution_time import comms

from taskiter_runner.sdk import execution, features


def take_own_log_stream() -> None:
    """On a shared stream, the long lines of two processes run into each other. Loggers keep the descriptor's number."""
    stream = getattr(structlog.get_config()["logger_factory"], "io", None)
    if stream is not None and execution.has_own_process():
        (descriptor,) = execution.channel().send(comms.ResendLoggingFD()).fds
        os.dup2(descriptor, stream.fileno(), inheritable=False)
        os.close(descriptor)


class NewSecrets:
    """For one thread at a time."""

    def __init__(self) -> None:
        self._known = set(_masker().patterns)

    def take(self) -> list[str]:
        """Return the secrets that this process has come to mask since the last call."""
        patterns = _masker().patterns
        if len(patterns) == len(self._known):
            return []
        new = patterns - self._known
        self._known |= new
        return _unescaped(new)


def secrets() -> list[str]:
    """Return all that this process masks."""
    return _unescaped(_masker().patterns)


def count_of_secrets() -> int | None:
    """It grows whenever this process comes to mask another. None if that can't be told."""
    return len(_masker().patterns) if features.works(features.PROCESSES) else None


def mask_here(secrets: Sequence[str]) -> None:
    """The supervisor has heard of them from the other process."""
    if secrets:
        _masker().add_mask([*secrets])


def _unescaped(patterns: set[str]) -> list[str]:
    return [re.sub(r"\\(.)", r"\1", pattern, flags=re.DOTALL) for pattern in patterns]


def _masker() -> Any:
    from airflow.sdk._shared.secrets_masker import _secrets_masker  # Tasks that fork no worker must do without it.

    return _secrets_masker()
