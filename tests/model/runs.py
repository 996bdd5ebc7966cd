"""
Histories of several Dag runs of an incremental task, and what must hold after each of them.

The task copies a listing of documents, each with a version, to the world outside. A reader mirrors its fresh records
and forgets the removed ones. Whatever has happened before, a run that ends green alone must leave both as its listing.
"""

import contextvars
import copy
import json
import random
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace

from airflow.sdk import DAG, BaseOperator, task, task_group

from taskiter_runner import ItemPolicy, records, source

from .histories import Kill, Step, Writes
from .reference import Try
from .rest import Rest
from .server import DAG_ID, Server
from .worker import Process, current_process

KINDS = ("list", "source", "batches", "group", "spread")
_NAMES = "abcdef"


@dataclass(frozen=True)
class File:
    """What the Dag file says."""

    kind: str = "list"
    across: int = 2
    literal: int = 0
    last_literal: int = 0
    """For a group's last step."""
    revision: int | None = None
    max_items: int | None = None
    incremental: bool = True
    retries: int = 0


@dataclass
class Ended:
    """What one go at a Dag run has done, and what its reader has seen."""

    state: str | None = None
    calls: list = field(default_factory=list)
    first_steps: list = field(default_factory=list)
    values: list | None = None
    pushed: list | None = None
    fresh: dict = field(default_factory=dict)
    removed: list | Exception | None = None
    error: BaseException | None = None
    requests: Counter = field(default_factory=Counter)

    @property
    def ran(self):
        return "".join(sorted(self.calls))


class Nights:
    def __init__(self, kind="list", **listing):
        self.file, self.listing = File(kind), listing
        self.outside, self.mirror = {}, {}
        self.first = Server("none")
        self.runs = self.first.runs
        del self.runs["none"]
        self._count = 0
        self._delayed = defaultdict(list)
        self._held = self._overlaps_at = None

    def edit(self, **changes):
        self.file = replace(self.file, **changes)

    def value_of(self, name):
        return f"{name}{self.listing[name]}/{self.file.literal}/{self.file.last_literal}"

    @property
    def expected(self):
        return {name: self.value_of(name) for name in self.listing}

    def run(self, step=None, *, run_id=None, reads=True, overlapped=None):
        """
        Make a Dag run, or take one up again, and try what is due in it.

        :param reads: Whether its reader succeeds.
        :param overlapped: An item's name, and what to do while that item is running.
        """
        if run_id not in self.runs:
            self._count += 1
            run_id = run_id or f"run{self._count}"
            Server(run_id, self.first).add("work", retries=self.file.retries)
        server, step, self.ended = self.runs[run_id], step or Step(), Ended()
        server.state, ended, (work,) = "running", self.ended, server.of("work")
        file, listing = self.file, dict(self.listing)
        for number in range(file.across if file.kind == "spread" else 0):
            share = server.instances.get(("work__shares", number)) or server.add("work__shares", number, work.retries)
            if share.is_due:
                self._try(
                    server, share, step if step.share % file.across == number else Step(fails=step.fails), overlapped
                )
                self.ended = ended
        if not any(each.is_due for each in server.of("work__shares")[: file.across]):
            self._try(server, work, Step() if file.kind == "spread" else step, overlapped)
        self.ended, ended.state = ended, work.state
        if not work.is_due:
            self._read(server, file, listing, is_applied=reads)
            server.state = (
                "success" if work.state == "success" and isinstance(ended.removed, list) and reads else "failed"
            )
        return ended

    def read_again(self, run_id):
        self.ended = Ended()
        self._read(self.runs[run_id], self.file, self.listing, is_applied=False)
        return self.ended

    def report(self, run_id):
        return json.loads(self.runs[run_id].of("work")[0].xcoms["taskiter.report"])

    def clear(self, run_id, *, keep_state=True):
        self.runs[run_id].clear(list(self.runs[run_id].instances.values()), keep_state=keep_state)

    def rerun(self, run_id, *options):
        server = self.runs[run_id]
        code, printed = Rest(server, self._parsed(), None, list(server.instances.values())).rerun("work", *options)
        assert code == 0, printed

    def change_outside(self, name, value):
        (self.outside.__setitem__ if self._held is None else lambda *both: self._held.append(both))(name, value)

    def note_item(self, process, name):
        """From here on, what the try does is held back until another run has had its turn."""
        if name == self._overlaps_at and self._held is None:
            self._held, self._before = [], (copy.deepcopy(vars(process._instance)), dict(self.first.variables))

    def _try(self, server, instance, step, overlapped=None):
        self._overlaps_at = overlapped and overlapped[0]
        process = Process(server, self, instance, step, facts := Try(), self._delayed[instance], lambda _: None)
        contextvars.copy_context().run(process.run, self._parsed().get_task(instance.task_id))
        if self._held is not None:
            self._overlap(instance, overlapped[1])
        self.ended.requests += process.sent if instance.task_id != "read" else Counter()
        self.ended.error = self.ended.error or facts.error
        return facts

    def _overlap(self, instance, meanwhile):
        held, (fields, variables), self._held = self._held, self._before, None
        ended_fields, ended_variables, now = dict(vars(instance)), dict(self.first.variables), self.first.variables
        vars(instance).update(fields)
        now.clear()
        now.update(variables)
        file, listing = self.file, dict(self.listing)
        meanwhile()
        self.file, self.listing = file, listing
        vars(instance).update(ended_fields)
        for key in variables.keys() - ended_variables.keys():
            now.pop(key, None)
        now.update({key: ended_variables[key] for key in ended_variables.keys() - variables.keys()})
        self.outside.update(held)

    def _read(self, server, file, listing, *, is_applied):
        ended = self.ended
        facts = self._try(server, server.add("read"), Step())
        assert facts.state == "success", repr(facts.error)
        if ended.state == "success":
            given = list(listing)[: file.max_items]
            assert ended.values == [f"{name}{listing[name]}/{file.literal}/{file.last_literal}" for name in given]
            assert file.kind != "batches" or sorted("".join(ended.pushed)) == sorted(given)
        if isinstance(ended.removed, list):
            assert not {*ended.removed} & {*listing}, "a key that is there counts as removed"
            if is_applied and ended.state == "success":
                self.mirror |= ended.fresh
                for name in ended.removed:
                    self.mirror.pop(name, None)
                    self.outside.pop(name, None)

    def _parsed(self):
        file = self.file
        whole = {
            "key": "{doc[name]}",
            "incremental": file.incremental,
            "revision": file.revision,
            "max_items": file.max_items,
        }
        given = [{"name": name, "version": version} for name, version in self.listing.items()]
        with DAG(DAG_ID, auto_register=False) as dag:
            if file.kind == "group":

                @task_group(group_id="work", task_concurrency=1, item_policy=ItemPolicy(**whole))
                def defined(doc):
                    return task(last_step)(task(first_step)(doc, file.literal), file.last_literal)

            else:
                policy = ItemPolicy(**whole, batch_size=2 if file.kind == "batches" else None)
                defined = task(work, task_concurrency=1, item_policy=policy, retries=file.retries)
                defined = defined.partial(literals=f"{file.literal}/{file.last_literal}")
            defined = defined.spread(across=file.across) if file.kind == "spread" else defined
            output = defined.iterate(doc=listed() if file.kind == "source" else given)
            Reader(task_id="read", output=output, trigger_rule="all_done")
        return dag


