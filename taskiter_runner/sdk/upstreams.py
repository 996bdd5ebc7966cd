"""What Airflow can say about an upstream task: where it stands in the Dag, its instances, and its stored values."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from airflow.sdk.exceptions import AirflowRuntimeError
from airflow.sdk.execution_time import comms

from taskiter_runner.sdk import xcoms

_UNFINISHED = ["null", "scheduled", "queued", "running", "restarting", "up_for_retry", "up_for_reschedule", "deferred"]
_RULES_THAT_DO_NOT_WAIT = ("always", "one_success", "one_failed", "one_done")


class MappedUpstream:
    """The requests behind a `LazyXComSequence`. It does not keep that sequence alive."""

    def __init__(self, sequence: Any) -> None:
        self._sequence: Callable[[], Any] = weakref.ref(sequence)
        self._ti = ti = sequence._ti
        source = sequence._xcom_arg
        self.task_id: str = source.operator.task_id
        self._run = {"dag_id": source.operator.dag_id, "run_id": ti.run_id}
        self._address = {**self._run, "task_id": self.task_id, "key": source.key}
        if is_previous_pass := xcoms.reads_previous_pass(sequence):
            self._address["previous_iteration"] = True
        # Only on a worker has a task instance a bundle. The Dag processor would leave some of these requests
        # unanswered, and under `airflow tasks test` the upstream never runs.
        self.knows_instances = hasattr(ti, "bundle_instance") and not is_previous_pass

    @property
    def was_awaited(self) -> bool:
        """Whether the reader was started only once every instance had finished."""
        task = self._ti.task
        waits = task.trigger_rule not in _RULES_THAT_DO_NOT_WAIT
        return waits and self.task_id in task.upstream_task_ids and not is_in_loop(task)

    def length(self) -> int:
        """Return what ``len()`` of the sequence says, which is counted once."""
        return len(self._sequence())

    def count_values(self) -> int:
        return int(xcoms.send(comms.GetXComCount(**self._address)).len)

    def fetch(self, part: slice) -> list[Any]:
        request = comms.GetXComSequenceSlice(start=part.start, stop=part.stop, step=part.step, **self._address)
        if not isinstance(reply := xcoms.send(request), comms.XComSequenceSliceResult):
            raise RuntimeError(f"could not read the values of {self.task_id}: {reply!r}")
        return reply.root

    def count_instances(self, *, unfinished: bool = False) -> int:
        request = comms.GetTICount(
            dag_id=self._run["dag_id"],
            run_ids=[self._run["run_id"]],
            task_ids=[self.task_id],
            states=_UNFINISHED if unfinished else None,
        )
        return int(xcoms.send(request).count)

    def finished_tries(self) -> set[tuple[int, float | None]]:
        """Return each finished instance's index and duration, which is all that tells one try of it from the next."""
        return durations_in_run(**self._run).get(self.task_id, set())


def durations_in_run(dag_id: str, run_id: str) -> dict[str, set[tuple[int, float | None]]]:
    """Return the map index and the duration of each finished task instance, by task id."""
    durations: dict[str, set[tuple[int, float | None]]] = {}
    for each in xcoms.send(comms.GetTaskBreadcrumbs(dag_id=dag_id, run_id=run_id)).breadcrumbs:
        durations.setdefault(each["task_id"], set()).add((each["map_index"], each["duration"]))
    return durations


def is_timeout(error: Exception) -> bool:
    """Say whether a request failed because the client, or a proxy, would not wait for the reply."""
    detail = (error.error.detail if isinstance(error, AirflowRuntimeError) else None) or {}
    if detail.get("exception_type") == "HTTPStatusError":  # A proxy's answer, which is not JSON.
        return "504" in detail.get("message", "").partition(" for url")[0]
    return detail.get("exception_type") == "ReadTimeout" or detail.get("status_code") == 504


def is_in_loop(task: Any) -> bool:
    """There, the states that Airflow reports are those of the latest pass, which need not be this task's."""
    loops = sys.modules.get("airflow.sdk.definitions._internal.loop")
    return loops is not None and loops.get_enclosing_loop(task) is not None
