"""
What may come of a history, in plain sequential logic. It imports nothing of the product.

Running an item again is always correct, and threads interleave freely, so there is no one right ending. For each task
instance the reference keeps three things, and judges what really happened by them:

- `Reference.usable`: the calls whose outcomes may stand in a result.
- `Reference.debts`: the items that must stay in the records even if the source no longer gives them.
- `Reference.stored`: the successes that a try has no excuse to repeat.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from .histories import DRAINING, SOURCES

GREEN = ("success", "skipped")


class Violation(AssertionError):
    def __init__(self, kind, detail):
        super().__init__(f"{kind}: {detail}")
        self.kind = kind


def require(condition, kind, detail):
    if not condition:
        raise Violation(kind, detail)


class Row(NamedTuple):
    name: str
    version: int

    def __repr__(self):
        return self.name + "'" * self.version


class Seen(NamedTuple):
    """What a downstream task has read."""

    records: list
    result: list | None = None
    pushed: list | None = None


@dataclass(eq=False)
class Try:
    listing: list = field(default_factory=list)
    arguments: dict = field(default_factory=dict)
    ancestry: tuple = ()
    """It changes when an ancestor runs again, other than for chosen items, and with the source's argument."""
    instance_id: object = None
    upstream_id: object = None
    """That of an iterated upstream, whose every run is a new input to a spread task."""
    calls: list = field(default_factory=list)
    callbacks: list = field(default_factory=list)
    kill: str | None = None
    broken: str | None = None
    lost_writes: bool = False
    late_writes: set = field(default_factory=set)
    """The kinds of those that have landed since it began."""
    state: str | None = None
    error: BaseException | None = None
    seen: Seen | None = None

    @property
    def is_reliable(self):
        """Whether it could store all that it knew."""
        return not (self.kill == "hard" or self.lost_writes or self.late_writes)

    @property
    def is_calm(self):
        """Whether nothing but items has failed."""
        return self.is_reliable and not self.kill and not self.broken


@dataclass(eq=False)
class Call:
    number: int
    during: Try
    rows: tuple
    is_intact: bool
    succeeded: list = field(default_factory=list)
    is_committed: bool = False
    found_job: int | None = None
    job: int | None = None
    """A job has the number of the call that started it."""

    def result(self, row):
        return f"{row!r}#{self.number}"


@dataclass
class Debt:
    row: Row
    call: Call
    is_done: bool
    """Otherwise it is owed: it failed, was chosen, in flight or not committed, or its arguments have changed."""
    is_sure: bool
    """Otherwise the task may have no trace of it."""
    is_waived: bool = False


