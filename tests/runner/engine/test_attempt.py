"""The attempt's rules, with a scripted task, and times that the test makes up."""

import contextvars
import traceback
import weakref
from types import SimpleNamespace

import pytest
from airflow.sdk.exceptions import (
    AirflowFailException,
    AirflowSkipException,
    AirflowTaskTimeout,
    DownstreamTasksSkipped,
    TaskDeferred,
)

from taskiter_runner import ItemPolicy
from taskiter_runner.core.ambient.owners import Owner
from taskiter_runner.core.block import Block
from taskiter_runner.core.outcome import Outcome
from taskiter_runner.core.policy import Rate
from taskiter_runner.core.stop import Stop
from taskiter_runner.engine import attempt as attempts
from taskiter_runner.engine.admission import Admission
from taskiter_runner.engine.attempt import BACKING_OFF, BETWEEN_STEPS, ENDED, READY, Attempt, Rules
from taskiter_runner.engine.retries import Retries
from taskiter_runner.engine.running import Running
from taskiter_runner.engine.windows import Meter

DEFERRAL = TaskDeferred(trigger=None, method_name="finish")


class Scripted(Owner):
    """Each step takes the next entry of the script: an error to raise, a function to call or a value to return."""

    index, name, has_on_kill, after_step = 0, "work[0]", False, None
    buffers, is_unflushed, is_remote = (), False, False

    def __init__(self, script, *, is_async=False, timeout=None, preparing=None):
        self.script, self.is_async, self.timeout = script, is_async, timeout
        self.prepare = preparing or (lambda: None)
        self.reserve = self.release = self.end = lambda *_, **__: None
        self.outcome_of = lambda result: Outcome(self, None, [f"row of {result}"])
        self.outcome_of_skip = lambda reason: Outcome(self, None, ["row of a skip"], skips={0: reason})

    def execute(self):
        if isinstance(entry := self.script.pop(0), BaseException):
            raise entry
        return entry() if callable(entry) else entry

    async def aexecute(self):
        return self.execute()


class Rig:
    def __init__(self, *script, rate=None, closes_after=None, error=None, task=None, **policy):
        self.now, self.outcomes, self.script = 100.0, [], list(script)
        self.admission, self.running, self.stop = (
            Admission(1, [Meter(0, "", rate)] if rate else [], closes_after=closes_after),
            Running(),
            Stop(),
        )
        self.rules = Rules(
            task_for=lambda item: Scripted(self.script, **task or {}),
            record=self.outcomes.append,
            admission=self.admission,
            running=self.running,
            stop=self.stop,
            retries=Retries(ItemPolicy(**policy)),
            timeout=policy.get("timeout"),
        )
        self.prepare(Attempt(self.rules, Block([0], [{}], [()], [error]).single(0)))

    def prepare(self, attempt):
        self.attempt = attempt
        contextvars.copy_context().run(attempt.prepare, self.now)

    def step(self, takes=0):
        if began := self.attempt.begin_step(self.now):
            if self.attempt.awaits:
                with pytest.raises(StopIteration):
                    self.attempt.wait().send(None)
            else:
                self.attempt.call()
            self.now += takes
            self.attempt.end_step(self.now)
        return began

    @property
    def seen(self):
        return [
            (each.state, each.values[0] or str(each.errors[0]), each.attempts, each.microseconds / 1e6)
            for each in self.outcomes
        ]


@pytest.fixture(autouse=True)
def waits_end_at_once(monkeypatch):
    async def wait_out(task, request):
        return task.execute

    monkeypatch.setattr(attempts, "wait_out", wait_out)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize(
    ("entry", "state", "text"),
    [
        ("a", "success", "row of a"),
        (AirflowSkipException(), "skipped", "row of a skip"),
        (ValueError("bad"), "failed", "bad"),
        (SystemExit("left"), "failed", "left"),
        (DownstreamTasksSkipped(tasks=[]), "failed", "an item can't branch or wait for a person"),
    ],
)
def test_a_step_ends_the_attempt_with_its_outcome(entry, state, text, is_async):
    rig = Rig(entry, task={"is_async": is_async})
    assert (rig.attempt.phase, rig.attempt.awaits) == (READY, is_async)
    rig.now += 50  # For a thread, say.
    rig.step(takes=2)
    ((found_state, found_text, number, seconds),) = rig.seen
    assert (found_state, number, seconds, rig.attempt.phase, len(rig.running)) == (state, 1, 2, ENDED, 0)
    assert found_text.startswith(text)


def test_an_items_own_error_is_never_retried_and_a_templates_is():
    assert Rig(error=KeyError("map"), retries=3).seen == [("failed", "'map'", 1, 0)]
    assert Rig(error=AirflowSkipException(), retries=3).seen == [("skipped", "row of a skip", 1, 0)]
    assert Rig(task={"preparing": lambda: 1 / 0}, retries=3).attempt.phase is BACKING_OFF


def test_waits_and_calls_take_turns_and_the_task_is_running_throughout():
    rig, seen = Rig(DEFERRAL, DEFERRAL, "a"), []
    while rig.attempt.phase is not ENDED:
        rig.step(takes=1)
        seen.append((rig.attempt.phase, rig.attempt.awaits, len(rig.running)))
    assert seen == [(BETWEEN_STEPS, True, 1), (BETWEEN_STEPS, False, 1)] * 2 + [(ENDED, False, 0)]
    assert rig.seen == [("success", "row of a", 1, 5)]


