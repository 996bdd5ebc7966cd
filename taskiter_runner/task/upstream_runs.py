"""
Digests that change when a task before this one runs again, or when a source gets other arguments.

Airflow tells a task nothing of another's tries but how long the last one took. An iterated task says more in its
account, by which a rerun of chosen items does not count.
"""

from __future__ import annotations

import logging
from typing import Any

from taskiter_runner.inputs.calls import GeneratorCall
from taskiter_runner.inputs.fingerprinter import Fingerprinter
from taskiter_runner.items.parent import Parent
from taskiter_runner.sdk.masking import describe
from taskiter_runner.sdk.shapes import is_iterated
from taskiter_runner.sdk.upstreams import durations_in_run
from taskiter_runner.storage.basis import bounded, upstream_name
from taskiter_runner.storage.results.fetching import accounts_of
from taskiter_runner.storage.xcom_access import XComOwner

log = logging.getLogger("taskiter")


def of(parent: Parent) -> dict[str, str] | None:
    """Return them by what a change of each means, or None if they can't be had."""
    if parent.policy.incremental:  # Its upstreams run again in each Dag run, and that counts for nothing.
        return {}
    try:
        found = {upstream_name(task_id): runs for task_id, runs in _runs(parent).items()}
        if source := parent.recipe.inputs.source:
            found["the source or its arguments have changed"] = _rendered(source, parent.context)
        digest = Fingerprinter("name", on_read=parent.stop.check).digest
        return bounded({name: digest(each)[:12] for name, each in found.items()}, "an upstream task has run again")
    except Exception as error:
        log.info("A clear will run every item again, as what comes before them can't be noted: %s", describe(error))
        return None


def _runs(parent: Parent) -> dict[str, Any]:
    ti, dag = parent.ti, parent.node.dag
    if not (upstreams := dag.get_task(ti.task_id).get_flat_relatives(upstream=True)):
        return {}
    durations = durations_in_run(ti.dag_id, ti.run_id)
    runs: dict[str, Any] = {task.task_id: durations.get(task.task_id) for task in upstreams}
    for task in filter(is_iterated, upstreams):
        shares_id = task.shares_id if hasattr(type(task), "shares_id") else None
        accounts = accounts_of(XComOwner(ti.dag_id, ti.run_id, runner := shares_id or task.task_id))
        if accounts:
            runs.pop(runner, None)
            runs[task.task_id] = [account.since for account in accounts]
    return runs


def _rendered(call: GeneratorCall, context: Any) -> Any:
    arguments = call.rendered(context).with_each(lambda x: _rendered(x, context) if isinstance(x, GeneratorCall) else x)
    return call.of.name, *arguments