class Reference:
    """For one task instance that runs items."""

    def __init__(self, dag):
        self.dag = dag
        self.tries = []
        self.usable = []
        """Pairs of a call and one of its rows."""
        self.unusable = {}
        """For the other pairs, the reason."""
        self.debts = {}
        self.stored = {}
        self.jobs = {}
        """By the rows of a call, the job that they must find."""
        self.chosen = {}
        """By name, the last call before a rerun chose it."""
        self.due_to = None
        """The "clear" or the "rerun" that the next try follows."""
        self.is_finished = self.may_seem_finished = False
        self.since_clear = []
        self.follows_clear = self.is_rerun = False
        self.is_rerun_unproven = False
        self._was_damaged = False
        """Whether writes were lost or late before the last clear. Those may have taken any success back."""
        self.may_doubt_retry = False
        """Whether an ancestor has been cleared alone, on an Airflow where a clear while it runs may look the same."""
        self._taken_back = []
        """The debts that were done until a rerun, which no try has seen yet, chose them."""

    # -- What the user and the network do

    def cleared(self, *, keeps_state):
        self.marked()
        self.due_to = "clear"
        if not keeps_state:
            self.excuse()

    def marked(self):
        """A request counts for nothing now, though the items that it chose may run."""
        self.chosen = {}

    def asked(self, names, *, has_cleared, is_known):
        """Unless ``is_known``, the rerun may have chosen more than these."""
        if has_cleared and self.due_to == "clear":  # It was marked in between, so either may count.
            self.excuse()
        self.due_to = "rerun" if has_cleared else self.due_to
        self.chosen |= dict.fromkeys(names, max((call.number for call in self._calls()), default=0))
        self.stored = {row: call for row, call in self.stored.items() if is_known and row.name not in names}
        self.jobs = {}
        for debt in self.debts.values():
            if debt.is_done and (not is_known or debt.row.name in names):
                debt.is_done = False
                self._taken_back.append(debt)

    def excuse(self):
        """The task may start afresh."""
        self.stored, self.jobs = {}, {}
        for debt in self.debts.values():
            debt.is_waived = True

    def doubt_rerun(self, *, is_untraceable):
        """Nobody saw the task scheduled, so a try may be unable to tell this clear from a later one."""
        self.is_rerun_unproven = True
        if is_untraceable:
            self.stored, self.jobs = {}, {}

    def landed_late(self, kind):
        self.tries[-1].late_writes.add(kind)
        self.stored, self.jobs, self.may_seem_finished = {}, {}, True
        for debt in self.debts.values():
            debt.is_sure = False

    # -- A try

    def begin(self, this):
        last = self.tries[-1] if self.tries else this
        if self.due_to == "clear" and not self.chosen and not self.is_rerun_unproven:
            for debt in self._taken_back:
                debt.is_done = True
        self._taken_back = []
        if this.arguments != last.arguments:
            self.stored, self.jobs = {}, {}
            for debt in self.debts.values():
                debt.is_done = False
                debt.is_waived |= this.arguments["revision"] != last.arguments["revision"]
        is_in_doubt = self.may_doubt_retry and not self.due_to and not all(each.is_calm for each in self.since_clear)
        if is_in_doubt and any(each.ancestry != this.ancestry for each in self.tries):
            self.stored, self.jobs = {}, {}
            for debt in self.debts.values():
                debt.is_done = False
        self.follows_clear = self.due_to == "clear"
        if self.follows_clear:
            self._begin_after_clear(this, last)
        elif self.due_to == "rerun":
            self.is_rerun, self.may_seem_finished = True, self.may_seem_finished or self.is_finished
            if self.is_finished:
                self._forbid_chosen()
        self._follow_listing(this, last)
        self.due_to, self.is_finished = None, False
        self.tries.append(this)
        self.since_clear.append(this)

    def _begin_after_clear(self, this, last):
        if self.is_finished:
            self._forbid("a clear of a finished task", lambda call, row: True)
        self._forbid("a clear with a new upstream", lambda call, row: call.during.ancestry != this.ancestry)
        if self.is_finished or self.may_seem_finished or any(t.ancestry != this.ancestry for t in self.since_clear):
            self.excuse()
        self.debts = {
            name: debt
            for name, debt in self.debts.items()
            if (debt.call, debt.row) in self.usable and this.arguments["revision"] == last.arguments["revision"]
        }
        for debt in self.debts.values():
            debt.is_waived |= not (debt.is_done and debt.is_sure and self.dag.keyed) or self._has_whole_calls
        self._was_damaged = any(each.lost_writes or each.late_writes for each in self.since_clear)
        self.since_clear, self.is_rerun, self.jobs = [], False, {}

    def _follow_listing(self, this, last):
        now, before = this.listing, last.listing
        in_place = {row for row, old in zip(now, before, strict=False) if row == old}
        same = set(now) if self.dag.keyed else set() if self.dag.shares and now != before else in_place
        whole = in_place if self._has_whole_calls else None
        self.stored = {
            row: call
            for row, call in self.stored.items()
            if row in same and this.ancestry[-1] == last.ancestry[-1]
            if whole is None or all(each in whole and self.stored.get(each) is call for each in call.rows)
        }
        self.jobs = {rows: job for rows, job in self.jobs.items() if same.issuperset(rows)}
        # Without keys, a value that has gone counts as changed if the listing is as long and otherwise stands.
        is_as_long = len(now) >= len(before) or not last.is_calm
        stands = any(
            row in call.succeeded and _index(call.during, row) == _index(this, row) for call, row in self.usable
        )
        for debt in self.debts.values():
            if debt.row not in now and self.dag.keyed:
                debt.is_waived |= any(row.name == debt.row.name for row in now)
            elif debt.row not in now:
                debt.is_waived |= is_as_long and (stands or bool(in_place) or not debt.is_done)

    def end(self, this):
        for call in this.calls:
            self._check_call(this, call)
            for row in call.rows:
                self.usable.append((call, row))
                is_done = row in call.succeeded and call.is_committed and not this.kill and this.broken != "teardown"
                self.debts[row.name if self.dag.keyed else row] = Debt(row, call, is_done, this.is_reliable)
            self.stored |= dict.fromkeys(call.succeeded, call)
            self.jobs = {rows: job for rows, job in self.jobs.items() if not set(rows) & set(call.rows)}
            self.jobs[call.rows] = call.job
        for row in this.listing if self.dag.keyed and not this.is_calm else ():  # Reading it may have consumed it.
            self.debts.setdefault(row.name, Debt(row, Call(0, this, (row,), True), False, False, is_waived=True))
        self.is_finished = this.state in GREEN
        self.is_rerun_unproven &= not (self.is_finished and this.is_reliable)
        if not self.is_finished:
            require(self._may_be_red(this), "red for no reason", repr(this.error))
        if this.is_calm and not self.has_lost_items(this):
            self._forbid_chosen()
            self.may_seem_finished = False
        elif not this.is_calm:
            self.stored = {row: call for row, call in self.stored.items() if self._survives(this, call)}
            self.jobs = {}
            self.may_seem_finished |= sum(len(c.rows) - len(c.succeeded) for c in this.calls) <= self.dag.tolerated
        elif not self.is_finished and not (self.dag.keyed and all(each.is_reliable for each in self.since_clear)):
            self.stored, self.jobs = {}, {}  # It may have refused to go on.

    def _survives(self, this, call):
        """Say whether a stored success is still one after a try in which more than items has failed."""
        if this.late_writes or self.has_lost_items(this):
            return False
        if call.during is not this:
            return True
        if not this.is_reliable or this.broken == "teardown" or not call.is_committed:
            return False
        # A stop takes the calls that are under way with it.
        return not this.kill or (self.dag.concurrency == 1 and call in this.calls[:-1])

    def _check_call(self, this, call):
        require(call.is_intact, "an item ran with a masked input", call.rows)
        for row in call.rows:
            require(row not in self.stored or this.late_writes, "a stored success ran again", row)
            may_be_owed = self.dag.input in SOURCES and (not self.follows_clear or self._has_whole_calls)
            require(row in this.listing or may_be_owed, "an item ran that is not in the input", row)
        if (job := self.jobs.get(call.rows)) and call.job and not this.late_writes:
            require(call.found_job == job, "an item did not find its job", call.rows)
        if call.found_job:
            starter = next(each for each in self._calls() if each.number == call.found_job)
            detail = f"{call.rows} took over job {call.found_job} of {starter.rows}"
            require(set(starter.rows) == set(call.rows), "an item found another's job", detail)
            require(starter.during.arguments == this.arguments, "an item found a job for other arguments", detail)
            is_new = all(starter.number > self.chosen.get(row.name, 0) for row in call.rows)
            require(is_new, "a chosen item found its old job", detail)

    def _may_be_red(self, this):
        failed = self.may_have_failed(this)
        # Without keys, a value that has changed may be there twice: as it is, and as it was when it failed.
        rows = {*this.listing, *(debt.row for debt in self._no_longer_given(this))}
        if not this.is_calm or max(len(failed), sum(row.name in failed for row in rows)) > self.dag.tolerated:
            return True
        if not self.has_lost_items(this):
            return False
        if self._can_not_tell_its_clear(this) or self._has_lost_work(this):
            return True
        is_in_doubt = not all(each.is_reliable for each in self.since_clear)
        return is_in_doubt or (not self.dag.keyed and "key" in str(this.error))

    def _has_lost_work(self, this):
        """No tolerance covers a success that must run again, for its teardown or its batch, and has no input."""
        debts = [debt for debt in self._no_longer_given(this) if debt.row in debt.call.succeeded]
        must_run = any(self._has_whole_calls or debt.call.during.broken == "teardown" for debt in debts)
        return must_run and "had finished" in str(this.error)

    def _can_not_tell_its_clear(self, this):
        has_gone = any(row not in this.listing for each in self.tries for row in each.listing)
        return self.is_rerun_unproven and has_gone and "which of the two" in str(this.error)

    # -- Its outcomes

    def has_lost_items(self, this):
        return bool(self._no_longer_given(this)) or self._can_not_tell_its_clear(this)

    def may_have_failed(self, this):
        """Return the names. A rerun leaves failures as they are, and so may the retry of a try that had finished."""
        may_hold = self.is_rerun or not all(each.is_calm for each in self.since_clear)
        failed = {
            row.name
            for call, row in self.usable
            if row not in call.succeeded and not self.objection(call, row) and (may_hold or call.during is this)
        }
        if any(each.broken == "lookup" for each in self.since_clear):
            failed |= {row.name for row in this.listing if row not in self.stored}
        if self.dag.input in SOURCES and self.dag.secrets:  # Such an item is owed, and its stored input is masked.
            unrendered = {row for each in self.since_clear if each.broken == "lookup" for row in each.listing}
            failed |= {row.name for row in unrendered if row not in this.listing and row not in self.stored}
        # A try that was cut off while it took outcomes back for other arguments leaves its checkpoint incomplete.
        was_cut_off = any(not each.is_reliable and each.arguments == this.arguments for each in self.tries[:-1])
        return failed | {
            debt.row.name
            for debt in self._no_longer_given(this)
            if self._has_whole_calls
            or (self._was_damaged and debt.call.succeeded)
            or (was_cut_off and debt.call.succeeded and debt.call.during.arguments != this.arguments)
            or not (self.follows_clear or (debt.is_done and debt.is_sure))
        }

    def objection(self, call, row):
        """Say why this outcome must not be in the result of the last try, if there is a reason."""
        if call.number <= self.chosen.get(row.name, 0):
            return "a rerun that chose it"
        if call.during.arguments != self.tries[-1].arguments:
            return "a change of arguments"
        return self.unusable.get((call, row))

    def check_remembered(self, rows, calls):
        """Takes the names of the items that follow the given ones in a green ending, and the calls that they keep."""
        this = self.tries[-1]
        debts = self._no_longer_given(this)
        for name in rows:
            due = sum(debt.row.name == name for debt in debts)
            require(rows.count(name) <= due, "an item is in the records that should not be", name)
        for debt in debts:
            # The task has seen that its source drains, so it knows that a try which stored too little has lost items.
            is_warned = self.dag.input in DRAINING and any(call.number < debt.call.number for call in calls)
            if not debt.is_waived and (debt.is_sure or is_warned):
                kind = "a finished item" if debt.is_done else "an owed item"
                require(debt.row.name in rows, f"{kind} is lost that the source no longer gives", debt.row)
                kept = {row for call in calls for row in call.succeeded if row.name == debt.row.name}
                is_stale = self.dag.keyed and debt.is_sure and kept and debt.row not in kept
                require(not is_stale, "a result is kept for an input that had changed", debt.row)
        gone = [debt for debt in debts if debt.row.name not in rows]
        self.debts = {name: debt for name, debt in self.debts.items() if debt not in gone}

    def _no_longer_given(self, this):
        given = {row.name if self.dag.keyed else row for row in this.listing}
        return [debt for name, debt in self.debts.items() if name not in given and self.dag.input in SOURCES]

    def _forbid(self, reason, applies):
        self.unusable |= {pair: reason for pair in self.usable if applies(*pair)}
        self.usable = [pair for pair in self.usable if pair not in self.unusable]

    def _forbid_chosen(self):
        self._forbid("a rerun that chose it", lambda call, row: call.number <= self.chosen.get(row.name, 0))

    def _calls(self):
        return [call for each in self.tries for call in each.calls]

    @property
    def _has_whole_calls(self):
        """What a batch pushes, and its callback, are the whole call's. So its items stand and fall together."""
        return bool(self.dag.batch and (self.dag.pushes or self.dag.callbacks))


def _index(during, row):
    return during.listing.index(row) if row in during.listing else object()