def test_retries_back_off_and_only_the_last_attempt_has_an_outcome():
    rig = Rig(OSError("1"), OSError("2"), OSError("3"), retries=2, retry_delay=10)
    for least in (10, 20):
        rig.step()
        assert (rig.attempt.phase, rig.seen, len(rig.running)) == (BACKING_OFF, [], 0)
        assert least <= rig.attempt.retry_at - rig.now <= 1.5 * least
        rig.prepare(rig.attempt.following())
    rig.step()
    assert rig.seen == [("failed", "3", 3, 0)]


def test_an_error_that_forbids_a_retry_ends_it():
    rig = Rig(AirflowFailException("no"), retries=2)
    rig.step()
    assert rig.seen == [("failed", "no", 1, 0)]


def test_only_time_inside_steps_counts_towards_the_timeout():
    rig = Rig(DEFERRAL, "a", timeout=10)
    for takes, left in ((1, 9), (6, 3)):
        rig.now += 1000  # Waiting for a thread, or for the loop.
        rig.step(takes)
        assert rig.attempt.time_left(rig.now + 1000) == left
    rig.attempt.begin_step(rig.now + 1000)
    assert rig.attempt.time_left(rig.now + 1002) == 1


def test_what_a_step_returns_after_its_timeout_is_ignored():
    rig = Rig("late", timeout=10)
    rig.attempt.begin_step(rig.now)
    rig.running.kill(rig.attempt.task)
    rig.attempt.time_out(rig.now + 10)
    rig.attempt.call()
    assert rig.seen == [
        ("failed", "work[0] timed out after 10 s; raise ItemPolicy.timeout or lower task_concurrency", 1, 10)
    ]


@pytest.mark.parametrize(("policy", "own", "is_own"), [(None, 3, True), (5, 3, True), (3, 5, False)])
def test_the_shorter_of_the_policys_and_the_operators_timeout_applies(policy, own, is_own):
    rig = Rig(timeout=policy, task={"timeout": own})
    assert rig.attempt.time_left(rig.now) == 3
    rig.attempt.time_out(rig.now)
    error = rig.outcomes[0].errors[0]
    assert isinstance(error, TimeoutError)
    assert isinstance(error, AirflowTaskTimeout) == ("execution_timeout" in str(error)) == is_own


def test_a_start_uses_its_permit_when_it_really_happens():
    rig = Rig("a", rate=Rate(1, 1))
    assert (rig.attempt.needs_permit(rig.now), rig.step()) == (True, False)
    rig.attempt.permit = permit = rig.admission.permit(rig.now, [1], came_at=rig.now)
    rig.now += 5
    assert (rig.attempt.needs_permit(rig.now), rig.step(), permit.used_at) == (False, True, 105)


def test_a_pause_that_begins_after_the_permit_still_holds_the_start():
    rig = Rig("a", rate=Rate(1, 1))
    rig.attempt.permit = rig.admission.permit(rig.now, [1], came_at=rig.now)
    rig.admission.pause(rig.now, 30)
    assert (rig.step(), rig.attempt.needs_permit(rig.now), rig.admission.opens_at(rig.now, [1])) == (False, True, 130)


def test_retry_after_pauses_the_admission():
    error = OSError()
    error.headers = {"Retry-After": "7"}
    rig = Rig(error)
    rig.step(takes=1)
    assert rig.admission.opens_at(rig.now, [1]) == 108


def test_a_first_attempt_that_is_called_off_has_no_outcome():
    rig = Rig("a", closes_after=0, rate=Rate(1, 1))
    rig.admission.count_failure()
    assert (rig.attempt.needs_permit(rig.now), rig.step(), rig.attempt.phase, rig.seen) == (False, False, ENDED, [])


@pytest.mark.parametrize("is_prepared", [False, True])
def test_a_retry_that_is_called_off_leaves_the_failure_before_it(is_prepared):
    rig = Rig(OSError("first"), "a", retries=1, closes_after=0)
    rig.step()
    assert not rig.admission.is_closed
    if not is_prepared:
        rig.admission.count_failure()
    rig.prepare(rig.attempt.following())
    if is_prepared:
        rig.admission.count_failure()
        rig.step()
    assert (rig.attempt.phase, rig.seen) == (ENDED, [("failed", "first", 1, 0)])


def test_a_last_failure_counts_towards_closing():
    rig = Rig(OSError(), closes_after=0)
    rig.step()
    assert rig.admission.is_closed


@pytest.mark.parametrize("waits", [0, 1, 2])
def test_after_the_stop_no_step_begins(waits):
    rig = Rig(DEFERRAL, "a")
    for _ in range(waits):
        rig.step()
    rig.stop.set(RuntimeError())
    assert (rig.step(), rig.attempt.phase, rig.seen, rig.script[-1]) == (False, ENDED, [], "a")


@pytest.mark.parametrize("ending", [str, lambda: 1 / 0])
def test_a_step_that_ends_after_the_stop_is_not_recorded_and_is_still_due_its_kill(ending):
    rig = Rig(lambda: rig.stop.set(RuntimeError()) or ending())
    rig.step()
    assert (rig.attempt.phase, rig.seen, len(rig.running)) == (ENDED, [], 1)


def test_a_failure_keeps_its_traceback_and_lets_go_of_its_variables():
    held = SimpleNamespace()

    def parse():
        payload = set()
        held.payload = weakref.ref(payload)
        try:
            (lambda: {}[len(payload)])()
        except KeyError as error:
            raise ValueError("bad") from error

    rig = Rig(parse)
    rig.step()
    assert held.payload() is None
    text = "".join(traceback.format_exception(rig.outcomes[0].errors[0]))
    assert "(lambda: {}[len(payload)])()" in text and 'raise ValueError("bad") from error' in text
