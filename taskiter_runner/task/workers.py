"""
Where worker processes come from.

They are forked from the task if that is safe. Beside a library's threads it is not, and they are then forked from a
fresh interpreter. Each parses the Dag file and resolves the partial arguments itself, as a mapped task instance would.
"""

from __future__ import annotations

import logging
import mmap
import signal
from contextlib import ExitStack
from functools import partial
from typing import Any

from taskiter_runner.engine.processes import foreign_threads, wire
from taskiter_runner.engine.processes.pool import Pool
from taskiter_runner.engine.processes.server import ForkServer, Work, WorkerPipes
from taskiter_runner.engine.processes.worker import Worker, new_last_write, refuse_to_serve
from taskiter_runner.report.attribution import attribute_output
from taskiter_runner.sdk import execution, forked
from taskiter_runner.task.process_setup import set_up_for_items
from taskiter_runner.task.steps import Steps

log = logging.getLogger("taskiter")

_MOST_NAMED = 5


def start_pool(steps: Steps) -> Pool:
    parent, has_own_process = steps.builder.parent, execution.has_own_process()
    builders = [factory.builder for factory in steps.in_processes.values()]
    # Under dag.test(), Airflow and the test runner have Python threads of their own here.
    threads = (foreign_threads.of_python() if has_own_process else set()) or foreign_threads.native()
    if not threads:
        wire.note_classes()
        return Pool(builders, ForkServer.forked(Worker(steps.in_processes, new_last_write()).serve))
    cause = f"the task has threads ({', '.join(sorted(threads)[:_MOST_NAMED])}) that a forked worker would lack"
    if not has_own_process:  # A fresh interpreter would lack the caller's mocks, and call the real services.
        raise RuntimeError(
            f'{parent.name} can\'t use run_in="process" under dag.test() or run_task(), as {cause}. '
            'Start those threads only inside items, or test with run_in="thread"'
        )
    from taskiter_runner.sdk import startup

    log.info("Each worker process parses the Dag file itself, as %s", cause)
    classes = wire.name_classes(parent.node.dag)
    make_work = partial(_prepare, startup.details_of(parent.ti), classes, forked.secrets(), cause)
    return Pool(builders, ForkServer.fresh(make_work))


def _prepare(details: Any, classes: wire.ClassNames, secrets: list[str], cause: str) -> Work:
    """In the fresh interpreter."""
    from taskiter_runner.sdk import startup

    startup.prepare_interpreter()
    forked.mask_here(secrets)
    return partial(_parse_and_serve, details, classes, new_last_write(), cause)


def _parse_and_serve(
    details: Any, classes: wire.ClassNames, last_write: mmap.mmap, cause: str, pipes: WorkerPipes
) -> None:
    from taskiter_runner.sdk import startup

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    with ExitStack() as stack:
        try:
            forked.take_own_log_stream()
            context = stack.enter_context(startup.parsed_again(details))
            job = context["task"].job_for(context)
            stack.enter_context(set_up_for_items(job))
            worker = Worker(Steps(job).in_processes, last_write)
            wire.match_classes(classes, job.node.dag)
            attribute_output(job.shown_name)
        except Exception as error:
            refusal = RuntimeError(
                f'With run_in="process", each worker has to parse the Dag file again, as {cause}. '
                f"That failed: {error}. Start those threads only inside items, or let several processes parse the file"
            )
            refusal.__cause__ = error
            return refuse_to_serve(pipes, refusal)
        worker.serve(pipes)
