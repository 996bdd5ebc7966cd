"""Generated task groups and their tries, and a reference that takes one item through one step after another."""

import contextvars
import random
from dataclasses import dataclass, field

from airflow.sdk import DAG, BaseOperator, task, task_group
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy, records, source

from .histories import Kill, Step
from .reference import Try
from .rest import Rest
from .server import DAG_ID, Server
from .worker import Process, current_process

KINDS = (
    "plain",
    "plain",
    "memory",
    "memory",
    "async",
    "batched",
    "nested",
    "nested batched",
    "branch",
    "short circuit",
)
EARLY = ("one_success", "one_failed", "one_done")
RULES = ("all_success",) * 8 + EARLY + ("all_done", "all_failed", "all_skipped", "none_failed", "none_skipped")
RULES += ("none_failed_min_one_success", "all_done_min_one_success")
FAILURES = ("failed", "upstream_failed")
TRIES = 6


@dataclass
class Task:
    name: str
    kind: str
    parents: list
    takes: list
    """The parents whose values it gets."""
    rule: str
    width: int | None


@dataclass
class Case:
    tasks: list
    result: str | None
    items: int
    in_flight: int
    keyed: bool
    from_source: bool
    skips: set
    """Of (step, item). For a branch or a short circuit, that it rules its first child or all out."""
    failures: set
    """Of (step, item, try)."""
    kills: dict
    """By try: whether it is hard, and after how many calls."""
    rerun: tuple | None
    """The item and the step of one that follows the first green try."""
    renamed_in: int | None
    """The try from which on two steps have each other's names."""
    is_steady: bool
    """Whether a value in memory is the same in every try."""

    def children(self, name):
        return [each.name for each in self.tasks if name in each.parents]

    def after(self, name):
        return {later for child in self.children(name) for later in (child, *self.after(child))}


def numbered(seed):
    pick, tasks = random.Random(seed), []
    for name in "abcdef"[: pick.randint(1, 6)]:
        parents = sorted(
            pick.sample([each.name for each in tasks], min(len(tasks), pick.choice([0, 1, 1, 1, 1, 2, 3])))
        )
        takes = [each for each in parents if pick.random() < 0.8]
        rule = pick.choice(RULES) if parents else "all_success"
        tasks.append(Task(name, pick.choice(KINDS), parents, takes, rule, pick.choice([None, None, 1, 3])))
    items, names = pick.randint(1, 4), [each.name for each in tasks]
    pairs = [(name, item) for name in names for item in range(items)]
    # A value that is made again, for a later step's sake, is always had.
    stored = [pair for pair in pairs if tasks[names.index(pair[0])].kind != "memory"]
    return Case(
        tasks,
        pick.choice([None, pick.choice(names), names[-1], names[-1]]),
        items,
        pick.choice([1, 2, 8]),
        keyed=pick.random() < 0.3,
        from_source=pick.random() < 0.3,
        skips={pair for pair in pairs if pick.random() < 0.1},
        failures={(*pair, n) for n in (1, 2) for pair in (stored if n > 1 else pairs) if pick.random() < 0.15},
        kills={n: (pick.random() < 0.5, pick.randint(1, len(pairs))) for n in (1, 2) if pick.random() < 0.2},
        rerun=(pick.randrange(items), pick.choice([None, *names])) if pick.random() < 0.4 else None,
        renamed_in=2 if len(tasks) > 1 and pick.random() < 0.1 else None,
        is_steady=pick.random() < 0.6,
    )


# -- The reference


def verdict(rule, parents):
    """Return None if the step runs, and otherwise its state. This is the table in Airflow's documentation."""
    succeeded, skipped = parents.count("success"), parents.count("skipped")
    failed = len(parents) - succeeded - skipped
    runs, is_upstream_failed = {
        "all_success": (succeeded == len(parents), failed),
        "all_done": (True, False),
        "all_failed": (failed == len(parents), False),
        "all_skipped": (skipped == len(parents), False),
        "one_success": (succeeded, failed),
        "one_failed": (failed, False),
        "one_done": (succeeded or "failed" in parents, False),
        "none_failed": (not failed, True),
        "none_skipped": (not skipped, False),
        "none_failed_min_one_success": (succeeded and not failed, failed),
        "all_done_min_one_success": (succeeded and not skipped, not skipped),
    }[rule]
    return None if runs or not parents else "upstream_failed" if is_upstream_failed else "skipped"


def states_of(case, item, try_of):
    """Return each step's state, and the steps that have run. ``try_of`` says in which try a step has."""
    states, ran, ruled_out = {}, set(), set()
    for each in case.tasks:
        name, chooses = each.name, each.kind in ("branch", "short circuit")
        state = "skipped" if name in ruled_out else verdict(each.rule, [states[parent] for parent in each.parents])
        if state is None:
            ran.add(name)
            is_skip = (name, item) in case.skips
            state = "failed" if (name, item, try_of(name)) in case.failures else "success"
            if is_skip and state == "success":
                state = "success" if chooses else "skipped"
                ruled_out |= case.after(name) if each.kind == "short circuit" else set()
                if each.kind == "branch":
                    first, followed = case.children(name)[:1], case.children(name)[1:]
                    ruled_out |= set(first).difference(*map(case.after, followed))
        states[name] = state
    return states, ran


