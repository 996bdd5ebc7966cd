"""One plan from its first try to its result, doing between the tries what a scheduler or a user would."""

from __future__ import annotations

import math
import random
from datetime import UTC, datetime
from typing import Any

import msgspec

from taskiter_conformance.chaos import records, verdict
from taskiter_conformance.chaos.journal import step_of
from taskiter_conformance.chaos.late import LateWrites
from taskiter_conformance.chaos.one_try import Broken, Try
from taskiter_conformance.chaos.order import Found
from taskiter_conformance.chaos.plan import API_FAULTS, SHARES, WORK, Plan, Strike
from taskiter_conformance.chaos.rig import Rig

_ENDS = "success", "failed"
_TEMPORARY_KEYS = "taskiter.checkpoint", "taskiter.rerun", "taskiter.copy"
_INPUT_UNREAD = "can't be fingerprinted"
_CHECKPOINT_UNREAD = "The checkpoint can't be read", "Part of the checkpoint can't be restored"


class Trial:
    """For one thread. Of a spread task, the first share is the one that is struck."""

    def __init__(self, rig: Rig, plan: Plan) -> None:
        self.struck: list[Strike] = []
        """The strikes whose moment came."""
        self.late = LateWrites(plan.seed, rig.proxy().forward) if plan.has_late_writes else None
        self.has_upstream_run_again = False
        self._rig = rig
        self._plan = plan
        self._task = "work__shares[0]" if plan.spread else "work"
        self._own = set(plan.own_items)
        self._items: list[list[Any]] = [[number, "first"] for number in range(plan.items)]
        self._first_items = self._items.copy()
        """Those of the try that began the checkpoint."""
        self._shared = list("abcde"[: plan.shared_values])
        self._cleared_upstream: list[tuple[str, int]] = []
        self._promises: list[verdict.Promise] = []
        self._executions: dict[str, int] = {}
        self._ever_finished: set[tuple[int, int]] = set()
        self._failed_last: set[int] = set()
        self._stored_last: set[int] = set()
        self._moved: set[int] = set()
        self._shuffler = random.Random(plan.seed)
        self._have_others_run = False
        self._is_finished = self._reruns_success = False
        self._was_cleared = False
        self._may_leave_keys = False
        self._may_leave_objects = False
        with rig.writing:
            self._run = rig.stack.trigger(plan.dag_id, held=True)
        for position, value in enumerate(self._items) if plan.mapped else [(-1, self._items)]:
            self._write("POST", "items", value, position)
        for position, text in enumerate(self._shared):
            self._write("POST", "shared", text, position)

    def run(self) -> None:
        """Raises `Broken`."""
        plan, state = self._plan, None
        if plan.upstream_runs_again:
            self._run_to_success("prepare")
        for number, strike in enumerate(plan.strikes):
            if plan.rerun and strike is plan.strikes[-1]:
                self._prepare_rerun(state)
            elif state == "success":
                self._clear_success()
            state = self._try(strike, plan.broken if number == 0 and not plan.rerun else [])
            if state != "success" and not self._have_others_run:
                self._change_input(strike)
        if state != "success":
            if plan.upstream_runs_again:
                self._run_upstream_again()
            self._try_cleanly()
        if plan.clears_success:
            self._clear_success()
            self._try_cleanly()
        self._check_nothing_is_kept_twice()
        self._run_other_shares()
        self._land_late_writes()
        if plan.spread:
            self._run_to_success("work")
            self._land_late_writes()
        found = msgspec.json.decode((self._run_to_success("read").folder / "results").read_bytes(), type=list[Found])
        verdict.check_results(found, plan, self._items, self._shared, self._executions)

    def log(self) -> str:
        return self._run.log(self._task)

    def _try(self, strike: Strike | None, broken: list[int]) -> str | None:
        """Run and judge one try. Unless it succeeded, leave the task ready for the next."""
        done = self._done_with(WORK)
        remaining = [number for number, _ in self._items if number in self._own and number not in done]
        tried = Try(self._rig, self._plan, strike, remaining)
        if self._was_cleared and self._plan.source and self._items != self._first_items:
            self._promises, self._first_items = [], self._items.copy()  # The source has other arguments.
        self._was_cleared = False
        tried.run(self._workload(self._task), broken, self._steer, self.late)
        self._finish_upstream()
        state = self._run.states[self._task]
        log = self._run.log(self._task, tried.number)
        verdict.check_writes(tried, state, broken)
        verdict.check_cleared_upstream(tried, state, broken, log)
        self._judge(tried, log)
        # A source that begins to read after the clear gives later items in the lost one's place, and then fails.
        is_shifted = strike and strike.fault == "upstream-cleared" and strike.upstream == "items" and self._plan.source
        if is_shifted and not self._plan.keyed:
            self._promises = []
        elif state != "success" and not self._is_out_of_sight(state):
            verdict.check_records(tried, records.of_try(self._run, self._task, tried.number), self._ever_finished)
        if state == "running":
            self._report_lost(tried)
        elif strike and state in ("failed", "restarting"):
            self._clear(keeps_state=strike.keeps_state)
        if self._was_cleared:
            if self._is_finished:
                self._expect_all_to_run()
            elif strike and self._rig.clear_discards_state and not strike.keeps_state:
                self._promises = []
        was_run_cleared = self._was_cleared or (strike and strike.fault == "upstream-cleared")
        if was_run_cleared and tried.saboteur.traffic.finished is None:  # A rerun has then stored no header.
            if self._reruns_success:
                self._promises = []  # This clear may count as one of the success.
            elif self._plan.rerun_step and strike is self._plan.strikes[-1]:
                for promise in self._promises:  # Its items run whole.
                    promise.items &= self._done_with(WORK)
        self._reruns_success = False
        return state

    def _done_with(self, step: str) -> set[int]:
        return {number for name, number in self._executions.items() if step_of(name) == step}

    def _note_executions(self, tried: Try) -> None:
        self._executions |= {entry.detail: entry.item for entry in tried.journal("finish", None)}
        verdict.check_taken(tried, self._executions)

    def _is_out_of_sight(self, state: str | None) -> bool:
        """On Airflow 3.4, REST shows no XComs of a try that another is to follow."""
        return self._rig.clear_discards_state and state not in ("running", "failed")

    def _prepare_rerun(self, state: str | None) -> None:
        """End the task as the plan says, and ask for the rerun."""
        plan = self._plan
        if state != "success" and (state := self._try(None, plan.broken * (plan.rerun == "of a failure"))) not in _ENDS:
            raise Broken(f"a try without a fault ended as {state}")
        self._run_other_shares()
        with self._rig.writing:
            records.ask_for_rerun(self._run, plan)
        # One that failed may have finished in a try that was killed.
        chosen = {*plan.chosen, *plan.lost, *self._failed_last}
        self._executions = {
            name: number
            for name, number in self._executions.items()
            if number not in chosen or (plan.rerun_step and step_of(name) not in (WORK, "last"))
        }
        self._promises = [
            verdict.Promise(self._done_with(step), "the rerun was not for them", step=step)
            for step in plan.stored_steps
        ]
        self._reruns_success, self._is_finished = state == "success", False

    def _run_other_shares(self) -> None:
        if self._plan.spread and not self._have_others_run:
            self._have_others_run = True
            for share in range(1, SHARES):
                self._run_to_success(f"work__shares[{share}]")

    def _try_cleanly(self) -> None:
        if (state := self._try(None, [])) != "success":
            raise Broken(f"a try without a fault ended as {state}")

    def _judge(self, tried: Try, log: str) -> None:
        traffic, strike = tried.saboteur.traffic, tried.strike
        if not traffic.failed_routes and not (strike and strike.fault == "upstream-cleared"):
            log = ""  # Nothing excuses these warnings.
        if any(warning in log for warning in (_INPUT_UNREAD, *_CHECKPOINT_UNREAD)):
            self._promises, self._may_leave_keys = [], True
        if has_lost_rows := self.late is not None and self.late.has_removed_rows:
            self._promises = []
        verdict.check_stop(tried)
        verdict.check_closing(tried)
        verdict.release_unfinished(self._moved, self._promises, self._plan.stored_steps)
        verdict.check_repeats(tried, self._promises)
        self._stored_last = traffic.stored
        if traffic.removed or has_lost_rows:
            self._promises = []
        elif _INPUT_UNREAD not in log:
            self._promises += verdict.promises_of(tried)
        verdict.release_before_join(tried, self._promises)
        self._note_executions(tried)
        self._ever_finished |= {
            (item, tried.number) for item in tried.journal.items("finish", self._plan.stored_steps[-1])
        }
        self._failed_last = tried.journal.items("fail") - tried.journal.items("finish")
        self._is_finished = self._is_finished if traffic.finished is None else traffic.finished
        if strike and tried.was_struck:
            if strike.fault != "too-large" or traffic.refused:
                self.struck.append(strike)
            self._is_finished |= strike.moment == "after-last" and strike.last_step == "clean-up"
            self._may_leave_keys |= traffic.was_hindered_after_success
            was_slow = verdict.seconds_waited(traffic.writes, tried.stopped_at, math.inf) > verdict.GRACE_SECONDS / 2
            is_in_doubt = (was_slow or strike.fault in API_FAULTS) and not all(w.succeeded for w in traffic.writes[-1:])
            self._may_leave_objects |= strike.fault.startswith("sigkill") or is_in_doubt

    def _run_to_success(self, task: str) -> Try:
        tried = Try(self._rig, self._plan, None, [])
        tried.run(self._workload(task), [], self._steer, self.late)
        if not tried.saboteur.traffic.reported_success:
            raise Broken(f"{task} ended as {self._run.states[task]}:\n{self._run.log(task)[-2000:]}")
        verdict.check_closing(tried)
        self._note_executions(tried)
        return tried

    def _check_nothing_is_kept_twice(self) -> None:
        if self._may_leave_keys or self.late:
            return
        stored = self._rig.stack.sql("SELECT key FROM task_state_store WHERE run_id = :run", run=self._run.run_id)
        if keys := [key for (key,) in stored if key.startswith(_TEMPORARY_KEYS)]:
            raise Broken(f"the task succeeded and kept its checkpoint, or the request for a rerun: {keys}")
        files = [path for path in self._rig.objects.glob(f"*/*{self._run.run_id}*/**/*") if path.is_file()]
        if self._plan.object_storage and not files:
            raise Broken("the results are not in object storage")
        orphans = [path.name for path in files if path.read_bytes().startswith(b'{"segments"')]
        if orphans and not self._may_leave_objects:
            raise Broken(f"objects of a checkpoint were orphaned: {orphans}")

    def _land_late_writes(self) -> None:
        if self.late:
            self.late.land()

    # -- As the scheduler

    def _workload(self, task: str) -> str:
        with self._rig.writing:
            return self._run.workload(task)

    def _report_lost(self, tried: Try) -> None:
        address = f"/execution/task-instances/{self._run.instances[self._task]['id']}/state"
        body = {"state": "up_for_retry", "end_date": datetime.now(UTC).isoformat()}
        with self._rig.writing:
            answer = self._rig.stack.http.patch(address, json=body, headers={"Authorization": tried.authorization})
        answer.raise_for_status()

    # -- As a user

    def _steer(self, tried: Try) -> None:
        strike = tried.strike
        assert strike
        if strike.fault == "clear":
            self._clear(keeps_state=strike.keeps_state)
        elif strike.fault == "upstream-cleared":
            self._clear_upstream(strike.upstream, strike.size % self._plan.shared_values)
            tried.saboteur.after_next_read = None if strike.hangs else self._finish_upstream
        else:
            with self._rig.writing:
                self._run.mark(self._task)

    def _clear(self, *, keeps_state: bool) -> None:
        options = {"keep_task_state": keeps_state} if self._rig.clear_discards_state else {}
        with self._rig.writing:
            self._run.clear(self._task, **options)
        self._was_cleared = True
        self._may_leave_keys |= self._rig.clear_discards_state and not keeps_state

    def _clear_upstream(self, task_id: str, position: int) -> None:
        """On Airflow 3.3 the value goes only when the instance starts again, and these never do."""
        address = f"/api/v2{self._run.path}/taskInstances/{task_id}/xcomEntries/return_value"
        with self._rig.writing:
            self._run.mark(f"{task_id}[{position}]", "success").clear(f"{task_id}[{position}]")
            answer = self._rig.stack.http.delete(address, params={"map_index": position})
        if answer.status_code != 404:
            answer.raise_for_status()
        self._cleared_upstream.append((task_id, position))

    def _finish_upstream(self) -> None:
        while self._cleared_upstream:
            task_id, position = self._cleared_upstream.pop()
            self._write("POST", task_id, (self._items if task_id == "items" else self._shared)[position], position)

    def _run_upstream_again(self) -> None:
        """Its duration is the only sign of that, and SQLite keeps it to the millisecond, so two may be equal."""
        before = self._run.instances["prepare"]["duration"]
        while self._run.instances["prepare"]["duration"] == before:
            with self._rig.writing:
                self._run.clear("prepare")
            self._run_to_success("prepare")
        self._clear_success()
        self.has_upstream_run_again = True

    def _clear_success(self) -> None:
        self._clear(keeps_state=True)
        self._expect_all_to_run()

    def _expect_all_to_run(self) -> None:
        self._promises, self._is_finished = [], False
        self._executions = {name: number for name, number in self._executions.items() if number not in self._own}

    def _change_input(self, strike: Strike) -> None:
        before = list(self._items)
        if strike.then_changes == "shared":
            self._shared[1] += "+"
            self._write("PATCH", "shared", self._shared[1], 1)
            self._promises, self._executions = [], {}
        elif strike.then_changes == "item" and (changed := self._to_change()) is not None:
            self._items = [[number, text + "+" * (number == changed)] for number, text in self._items]
            self._executions = {name: number for name, number in self._executions.items() if number != changed}
            for promise in self._promises:
                promise.items.discard(changed)
        if self._plan.keyed:
            self._items = self._shuffler.sample(self._items, len(self._items))
            self._moved |= {now[0] for now, then in zip(self._items, before, strict=True) if now[0] != then[0]}
        if self._plan.mapped:
            for position in (position for position, item in enumerate(before) if item != self._items[position]):
                self._write("PATCH", "items", self._items[position], position)
        elif self._items != before:
            self._write("PATCH", "items", self._items)

    def _to_change(self) -> int | None:
        """Without keys, a source's value counts as changed only beside a finished one that has not."""
        if self._plan.source and not self._plan.keyed:
            is_settled = len(self._stored_last) > 1 and not (self.late and self.late.has_removed_rows)
            return min(self._stored_last) if is_settled else None
        between_steps = self._done_with("first") - self._done_with(self._plan.stored_steps[-1])
        return min(between_steps or self._executions.values(), default=0)

    def _write(self, method: str, task_id: str, value: Any, map_index: int = -1) -> None:
        address = f"{self._run.path}/taskInstances/{task_id}/xcomEntries"
        body = {"value": value, "map_index": map_index}
        with self._rig.writing:
            if method == "POST":
                self._rig.stack.api(method, address, json={**body, "key": "return_value"})
            else:
                self._rig.stack.api(method, f"{address}/return_value", json=body)
