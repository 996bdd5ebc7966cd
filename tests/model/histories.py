"""What a history is, and how one is generated. A history is plain data, and prints as the code that makes it."""

import random
from dataclasses import dataclass, fields

from hypothesis import strategies as st

NAMES = "abcdefghijklmnopqrstuvwxyz"
DRAINING = ("outbox", "queue")
SOURCES = ("source", *DRAINING)
WRITES = ("SetTaskStateStore", "SetXCom", "DeleteTaskStateStore", "DeleteXCom")
LISTING_EDITS = ("append", "prepend", "rotate", "change", "remove")
ARGUMENT_EDITS = ("literal", "function", "closure", "bound", "password", "param", "revision")
END = 999
"""More requests than any try makes."""


class Data:
    def __repr__(self):
        given = [(field.name, getattr(self, field.name), field.default) for field in fields(self)]
        return f"{type(self).__name__}({', '.join(f'{name}={it!r}' for name, it, usual in given if it != usual)})"


data = dataclass(frozen=True, repr=False)


@data
class Dag(Data):
    input: str = "list"
    """
    A "list" in the Dag file; the output of a "plain", "mapped" or "iterated" upstream; a "source"; an "outbox", which
    stops giving an item that has succeeded; or a "queue", which stops giving one that has been called.
    """
    items: int = 3
    keyed: bool = False
    retries: int = 1
    concurrency: int = 1
    batch: int | None = None
    tolerated: int = 0
    shares: int = 0
    ancestors: int = 0
    """How many tasks stand in a row before it. The first empties the table that the items write to."""
    pushes: bool = False
    jobs: bool = False
    """Each call starts a remote job, unless it finds the id of one in its state store."""
    resource: str | None = None
    """Items write through a resource that commits in its teardown: one for the "task", or for each "thread"."""
    callbacks: bool = False
    secrets: bool = False
    """Inputs, keys and errors hold a password."""
    templates: bool = False
    """An argument is a template that looks a variable up."""


@data
class Edit(Data):
    what: str = "append"
    """One of `LISTING_EDITS` or `ARGUMENT_EDITS`, or "folder", which is the source's argument."""
    at: int = 0


@data
class Clear(Data):
    what: str = "task"
    """The "task" or one "share", with downstream tasks; the Dag "run"; or the first "ancestor" and nothing else."""
    keep_state: bool = True
    """Airflow 3.4 offers the choice when tasks are cleared."""


@data
class Mark(Data):
    state: str = "success"


@data
class Rerun(Data):
    index: int | None = None
    """None for the failed items."""
    mishap: str | None = None
    """The command is "killed" before its clear or "dies" after it, or that clear's "request" or "reply" is lost."""
    scheduler_lags: bool = False
    """Otherwise the task is scheduled while the command still runs."""
    upstream: bool = False
    """It is for the iterated upstream."""


@data
class Kill(Data):
    hard: bool = False
    at: str | int = 0
    """As the item of this name has done its work, or before the request of this number."""


@data
class Writes(Data):
    """What becomes of some of a try's writes of one kind."""

    kind: str = WRITES[0]
    fate: str = "doubled"
    """
    "doubled" is carried out now and again later. The others give the task an error: "lost" is never carried out,
    "unanswered" is now, and "late" is later.
    """
    first: int = 0
    count: int = 1
    tries_later: int = 0
    requests_later: int = END
    """If the try makes fewer, it lands once that has ended."""


@data
class Step(Data):
    """The world changes, the user acts, and then whatever is due has one try."""

    edits: tuple = ()
    actions: tuple = ()
    impatient: bool = False
    """Otherwise the actions are left out while a retry is due."""
    fails: str = ""
    slow: str = ""
    """The items before which some seconds pass."""
    kill: Kill | None = None
    writes: tuple = ()
    breaks: str | None = None
    """The resource's "teardown", the "source" halfway, each "lookup", or the "report" of the task's success."""
    share: int = 0
    """The one that the kill and the writes are for, or after the last the collector. `Clear` means it too."""


@data
class History(Data):
    """After its steps nothing more goes wrong, and the user does what it takes to get the task green."""

    dag: Dag = Dag()
    steps: tuple = ()

    def __str__(self):
        return "\n".join([f"History({self.dag}, (", *(f"    {step}," for step in self.steps), "))"])


def generate(pick):
    """``pick`` chooses one of a sequence. The simplest choice comes first, so that histories shrink."""
    dag = _dag(pick)
    return History(dag, tuple(_step(pick, dag, is_first=not number) for number in range(pick([1, 2, 2, 3, 3, 4]))))


