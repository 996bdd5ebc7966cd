"""Generated functions give the same on the fast and the general path, in threads, on the loop and in processes."""

import json
import os
import re
from collections import Counter, defaultdict
from pathlib import Path

import pytest

SEED, CASES = (int(os.environ.get(f"TASKITER_TEST_{name}", usual)) for name, usual in (("SEED", 0), ("CASES", 6)))
PLACES = ("thread", "loop", "process")


@pytest.fixture(scope="module")
def seen(stack):
    """All that can be observed of each task, by its id, and with that id taken out."""
    source = Path(__file__).with_name("dags").joinpath("generated.py").read_text()
    stack.publish({"generated.py": re.sub(r"(?m)^SEED, CASES = .*", f"SEED, CASES = {SEED}, {CASES}", source)})
    run = stack.trigger("generated").wait(40 * CASES)
    assert set(run.states.values()) == {"success"}, run.explain()

    def all_about(name, results):
        notes = defaultdict(list)
        for line in sorted((stack.home / f"generated-{name}").read_text().splitlines()):
            kind, *words = json.loads(line)
            notes[kind].append(words)
        query = {"source_run_id": run.run_id, "source_task_id": name}
        events = stack.api("GET", "/assets/events", params=query)["asset_events"]
        parts = {
            **notes,
            "results": results,
            "events": sorted(repr([event["name"], event["extra"]]) for event in events),
            "printed": sorted(re.findall(r"(?m)^.*: printed \d+$", run.log(name))),
        }
        return json.loads(json.dumps(parts).replace(name, "work"))

    return {name: all_about(name, results) for name, results in run.xcom("results").items()}


@pytest.mark.timeout(60 * CASES)
@pytest.mark.parametrize("case", range(CASES))
def test_an_item_behaves_the_same_wherever_and_however_it_is_called(seen, case):
    expected = seen[f"case{case}_general_thread"]
    for way in (f"{path}_{place}" for path in ("fast", "general") for place in PLACES):
        found = seen[f"case{case}_{way}"]
        assert found.keys() == expected.keys(), way
        for part in expected.keys() - {"is direct"}:
            ours, theirs = (Counter(map(str, each[part])) for each in (found, expected))
            assert found[part] == expected[part], f"{part} of {way} has {ours - theirs} and lacks {theirs - ours}"
        assert ([True] in found["is direct"]) == way.startswith("fast"), way


def test_the_cases_reach_what_once_differed(seen):
    contexts = [words for parts in seen.values() for words in parts.get("context", ())]
    assert any("generated_in" in inlets for *_, inlets, _ in contexts)
    assert any(extra == "Chatty()" and template for _, (_, _, extra, _), *_, template in contexts)