def state_of_item(case, states):
    leaves = [name for name in states if not case.children(name)]
    if any(states[name] in FAILURES for name in (*leaves, *filter(None, [case.result]))):
        return "failed"
    return (
        "skipped" if {states[name] for name in ([case.result] if case.result else leaves)} == {"skipped"} else "success"
    )


def may_race(case):
    """Say whether a step may start while one of its parents still runs, as it may in Airflow."""
    return any(each.rule in EARLY and len(each.parents) > 1 for each in case.tasks)


# -- The user's side


@dataclass
class World:
    case: Case
    number: int = 0
    """That of the latest try."""
    calls: list = field(default_factory=list)
    """Each is (try, step, item, what it got, what it gave)."""

    def call(self, name, item, got, part=0):
        process = current_process()
        with process.alive():
            number = self.number
            is_memory = any(each.name == name and each.kind == "memory" for each in self.case.tasks)
            value = f"{name} of {item} in {'memory' if is_memory and self.case.is_steady else f'try {number}'}"
            self.calls += [] if part else [(number, name, item, got, value)]
            count = sum(call[0] == number for call in self.calls)
        if number in self.case.kills and count == self.case.kills[number][1] and not part:
            process.be_slow()
            process.kill()
        if (name, item, number) in self.case.failures and not part:
            raise ValueError(value)
        return value

    def define(self, number):
        case = self.case
        swapped = {"a": "b", "b": "a"} if case.renamed_in and number >= case.renamed_in else {}
        self.ids = {each.name: swapped.get(each.name, each.name) for each in case.tasks}
        policy = ItemPolicy(key="item {x}" if case.keyed else None)

        @task_group(task_concurrency=case.in_flight, item_policy=policy)
        def work(x):
            made = {}
            for each in case.tasks:
                made[each.name] = self._step(each, x, {name: made[name] for name in each.takes})
                made[each.name].set_upstream([made[name] for name in each.parents])
            return made.get(case.result)

        with DAG(DAG_ID, default_args={"retries": TRIES}, auto_register=False) as dag:
            output = work.iterate(x=numbers(case.items) if case.from_source else range(case.items))
            Reader(task_id="read", items=records(output), world=self, trigger_rule="all_done")
        return dag

    def _step(self, spec, x, got):
        case, name = self.case, spec.name
        size = 3 if "batched" in spec.kind else None
        options = {"task_id": self.ids[name], "trigger_rule": spec.rule, "retries": 0, "task_concurrency": spec.width}
        options |= {"do_xcom_push": spec.kind != "memory", "item_policy": ItemPolicy(batch_size=size)}

        def one(x, got, part=0):
            value = self.call(name, x, got, part)
            if (name, x) in case.skips:
                raise AirflowSkipException
            return value

        def caught(*arguments):
            try:
                return one(*arguments)
            except (ValueError, AirflowSkipException) as error:
                return error

        async def awaiting(x, got):
            return one(x, got)

        def branch(x, got):
            self.call(name, x, got)
            return [f"work.{self.ids[child]}" for child in case.children(name)[(name, x) in case.skips :]]

        def short_circuit(x, got):
            return self.call(name, x, got) and (name, x) not in case.skips

        match spec.kind:
            case "batched":
                return task(lambda x, got: [*map(caught, x, got or [{}] * len(x))], **options)(x, got)
            case "nested":
                return task(one, **options).partial(x=x, got=got).iterate(part=[0, 1])
            case "nested batched":
                many = task(lambda x, got, part: [caught(x, got, each) for each in part], **options)
                return many.partial(x=x, got=got).iterate(part=[0, 1])
            case "branch":
                return task.branch(branch, **options)(x, got)
            case "short circuit":
                return task.short_circuit(short_circuit, **options)(x, got)
        return task(awaiting if spec.kind == "async" else one, **options)(x, got)


@source
def numbers(count):
    yield from range(count)


class Reader(BaseOperator):
    template_fields = ("items",)

    def __init__(self, items, world, **kwargs):
        super().__init__(**kwargs)
        self.items, self.world = items, world

    def execute(self, context):
        pull, ids = context["ti"].xcom_pull, self.world.ids
        values = {
            (name, each.index): pull(f"work.{ids[name]}", map_indexes=each.index) for name in ids for each in self.items
        }
        current_process().facts.seen = list(self.items), values


# -- Playing and judging


