"""Whether the teardown of an iterated setup has anything to free. The scheduler can't tell, so the worker does."""

from __future__ import annotations

from typing import Any

from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException

from taskiter_runner.sdk.shapes import is_group_read_from_outside, is_iterated
from taskiter_runner.storage.results.fetching import accounts_of
from taskiter_runner.storage.results.pulling import runners_of


def require_a_setup(ti: Any, setups: list[Any]) -> None:
    """Raise unless Airflow would run the teardown, were each item of a setup a task instance."""
    states = {setup.task_id: _states(ti, setup.task_id, _own_index(ti, setup)) for setup in setups}
    everyones = {state for each in states.values() for state in each}
    if "success" in everyones or any(_may_have_made_something(ti, each) for each in setups if is_iterated(each)):
        return
    names = " or ".join(sorted(states))
    # The scheduler would have ended it, with no callback and no email.
    ti.task.on_failure_callback, ti.task.on_skipped_callback = [], []
    if everyones <= {"skipped"}:
        raise AirflowSkipException(f"There is nothing to tear down, as {names} was skipped")
    if hasattr(ti.task, "partial_kwargs"):
        ti.task.partial_kwargs["email_on_failure"] = False
    else:
        ti.task.email_on_failure = False
    # A worker can't mark it upstream_failed, and to the tasks after it this is the same.
    raise AirflowFailException(f"{ti.task_id} did not run, as nothing of its setup succeeded; see the log of {names}")


def _may_have_made_something(ti: Any, setup: Any) -> bool:
    """Also where its account can't tell, as after a kill, a timeout or another error that is no item's."""
    holder, map_index = runners_of(setup, ti)
    if not (failed := _states(ti, holder.task_id, map_index).count("failed")) and holder.task_id == setup.task_id:
        return False
    accounts = accounts_of(holder, map_index)
    if any(account.result.records.get("success") for account in accounts):
        return True
    return sum(account.state == "failed" and account.error is None for account in accounts) < failed


def _own_index(ti: Any, setup: Any) -> int | None:
    is_sibling = setup.get_closest_mapped_task_group() and not is_group_read_from_outside(setup, ti.task)
    return ti.map_index if is_sibling else None


def _states(ti: Any, task_id: str, map_index: int | None) -> list[str | None]:
    found = ti.get_task_states(ti.dag_id, map_index, task_ids=[task_id], run_ids=[ti.run_id]).get(ti.run_id, {})
    return [state for state in found.values() if state != "removed"]
