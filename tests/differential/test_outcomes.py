DAGS = ["dags/both_ways.py", "dags/outcomes.py"]


def test_hooks_and_callbacks_run_for_each_item(same):
    seen = same("callbacks")
    events = [[event for *item, event in seen.notes if item == ["act", index]] for index in range(4)]
    assert events == [
        ["execute", "post", "pre", "success"],
        ["execute", "pre", "skipped"],
        ["execute", "execute", "post", "pre", "pre", "retry", "success"],
        ["execute", "execute", "failure", "pre", "pre", "retry"],
    ]
    assert [note[1] for note in seen.notes if note[0] == "notifier"] == ["item 0", "item 1"]


def test_a_skipped_item_skips_the_same_children_and_they_stay_skipped_when_cleared(same):
    seen = same("skips")
    skipped = {"all_success", "none_skipped", "all_done_min_one_success", "grandchild", "every", "after_every"}
    skipped |= {"mapped", "mapped_over_it"}
    assert {task for task, state in seen.states.items() if state != "success"} == skipped
    assert seen.results == {"values": ["a", "c"], "by index": ["a", "gap", "c", "gap"]}
    before = seen.run.states
    assert seen.run.clear("all_success", "none_skipped").wait().states == before


def test_items_emit_the_same_asset_events(same):
    assert same("assets").events == [
        ("aliased", {"part": "a"}, None),
        ("table", {"part": "a"}, None),
        ("table", {}, None),
        ("yielded", {"rows": 1}, None),
        ("yielded", {"rows": 2}, None),
    ]


def test_equal_asset_events_are_emitted_once(differing):
    expanded, iterated = differing("equal_events", events="Asset events")
    assert (expanded.events, iterated.events) == ([("same", {}, None)] * 2, [("same", {}, None)])


def test_none_keeps_its_position(differing):
    expanded, iterated = differing("none_results", results="`None` results")
    assert (expanded.results, iterated.results) == ({"act": "['b']"}, {"act": "[None, 'b']"})


def test_a_failed_task_has_no_partial_result(differing):
    expanded, iterated = differing("partial_failure", results="Results after a failure")
    assert (expanded.results, iterated.results) == ({"act": "['a']"}, {"act": "[]"})


def test_trigger_rules_see_one_state(differing):
    expanded, iterated = differing("counting_rules", state="Trigger rules", states="Trigger rules")
    assert (expanded.states["child"], iterated.states["child"]) == ("success", "upstream_failed")