def play(case):
    server, world = Server(), World(case)
    instance, reader = server.add("work", retries=TRIES), server.add("read")

    def run(one, dag, step=None):
        facts = Try()
        process = Process(server, None, one, step or Step(), facts, [], None)
        contextvars.copy_context().run(process.run, dag.get_task(one.task_id))
        return facts

    def until_green():
        while instance.is_due:
            world.number = number = world.number + 1
            hard, _ = case.kills.get(number, (None, 0))
            facts = run(
                instance, dag := world.define(number), Step(kill=Kill(hard, "by hand")) if hard is not None else None
            )
            assert facts.kill or facts.state in ("success", "skipped") or "items failed" in str(facts.error), (
                facts.error
            )
        assert instance.state in ("success", "skipped"), facts.error
        facts = run(reader, dag)
        assert facts.seen, facts.error
        check_outcomes(case, world, *facts.seen)
        return dag

    dag = until_green()
    check_calls(case, world, world.number)
    if case.rerun and world.number >= 2 * bool(case.kills or case.failures or case.renamed_in):
        (item, step), before = case.rerun, len(world.calls)
        options = ["--index", str(item), *(["--step", world.ids[step]] if step else [])]
        code, printed = Rest(server, dag, None, [instance]).rerun("work", *options)
        assert code == 0, printed
        until_green()
        check_rerun(case, item, step, world.calls[before:], world.number)


def check_outcomes(case, world, items, values):
    """Each item has ended as the reference does, and each step's value is of the very values that stand before it."""
    by_name = {each.name: each for each in case.tasks}
    assert [each.index for each in items] == list(range(case.items))
    for record in items:
        item, steps = record.index, {name: record.steps[world.ids[name]] for name in by_name}
        states, ran = states_of(case, item, lambda name, steps=steps: steps[name].try_number)
        found = {name: step.state for name, step in steps.items()}
        if may_race(case) and any(each.kind in ("branch", "short circuit") for each in case.tasks):
            continue
        assert (found, record.state) == (states, state_of_item(case, states)), record
        assert {name for name, step in steps.items() if step.attempts} == ran
        from_memory = {}
        for name, spec in by_name.items():
            value = f"{name} of {item} in try {steps[name].try_number}"
            if states[name] == "success" and spec.kind not in ("branch", "short circuit"):
                if "nested" in spec.kind:  # Some of its calls may be of an earlier try.
                    assert len(values[name, item]) == 2 and _is_of(values[name, item], name, item)
                else:
                    assert values[name, item] == (None if spec.kind == "memory" else value)
            if name in ran and not may_race(case):
                got = [call[3] for call in world.calls if call[1:3] == (name, item)][-1]
                for parent in spec.takes:
                    if by_name[parent].kind == "memory":
                        assert from_memory.setdefault(parent, got[parent]) == got[parent], "two values are joined"
                        assert _is_of([got[parent]], parent, item) if states[parent] == "success" else not got[parent]
                    else:
                        assert got[parent] == values[parent, item], (name, parent, got)
        if case.result and record.state == "success":
            assert record.value == values[case.result, item]


def _is_of(values, name, item):
    return all(value.startswith(f"{name} of {item} in ") for value in values)


def check_calls(case, world, tries):
    """With no kill, each try calls just the steps that an item has left, and those whose values they need."""
    if case.kills or may_race(case) or not case.is_steady:
        return
    by_name = {each.name: each for each in case.tasks}
    for item in range(case.items):
        try_of, kept = {}, set()
        for number in range(1, tries + 1):
            kept = set() if number == case.renamed_in else kept
            try_of |= dict.fromkeys(by_name.keys() - kept, number)
            states, ran = states_of(case, item, try_of.get)
            due = ran - kept
            for spec in reversed(case.tasks):
                if spec.name in due:
                    due |= {name for name in spec.takes if by_name[name].kind == "memory" and states[name] == "success"}
            called = [call[1] for call in world.calls if (call[0], call[2]) == (number, item)]
            # Only the first of a nested step's calls is noted, and only that fails.
            assert sorted(set(called)) == sorted(due), (number, item)
            assert all(called.count(name) == 1 for name in called if by_name[name].kind != "memory")
            left = {name for name, state in states.items() if state in FAILURES}
            is_done = state_of_item(case, states) != "failed"
            kept = set(by_name) if is_done else set(by_name).difference(left, *map(case.after, left))
            if not is_done and any(ran & case.after(name) for name in left if states[name] == "failed"):
                kept = set()  # That step may have cleaned up.


def check_rerun(case, item, step, calls, number):
    called = {name for _, name, *_ in calls}
    assert {call[2] for call in calls} <= {item}
    if may_race(case) or not case.is_steady:
        return
    has_failed = {name for name, each, _ in case.failures if each == item}
    chosen = {each.name for each in case.tasks} if step is None else {step, *case.after(step)}
    allowed = chosen.union(
        has_failed, *map(case.after, has_failed), [each.name for each in case.tasks if each.kind == "memory"]
    )
    assert chosen & states_of(case, item, lambda _: number)[1] <= called <= allowed
