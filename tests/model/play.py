"""Playing one history: the scheduler's and the user's part, with the reference told of all that happens."""

import contextvars
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

from airflow.sdk._shared.secrets_masker import _secrets_masker
from pydantic_core import to_json

from .endings import Ending, check_no_secret, name_of
from .histories import SOURCES, Clear, Edit, Mark, Rerun, Step
from .reference import GREEN, Reference, Try, Violation, require
from .rest import Rest
from .server import HAS_ATTEMPTS, Server
from .worker import Process, as_worker
from .world import ANCESTORS, PASSWORDS, SECRET, World

_MOST_LAST_STEPS = 8


@contextmanager
def stage():
    """Histories are played inside it."""
    masker = _secrets_masker()
    with as_worker(), mock.patch.multiple(masker, patterns=set(masker.patterns), replacer=masker.replacer):
        for password in PASSWORDS:
            masker.add_mask(password)
        yield


def play(history):
    """Return the lines that tell what happened, or raise a `Violation` that has them as a note."""
    run = Run(history.dag)
    try:
        for step in history.steps:
            run.take(step)
        run.finish()
    except Violation as violation:
        violation.add_note("\n".join([str(history), *run.story]))
        raise
    return run.story


class Run:
    def __init__(self, dag):
        self.story = []
        self._dag, self._world, self._server = dag, World(dag), Server()
        add = self._server.add
        self._ancestors = [add(task_id) for task_id in ANCESTORS[: dag.ancestors]]
        self._listing = add("listing") if dag.input not in ("list", *SOURCES) else None
        self._fetch = add("fetch") if dag.input == "iterated" else None
        self._task = add("work", retries=dag.retries)
        workers = [add("work__shares", number, dag.retries) for number in range(dag.shares)] or [self._task]
        self._references = {each: Reference(dag) for each in workers}
        self._own = list(dict.fromkeys([*workers, self._task]))
        self._readers = [add("read"), add("read_records")]
        self._delayed = defaultdict(list)
        self._last = {}
        """By instance, its last try."""
        self._upstream_runs = 0
        self._upstream_rows = None
        self._shown = None
        """The records as the user has last seen them, if they are those of the last try."""
        self._must_take_rerun = False

    def take(self, step):
        for edit in step.edits:
            self._world.edit(edit)
        if (step.impatient and self._last) or not any(each.is_due for each in self._own):
            for action in step.actions:
                {Clear: self._clear, Mark: self._mark, Rerun: self._rerun}[type(action)](action, step)
                self._must_take_rerun = False
        self._run_upstreams()
        self._run_task(step)
        self._check_secrets()

    def finish(self):
        """A red task is cleared. If that does not help, as when it asks for keys, it also gets a new revision."""
        clears = 0
        for _ in range(_MOST_LAST_STEPS):
            if self._task.state in GREEN and not any(each.is_due for each in self._own):
                return
            is_stuck = not any(each.is_due for each in self._own)
            self.take(Step(edits=(Edit("revision"),) if is_stuck and clears else (), actions=(Clear(),)))
            clears += is_stuck
        require(self._task.state in GREEN, "it never ends green", self._task.state)

    # -- The user

    def _clear(self, clear, step):
        self.story.append(f"{clear}")
        if clear.what == "ancestor":
            for reference in self._references.values():
                reference.may_doubt_retry = not HAS_ATTEMPTS
            return self._server.clear(self._ancestors[:1], keep_state=True)
        own = self._own if clear.what != "share" else [self._own[step.share % len(self._references)], self._task]
        keeps_state = clear.keep_state or clear.what == "run" or not HAS_ATTEMPTS
        cleared = list(self._server.instances.values()) if clear.what == "run" else [*{*own}, *self._readers]
        self._server.clear(cleared, keep_state=keeps_state)
        for each in self._references.keys() & cleared:
            self._references[each].cleared(keeps_state=keeps_state)

    def _mark(self, mark, _):
        self.story.append(f"{mark}")
        for each in self._own:
            self._server.end(each, mark.state)
        for reference in self._references.values():
            reference.marked()

    def _rerun(self, rerun, _):
        records = self._shown or []
        index = rerun.index if rerun.index is None or rerun.upstream else rerun.index % (len(records) or 1)
        options = ["--failed"] if index is None else ["--index", str(index)]
        must_wait = rerun.scheduler_lags or any(each.is_due for each in self._ancestors)
        schedulable = [] if must_wait else [self._fetch] if rerun.upstream else list(self._references)
        rest = Rest(self._server, self._world.parsed, rerun.mishap, schedulable)
        code, printed = rest.rerun("fetch" if rerun.upstream else "work", *options)
        self.story.append(f"{rerun}: exit {code}, cleared {[*map(str, rest.cleared)]}; {' '.join(printed.split())}")
        require(not code or not rest.cleared, "a rerun cleared the task and then gave up", printed)
        # On Airflow 3.4, a task that is yet to be scheduled shows no trace of a second clear.
        may_be_plain = code is None or (HAS_ATTEMPTS and must_wait)
        if rerun.upstream:
            for each in self._references.keys() & rest.cleared:
                self._references[each].cleared(keeps_state=not may_be_plain)
            return
        require(code == 0 or rerun.mishap or not self._must_take_rerun, "a rerun is refused for no reason", printed)
        chosen = [each for each in records if (each.state == "failed" if index is None else each.index == index)]
        names = {name_of(each) for each in chosen}
        if code == 0 and chosen:
            require(any(each.is_due for each in self._references), "a rerun has cleared nothing", printed)
        for instance, reference in self._references.items():
            if instance in rest.cleared or (code == 0 and instance.is_due):
                promised = names - {None} if code == 0 or reference.is_finished else set()
                is_known = bool(records) and promised == names
                reference.asked(promised, has_cleared=instance in rest.cleared, is_known=is_known)
                if code is None:
                    reference.excuse()
                elif must_wait:
                    reference.doubt_rerun(is_untraceable=HAS_ATTEMPTS)

    # -- The scheduler

    def _run_upstreams(self):
        for each in self._ancestors:
            if each.is_due:
                self._pretend(each)
        if self._listing and self._listing.is_due:
            self._upstream_rows = list(self._world.listing)
            self._pretend(self._listing, values := [self._world.as_input(row) for row in self._upstream_rows])
            if self._dag.input == "mapped":
                for each in self._server.of("fetch"):
                    del self._server.instances["fetch", each.map_index]
                for index, value in enumerate(values):
                    self._pretend(self._server.add("fetch", index), value)
        if self._fetch and self._fetch.is_due:
            facts = self._try(self._fetch, Step(), Try())
            require(facts.state == "success", "an upstream is red for no reason", repr(facts.error))

    def _pretend(self, instance, value=None):
        """A stock task needs no worker."""
        self._server.start(instance)
        instance.xcoms = {} if value is None else {"return_value": to_json(value)}
        self._server.end(instance, "success")
        self._upstream_runs += 1

    def _run_task(self, step):
        due = [each for each in self._own if each.is_due]
        for number, instance in enumerate(self._own):
            faults = step if step.share % len(self._own) == number else Step(fails=step.fails)
            if instance in due and instance in self._references:
                self._run_items(instance, faults)
            elif instance in due and not any(each.is_due for each in self._references):
                self._collect(replace(faults, kill=faults.kill if faults.kill and faults.kill.hard else None))
        if due:
            self._shown = None
        if due and not self._task.is_due:
            self._read()

    def _now(self):
        listing = self._upstream_rows if self._listing else self._world.listing
        return Try(list(listing), self._world.arguments, (self._upstream_runs, self._world.edits["folder"]))

    def _run_items(self, instance, step):
        reference = self._references[instance]
        reference.begin(facts := self._now())
        reference.end(self._try(instance, step, facts, reference.landed_late))

    def _collect(self, step):
        if all(each.state == "failed" for each in self._references):
            self._last[self._task] = self._now()
            return self._server.end(self._task, "upstream_failed")
        facts = self._now()
        self._try(self._task, step, facts, facts.late_writes.add)
        shares = [each.tries[-1] for each in self._references.values()]
        failures = sum(len(each.may_have_failed(each.tries[-1])) for each in self._references.values())
        agree = all(
            (each.state, each.listing, each.arguments) == ("success", facts.listing, facts.arguments)
            and instance.state == "success"
            and instance.id == each.instance_id
            and not each.late_writes
            and (not self._fetch or each.upstream_id == self._fetch.id)
            for instance, each in zip(self._references, shares, strict=True)
        )
        may_be_red = not facts.is_calm or not agree or failures > self._dag.tolerated
        require(facts.state in GREEN or may_be_red, "the collector is red for no reason", repr(facts.error))

    def _try(self, instance, step, facts, on_late=None):
        process = Process(self._server, self._world, instance, step, facts, self._delayed[instance], on_late)
        facts.instance_id, facts.upstream_id = instance.id, self._fetch and self._fetch.id
        if instance not in self._readers:
            self._world.parse(anew=any(each.kill for each in self._last.values()))
        contextvars.copy_context().run(process.run, self._world.parsed.get_task(instance.task_id))
        self._last[instance] = facts
        if instance in self._own:
            self.story.append(_told(instance, facts))
        return facts

    def _read(self):
        is_green = self._task.state in GREEN
        reader = self._readers[self._task.state != "success"]
        reader.xcoms = {}
        facts = self._try(reader, Step(), Try())
        tries = [self._last[each] for each in self._own if each in self._last]
        if facts.seen is None:
            self.story.append(f"{reader} failed: {facts.error!r}")
            is_contradicted = any("XCom" in kind for each in tries for kind in each.late_writes)
            is_due = is_green or (all(each.is_calm for each in tries) and not self._dag.shares)
            require(is_contradicted or not is_due, "a reader fails for no reason", repr(facts.error))
            return
        records = facts.seen.records
        self.story.append(f"{reader} got {[each.value or each.state for each in records]}, pushed {facts.seen.pushed}")
        references, last = list(self._references.values()), self._last[self._task]
        ending = Ending(self._dag, references, last.listing, facts.seen)
        has_run_all = not (self._dag.shares or last.kill or last.broken or last.lost_writes)
        has_run_all = has_run_all and not references[0].has_lost_items(last) and "items failed" in str(last.error)
        if is_green:
            ending.check_green()
        elif has_run_all:
            ending.check_records()
        self._shown = records
        self._must_take_rerun = bool(records) and (is_green or has_run_all) and all(each.is_calm for each in tries)

    def _check_secrets(self):
        for instance, key, stored in self._server.written:
            if instance in self._own:
                check_no_secret(SECRET, key, stored)
        self._server.written.clear()


def _told(instance, facts):
    calls = [[call.result(row) + "!" * (row not in call.succeeded) for row in call.rows] for call in facts.calls]
    mishaps = [
        *([f"{facts.kill} kill"] if facts.kill else []),
        *([f"broken {facts.broken}"] if facts.broken else []),
        *(["lost writes"] if facts.lost_writes else []),
        *(f"late {kind}" for kind in sorted(facts.late_writes)),
    ]
    error = f" ({type(facts.error).__name__}: {str(facts.error).partition(chr(10))[0][:150]})" if facts.error else ""
    called = " ".join("+".join(each) for each in calls) or "nothing"
    return f"{instance} over {facts.listing} called {', '.join([called, *mishaps])}: {facts.state}{error}"
