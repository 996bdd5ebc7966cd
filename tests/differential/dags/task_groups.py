"""
A Dag of generated task groups, with forks, joins, trigger rules, skips, failures, branches and short circuits.

``TASKITER_TEST_SEED`` and ``TASKITER_TEST_CASES`` in the environment of pytest choose other groups, or more of them.
"""

import random
from dataclasses import dataclass

from airflow import __version__
from airflow.providers.standard.operators.empty import EmptyOperator
from airflow.sdk import task, task_group
from airflow.sdk.exceptions import AirflowSkipException
from both_ways import both_ways, note

from taskiter_runner import records
from taskiter_runner.core.graph import RUN, Node
from taskiter_runner.core.outcome_block import FAILED, SKIPPED, SUCCESS, UPSTREAM_FAILED

SEED, CASES = 0, 3
ITEMS, STEPS = range(3), range(5)
# In a mapped group, Airflow 3.3 looks for a branch's choice at the wrong map index, and so skips nothing.
KINDS = ("plain",) if __version__.startswith("3.3") else ("plain", "branch", "short_circuit")
EAGER = ("one_success", "one_failed", "one_done")
"""These start a step while other parents still run, so it takes none of their values."""
PATIENT = ("all_success", "all_done", "none_failed", "none_failed_min_one_success")
"""These decide nothing early while all parents succeed."""
RULES = (*PATIENT * 2, *EAGER, "all_failed", "all_skipped", "none_skipped", "all_done_min_one_success")


@dataclass
class Step:
    kind: str
    parents: list
    rule: str
    ends: list
    """For each item, the state that its function ends in."""
    follows: list = None
    """For each item, the children that a branch chooses, or whether a short circuit lets them run."""


def children(steps, at):
    return [other for other in STEPS if at in steps[other].parents]


def descendants(steps, at):
    return {each for child in children(steps, at) for each in (child, *descendants(steps, child))}


def drawn(rng, kind):
    steps, chooser = [], rng.choice(STEPS[:2])
    for at in STEPS:
        parents = sorted(rng.sample(range(at), min(at, rng.choice([1, 1, 2, 2, 3] + [0] * (at == 1)))))
        ends = rng.choices([SUCCESS, SKIPPED, FAILED], [8, 1, 1], k=len(ITEMS))
        steps.append(
            Step(kind if at == chooser else "plain", parents, rng.choice(RULES if parents else RULES[:1]), ends)
        )
    options = [[], *([child] for child in children(steps, chooser) * 2)] if kind == "branch" else [True, False]
    steps[chooser].follows = [rng.choice(options) for _ in ITEMS]
    return steps


def foreseen(steps, x):
    """Return an item's states, or None if under .expand() they depend on which parent ends first."""
    states, cut, choosers = [], set(), set()
    for at, step in enumerate(steps):
        seen = {states[parent] for parent in step.parents}
        if at in cut:
            others = {states[parent] for parent in step.parents if parent not in choosers}
            if others - {SUCCESS} or (others and step.rule not in PATIENT):
                return None
            state = SKIPPED
        elif step.rule == "all_success" and SKIPPED in seen and seen & {FAILED, UPSTREAM_FAILED}:
            return None
        elif (state := Node("", "", tuple(step.parents), rule=step.rule).verdict(states)) == RUN:
            state = step.ends[x]
        states.append(state)
        if state == SUCCESS and step.kind == "branch":
            spared = {each for child in step.follows[x] for each in (child, *descendants(steps, child))}
            cut, choosers = set(children(steps, at)) - spared, {at}
        elif state == SUCCESS and step.kind == "short_circuit" and not step.follows[x]:
            cut = descendants(steps, at)
            choosers = {at, *cut}
    return states


def case(rng, kind, *, fails):
    """Return steps whose items all go different ways, and the states that their leaves end in."""
    while True:
        steps = drawn(rng, kind)
        ways = [foreseen(steps, x) for x in ITEMS]
        if not all(ways) or len(set(map(tuple, ways))) < len(ITEMS) or all(way[-1] != SUCCESS for way in ways):
            continue
        choosers = [at for at in STEPS if steps[at].kind != "plain"]
        chooses = all(len(children(steps, at)) > 1 and way[at] == SUCCESS for at in choosers for way in ways[:2])
        ends = {way[at] for way in ways for at in STEPS if not children(steps, at)}
        if chooses and fails == bool(ends & {FAILED, UPSTREAM_FAILED}):
            return steps, ends


def task_for(name, at, step):
    def run(x, values):
        note(name, at, x, values)
        if step.ends[x] != SUCCESS:
            raise AirflowSkipException if step.ends[x] == SKIPPED else ValueError(x)
        if step.kind == "branch":
            return [f"{name}.s{child}" for child in step.follows[x]]
        return step.follows[x] if step.kind == "short_circuit" else f"s{at}({x}, {values})"

    decorator = task if step.kind == "plain" else getattr(task, step.kind)
    return decorator(task_id=f"s{at}", trigger_rule=step.rule)(run)


def add_group(over, name, steps, ends):
    made = []

    @task_group(group_id=name)
    def group(x):
        for at, step in enumerate(steps):
            taken = [made[each] for each in step.parents if steps[each].kind == "plain" and step.rule not in EAGER]
            made.append(task_for(name, at, step)(x, taken))
            [made[each] for each in step.parents] >> made[-1]
        return made[-1]

    result = over(group, x=list(ITEMS))
    leaves = [at for at in STEPS if not children(steps, at)]
    is_a_race = SKIPPED in ends and ends & {FAILED, UPSTREAM_FAILED}
    for rule in ("none_failed", "all_success")[: 1 if is_a_race else 2]:
        [made[at] for at in leaves] >> EmptyOperator(task_id=f"after_{name}_{rule}", trigger_rule=rule)
    return result


@task(trigger_rule="all_done", multiple_outputs=False)
def results(values, all_records):
    steps = {
        f"{name}.{step}[{record.index}]": each.state
        for name, of_group in all_records.items()
        for record in of_group
        for step, each in record.steps.items()
    }
    # Where only one instance of a mapped group's task has left a value, Airflow 3.3 gives that in place of a sequence.
    listed = {name: [each] if isinstance(each, str) else list(each or ()) for name, each in values.items()}
    return {"values": listed, "steps": steps}


@both_ways()
def task_groups(over):
    rng, outputs = random.Random(SEED), {}
    for number in range(CASES):
        kind = KINDS[number % len(KINDS)]
        outputs[f"g{number}_{kind}"] = add_group(over, f"g{number}_{kind}", *case(rng, kind, fails=number % 2 == 1))
    results(outputs, {name: records(each) for name, each in outputs.items() if over.method == "iterate"})