@source
def listed():
    process = current_process()
    for position, (name, version) in enumerate(listing := list(process.world.listing.items())):
        if process.step.breaks == "source" and position == len(listing) // 2:
            raise ConnectionError("the listing broke off")
        yield {"name": name, "version": version}


def _copied(name, value):
    process = current_process()
    nights, step = process.world, process.step
    with process.alive():
        nights.note_item(process, name)
        nights.ended.calls.append(name)
        nights.change_outside(name, "half written" if name in step.fails else value)
        if step.kill and step.kill.at == name:
            process.kill()
    return ValueError(f"can't copy {name}") if name in step.fails else value


def _raised(result):
    if isinstance(result, Exception):
        raise result
    return result


def work(doc, literals, ti=None):
    if isinstance(doc, dict):
        return _raised(_copied(doc["name"], f"{doc['name']}{doc['version']}/{literals}"))
    ti.xcom_push("names", "".join(each["name"] for each in doc))
    return [_copied(each["name"], f"{each['name']}{each['version']}/{literals}") for each in doc]


def first_step(doc, literal):
    with (process := current_process()).alive():
        process.world.ended.first_steps.append(doc["name"])
    return f"{doc['name']}{doc['version']}/{literal}"


def last_step(text, literal):
    return _raised(_copied(text[0], f"{text}/{literal}"))


class Reader(BaseOperator):
    def __init__(self, output, **kwargs):
        super().__init__(**kwargs)
        self.read = output

    def execute(self, context):
        nights = current_process().world
        ended, ti = nights.ended, context["ti"]
        ended.values = list(self.read.resolve(context))
        ended.pushed = list(ti.xcom_pull("work", key="names") or ()) if ended.state == "success" else None
        ended.fresh = {each.key: each.value for each in records(self.read, "success", fresh=True).resolve(context)}
        try:
            removed = records(self.read, "removed").resolve(context) if nights.file.incremental else []
            ended.removed = [each.key for each in removed]
        except RuntimeError as error:
            ended.removed = error


# -- Generated histories


