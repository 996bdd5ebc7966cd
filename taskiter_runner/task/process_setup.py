"""What a process changes about itself for as long as it runs a task's items."""

from __future__ import annotations

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from operator import attrgetter

from taskiter_runner.core import current
from taskiter_runner.core.ambient import changes, threads
from taskiter_runner.items import libraries
from taskiter_runner.items.hooks.start import hooks_reused
from taskiter_runner.sdk import execution, process
from taskiter_runner.sdk.isolation import named
from taskiter_runner.sdk.log_stream import quick_log_stream
from taskiter_runner.task.job import Job

_wish_of = attrgetter("builder.parent.policy.reuse_hooks")


@contextmanager
def set_up_for_items(job: Job) -> Iterator[None]:
    """For the main thread of the task, and of a worker that is not forked from it."""
    current.lookups = job.lookups
    gc.freeze()  # Airflow's own objects would make each full collection take a tenth of a second.
    process.log_any_text()
    if execution.has_own_process() and any(not step.node.do_xcom_push for step in job.steps):
        process.give_back_large_blocks()
    named.objects.clear()
    threads.install()
    libraries.install()
    try:
        with process.guarded_forks(), quick_log_stream(), changes.guarded(job.stop), hooks_reused(_wish_of):
            yield
    finally:
        gc.unfreeze()
        current.lookups = None
