"""Generated task groups do the same for each item through .expand() and through .iterate()."""

import json
import os
import re
from pathlib import Path

import pytest

SEED, CASES = (int(os.environ.get(f"TASKITER_TEST_{name}", usual)) for name, usual in (("SEED", 0), ("CASES", 3)))
FILES = ("task_groups.py", "both_ways.py")


@pytest.fixture(scope="module")
def both(stack):
    files = {name: Path(__file__).with_name("dags").joinpath(name).read_text() for name in FILES}
    files[FILES[0]] = re.sub(r"(?m)^SEED, CASES = .*", f"SEED, CASES = {SEED}, {CASES}", files[FILES[0]])
    stack.publish(files)
    started = [stack.trigger(f"task_groups_{method}") for method in ("expand", "iterate")]
    return [run.wait(80 * CASES) for run in started]


def seen_in(run, case):
    def is_ours(name):
        return name.startswith((f"g{case}_", f"after_g{case}_"))

    results = run.xcom("results")
    notes = map(json.loads, (run.stack.home / f"notes-{run.run_id}").read_text().splitlines())
    states = {**run.states, **results["steps"]}
    return {
        "steps": {name: state for name, state in states.items() if is_ours(name) and "." in name},
        "calls": sorted(words for words in notes if is_ours(words[0])),
        "values": [values for name, values in results["values"].items() if is_ours(name)],
        "downstream": {name: state for name, state in states.items() if is_ours(name) and name.startswith("after")},
    }


@pytest.mark.timeout(100 * CASES)
@pytest.mark.parametrize("case", range(CASES))
def test_each_item_runs_the_same_steps_with_the_same_values(both, case):
    expanded, iterated = (seen_in(run, case) for run in both)
    assert expanded["calls"] and len(expanded["steps"]) == 15
    if case % 2:  # These fail, and an iterated task has no plain result until it succeeds.
        expanded["values"] = [[]]
    for part, expected in expanded.items():
        assert iterated[part] == expected, part