def play(seed):
    """Tell the history on the standard output as it goes."""
    chance = random.Random(seed)
    nights = Nights(KINDS[seed % len(KINDS)], **dict.fromkeys(_NAMES[:4], 0))
    may_linger, last = False, None
    """Whether a key may have been forgotten before it was reported, and the listing of a run that left all in order."""
    for _ in range(chance.randint(4, 8)):
        _edit(nights, chance)
        event = chance.choice(_EVENTS) if nights.runs else "calm"
        print(event, nights.file, nights.listing)
        if event != "calm":
            may_linger |= _disturb(nights, chance, event)
            last = None
            if chance.random() < 0.6:
                continue
            _edit(nights, chance)
            print("then", nights.file, nights.listing)
        print(" ", ended := nights.run())
        assert ended.state == "success"
        assert nights.outside.items() >= nights.expected.items(), "the world outside is stale"
        if not isinstance(ended.removed, list):
            assert may_linger, ended.removed
            last = None
            continue
        assert nights.mirror.items() >= nights.expected.items(), "the reader has missed a change"
        assert may_linger or nights.outside == nights.mirror == nights.expected, "a removal was not reported"
        if last and last[0] == nights.file.revision and nights.file.kind != "batches":
            assert ended.ran == "".join(sorted(name for name, _ in nights.expected.items() - last[1].items()))
            assert sorted(ended.removed) == sorted(last[1].keys() - nights.listing.keys())
        last = nights.file.revision, nights.expected
    nights.run(), nights.run(), nights.run()
    parts = nights.file.across + 1 if nights.file.kind == "spread" else 1
    assert len(nights.first.variables) - 1 <= 2 * parts, "claims pile up"


_EVENTS = (
    *("calm", "calm", "calm", "failure", "reader fails", "kill", "lost writes", "retry", "trial"),
    *("overlap", "overlap", "clear", "backfill", "deletion", "damage", "not incremental"),
)


def _edit(nights, chance):
    for name in chance.sample(_NAMES, chance.randint(0, 3)):
        if name in nights.listing and chance.random() < 0.4:
            del nights.listing[name]
        else:
            nights.listing[name] = 1 - nights.listing.get(name, 1)
    if chance.random() < 0.3:
        nights.listing = dict(chance.sample(list(nights.listing.items()), len(nights.listing)))
    if chance.random() < 0.2:
        option = chance.choice(["literal", "last_literal", "revision"])
        nights.edit(**{option: 1 - (getattr(nights.file, option) or 0)})
    if chance.random() < 0.3 and nights.file.kind == "spread":
        nights.edit(across=chance.randint(1, 3))


def _disturb(nights, chance, event):
    """Say whether it may have cost the knowledge of a key."""
    name, old = chance.choice(_NAMES), chance.choice(list(nights.runs)[-3:])
    at = chance.choice([name, chance.randrange(40)])
    kill = Step(kill=Kill(chance.random() < 0.5, at), share=chance.randrange(3))
    faults = Step(fails=name, breaks=chance.choice([None, "source"]))
    match event:
        case "failure":
            print(" ", faults, nights.run(faults))
        case "reader fails":
            print(" ", nights.run(reads=False))
        case "kill":
            print(" ", kill, nights.run(kill))
        case "lost writes":
            kind, fate = chance.choice(["PutVariable", "DeleteVariable", "SetXCom"]), chance.choice(_FATES)
            step = Step(writes=(Writes(kind, fate, chance.randrange(5), tries_later=0, requests_later=9),))
            print(" ", step, nights.run(step))
        case "trial" | "not incremental":
            file = nights.file
            nights.edit(**{"max_items": chance.randint(1, 3)} if event == "trial" else {"incremental": False})
            print(" ", ended := nights.run())
            assert ended.removed == [] or event != "trial"
            nights.file = file
        case "retry":
            nights.edit(retries=int(nights.file.kind != "group"))
            print(
                " ",
                step := chance.choice([kill, faults]),
                nights.run(step, run_id=(run_id := f"retried{chance.random()}")),
            )
            if chance.random() < 0.5:
                _as_it_was(nights, lambda: _another_run(nights, chance))
            if nights.file.kind != "spread":
                _edit(nights, chance)
            if nights.runs[run_id].of("work")[0].is_due:
                print("  retry", nights.listing, nights.run(run_id=run_id))
            nights.edit(retries=0)
        case "overlap":
            print(" ", name, nights.run(overlapped=(name, lambda: _another_run(nights, chance))))
        case "clear" | "backfill":
            old = list(nights.runs)[-1] if event == "clear" else old
            nights.clear(old, keep_state=chance.random() < 0.5)
            for each in nights.runs[old].of("work__shares")[nights.file.across :]:
                each.state, each.xcoms = "removed", {}
            print(" ", old, ended := nights.run(run_id=old))
            assert ended.state == "success"
            assert nights.outside.items() >= nights.expected.items(), "the world outside is stale after a clear"
        case "deletion":
            print(" ", old)
            del nights.runs[old]
        case "damage":
            for each in nights.runs[old].instances.values():
                each.xcoms = {key: text for key, text in each.xcoms.items() if chance.random() < 0.6}
            if len(keys := list(nights.first.variables)[1:]) and chance.random() < 0.3:
                nights.first.variables[chance.choice(keys)] = "{"
    return event not in ("failure", "reader fails", "trial", "clear", "backfill", "overlap")


_FATES = ("doubled", "lost", "unanswered", "late")


def _another_run(nights, chance):
    _edit(nights, chance)
    print("  meanwhile", nights.file, nights.listing, nights.run())


def _as_it_was(nights, action):
    file, listing = nights.file, dict(nights.listing)
    action()
    nights.file, nights.listing = file, listing
