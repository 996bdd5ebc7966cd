"""
An attempt at a batch. It runs as any attempt does, and differs in how it ends:

- Each member gets an outcome of its own.
- Those that are to run again, as a retry or as a half, form new batches. These follow one by one in the same slot.
- The call's callbacks follow one outcome: its first failure, or else its first success, or else its first skip.
- What the call has pushed is stored with its first success. So if one of its items is retried, all of them are.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from taskiter_runner.core.errors import release_frames
from taskiter_runner.core.item import Item
from taskiter_runner.core.outcome import Outcome, State
from taskiter_runner.engine.attempt import BACKING_OFF, ENDED, Attempt, Rules
from taskiter_runner.engine.overload import is_refusal
from taskiter_runner.engine.retries import Remedy, Retry
from taskiter_runner.items.batch import Batch, Member
from taskiter_runner.items.batch_task import Answers, WrongAnswer
from taskiter_runner.storage import rows


class BatchAttempt(Attempt):
    """:param splits: Whether a call that raises is halved."""

    def __init__(self, rules: Rules, item: Item, *, splits: bool) -> None:
        super().__init__(rules, item)
        assert isinstance(item, Batch)
        self._members = item.members
        self._splits = splits
        self._due_at = 0.0
        self._following: list[BatchAttempt] = []
        """Shared by all that stem from one batch. The last is next."""

    def following(self) -> Attempt:
        return self._following.pop()

    def _succeed(self, now: float) -> None:
        answers: Answers = self._row
        if not isinstance(answers.values, str) and len(answers.values) != len(self._members):
            message = (
                f"{self.task.name} returned {len(answers.values):,} values for {len(self._members):,} items; return "
                "one for each item, in their order, with an exception in the place of one that fails, or return None"
            )
            return self._end_with(WrongAnswer(message), now)
        stored, failures = self._outcomes(answers, now)
        if self._rules.retries:
            errors = [each.error for each in failures if each.error is not None]
            self._rules.retries.hear(errors, self._history, now, has_returned=True)
        if not (answers.pushed and self._retry_whole(failures, now)):
            self._settle(answers, stored, self._not_retried(failures, now))

    def _retry_whole(self, failures: list[Outcome], now: float) -> bool:
        retries = self._rules.retries
        for error in (each.error for each in failures):
            if retries and error and (remedy := retries.remedy(error, self._history, now)) is not None:
                self.task.end("failed")
                self._link(failures, failures[0])
                self._queue(self._members, retries.plan(remedy, error, self._history, now), failures)
                self._go_on()
                return True
        return False

    def _skip(self, now: float) -> None:
        answers = Answers(rows.SKIPPED, dict(self.task.xcoms))
        self._settle(answers, self._outcomes(answers, now)[0], [])

    def _fail(self, error: BaseException, retry: Retry | None, now: float) -> None:
        members, seconds = self._members, max(0.0, now - self._started)
        if retry is None and self._splits and len(members) > 1 and _may_come_from_an_item(error):
            for half in (members[len(members) // 2 :], members[: len(members) // 2]):
                self._queue(half, Retry(now, self._history), ())
            return self._go_on()
        failures = [Outcome(each, each.index, "failed", None, seconds, self.number, error) for each in members]
        self._link(failures, failures[0])
        if retry is None:
            self._record_failures(failures)
        else:
            self._queue(members, retry, failures)
        self._go_on()

    def _call_off(self) -> None:
        super()._call_off()
        while self._following:
            self._following.pop()._call_off()

    def _outcomes(self, answers: Answers, now: float) -> tuple[list[Outcome], list[Outcome]]:
        """Return those that have a row, and the failures."""
        values, _, outputs, assets = answers
        seconds, number, write = max(0.0, now - self._started), self.number, rows.write
        members, stored, failures = self._members, [], []
        texts: list[Any] = [values] * len(members) if isinstance(values, str) else values
        for position, (member, text) in enumerate(zip(members, texts, strict=True)):
            index = member.index
            if not isinstance(text, str):
                release_frames(text)
                failures.append(Outcome(member, index, "failed", None, seconds, number, text))
            elif text == rows.SKIPPED:
                row = write(index, member.fingerprint, text, None)
                stored.append(Outcome(member, index, "skipped", row, seconds, number))
            else:
                row = write(index, member.fingerprint, text, outputs.get(position) if outputs else None, assets)
                stored.append(Outcome(member, index, "success", row, seconds, number))
        return stored, failures

    def _not_retried(self, failures: list[Outcome], now: float) -> list[Outcome]:
        """Queue the others."""
        retries = self._rules.retries
        if retries is None:
            return failures
        groups: dict[Remedy | None, list[Outcome]] = {}
        for failure in failures:
            assert failure.error is not None
            groups.setdefault(retries.remedy(failure.error, self._history, now), []).append(failure)
        for remedy, group in groups.items():
            if remedy is not None and (error := group[0].error) is not None:
                self._queue([each.task for each in group], retries.plan(remedy, error, self._history, now), group)
        return groups.get(None, [])

    def _settle(self, answers: Answers, stored: list[Outcome], failures: list[Outcome]) -> None:
        first = next((each for each in stored if each.state == "success"), stored[0] if stored else None)
        if first is not None and first.row is not None:  # What the call has pushed is stored with this one.
            _, _, value, extras = rows.read(first.row)
            if pushed := answers.pushed | dict(rows.pushed_in(extras)):
                first.row = rows.with_pushed(first.row, value, pushed)
                self.task.xcoms.update(pushed)  # A callback's pushes are added to these.
        followed = failures[0] if failures else first
        state: State = "failed" if followed is None else followed.state
        self.task.end(state)
        self._link([*stored, *failures], followed)
        if first is not None and (answers.pushed or (self.task.has_followup and followed is first)):
            for outcome in (*stored, *failures):
                outcome.call = first.index, len(stored) + len(failures)
                outcome.has_failed_sibling = bool(failures)
        for outcome in stored if self.task.is_unflushed else ():
            outcome.is_unflushed = True
        record = self._rules.record
        for outcome in stored:
            if not outcome.task.has_followup:
                record(outcome)
        if first is not None and first.task.has_followup:  # Last, so that all are stored when the callback is called.
            record(first)
        self._record_failures(failures)
        self._go_on()

    def _link(self, outcomes: list[Outcome], followed: Outcome | None) -> None:
        """Give the call to those that need it: for its callbacks, or for a label that comes from its context."""
        task = self.task
        for outcome in outcomes if self._members[0].labels.needs_context else ():
            outcome.task = outcome.task.with_call(task, has_followup=False)
        if followed is not None and task.has_followup:
            followed.task = followed.task.with_call(task, has_followup=True)

    def _queue(self, members: Sequence[Member], retry: Retry, failures: Sequence[Outcome]) -> None:
        attempt = BatchAttempt(self._rules, Batch.of(members), splits=self._splits)
        attempt._take_over(self.number, retry, failures)
        attempt._due_at, attempt._following = retry.at, self._following
        self._following.append(attempt)

    def _go_on(self) -> None:
        self.phase, self._row = BACKING_OFF if self._following else ENDED, None
        if self._following:
            self.retry_at = self._following[-1]._due_at


def _may_come_from_an_item(error: BaseException) -> bool:
    """Halving is no cure for a call that returned, and would add to the load of a service that has too much."""
    return not (isinstance(error, WrongAnswer) or is_refusal(error))