def numbered(seed):
    return generate(random.Random(seed).choice)


@st.composite
def histories(draw):
    return generate(lambda choices: choices[draw(st.integers(0, len(choices) - 1))])


def _one_in(pick, number):
    return pick(range(number)) == number - 1


def _dag(pick):
    input = pick(["list", "list", "list", "plain", "plain", "mapped", "iterated", "source", "source", *SOURCES])
    return Dag(
        input=input,
        items=pick([2, 3, 4, 5, 6]),
        keyed=pick([False, True, input in SOURCES]),
        retries=pick([1, 0, 1, 2]),
        concurrency=pick([1, 1, 3]),
        batch=pick([None, None, None, 2, 3]),
        tolerated=pick([0, 0, 0, 1, 2]),
        shares=2 if input not in SOURCES and _one_in(pick, 7) else 0,
        ancestors=pick([0, 0, 1, 2]),
        pushes=_one_in(pick, 3),
        jobs=_one_in(pick, 4),
        resource=pick([None, None, None, None, None, None, "task", "thread"]),
        callbacks=_one_in(pick, 4),
        secrets=_one_in(pick, 6),
        templates=_one_in(pick, 8),
    )


def _step(pick, dag, is_first):
    names = NAMES[: dag.items + (not is_first)]

    def some(*counts):
        return "".join(sorted({pick(names) for _ in range(pick(counts))}))

    trouble = pick([None, None, None, None, "kill", "kill", "writes", "writes", "writes", "both", "breaks"])
    breakable = ["report", *["teardown"] * 3 * bool(dag.resource), *["source"] * (dag.input in SOURCES)]
    if dag.templates and _one_in(pick, 3):
        trouble, breakable = "breaks", ["lookup"]
    return Step(
        edits=() if is_first else tuple(_edit(pick, dag) for _ in range(pick([0, 0, 0, 1, 1, 2]))),
        actions=() if is_first else _actions(pick, dag),
        impatient=not is_first and _one_in(pick, 6),
        fails=some(0, 1, 1, 2) if is_first else some(0, 0, 1, 2),
        slow=some(0, 1, 1, 2) if trouble else "",
        kill=Kill(pick([False, True]), pick(pick([names, range(16)]))) if trouble in ("kill", "both") else None,
        writes=tuple(_writes(pick) for _ in range(pick([1, 1, 2]))) if trouble in ("writes", "both") else (),
        breaks=pick(breakable) if trouble == "breaks" else None,
        share=pick(range(dag.shares + 1)),
    )


def _edit(pick, dag):
    if _one_in(pick, 3):
        return Edit(pick([*ARGUMENT_EDITS, *["folder"] * 2 * (dag.input in SOURCES)]))
    return Edit(pick(LISTING_EDITS), pick(range(dag.items)))


def _actions(pick, dag):
    def clear():
        return Clear(pick(["task", "task", "run", "run", *["share"] * 2 * bool(dag.shares)]), not _one_in(pick, 4))

    def rerun(mishap=None):
        return Rerun(pick([None, *range(dag.items)]), mishap, _one_in(pick, 4))

    def mark():
        return Mark(pick(["success", "failed"]))

    plans = [
        *[lambda: [clear()]] * 5,
        *[lambda: [rerun()]] * 5,
        lambda: [rerun(), rerun()],
        lambda: [rerun(), clear()],
        lambda: [rerun(), mark(), pick([clear, rerun])()],
        lambda: [rerun(pick(["reply", "reply", "dies"]))],
        lambda: [rerun(pick(["killed", "killed", "request"])), pick([clear, clear, rerun])()],
        lambda: [mark(), pick([clear, rerun])()],
        *[lambda: [Clear("ancestor"), pick([clear, rerun])()]] * 2 * bool(dag.ancestors),
        *[lambda: [Clear("ancestor")]] * bool(dag.ancestors),
        *[lambda: [Rerun(0, upstream=True)]] * 6 * (dag.input == "iterated"),
    ]
    return tuple(pick(plans)())


def _writes(pick):
    fate = pick(["doubled", "doubled", "doubled", "late", "lost", "unanswered"])
    lands = pick([(0, END), (0, END), (0, 1), (0, 3), (1, 0), (1, 4), (1, 8), (1, 12), (1, END), (1, END)])
    return Writes(
        pick([*WRITES[:2], *WRITES]),
        fate,
        pick([0, 0, 0, 1, 1, 2, 3, 5]),
        pick([1, 1, 2, 3, END]),
        *(lands if fate in ("doubled", "late") else ()),
    )
