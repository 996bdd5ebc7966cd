DAGS = ["dags/both_ways.py", "dags/upstreams.py"]


def both(runs, name):
    """A spread task has a node that a mapped one lacks, so `same` can't compare these."""
    expanded, iterated = runs(f"{name}_expand"), runs(f"{name}_iterate")
    assert iterated.state == expanded.state == "success"
    assert iterated.xcom("results") == expanded.xcom("results")
    return expanded, iterated


def test_a_skipped_plain_upstream_skips_the_task_under_any_trigger_rule(runs):
    for run in both(runs, "skipped_input"):
        assert {run.states[task] for task in ("plain", "combined", "spread", "rows")} == {"skipped"}


def test_a_skipped_mapped_iterated_or_spread_upstream_is_an_empty_sequence(runs):
    assert both(runs, "branch_not_taken")[1].xcom("results") == {
        **{name: [0, []] for name in ("iterated", "spread", "key", "map")},
        "zip": [1, [[1, 0]]],
        "concat": [1, [1]],
        "joined": [1, [[1, 0]]],
    }


def test_items_and_instances_that_failed_leave_no_value(same):
    seen = same("failed_upstreams")
    assert seen.results == {"failed": [], "rest": [1]}
    assert "failed has ended as failed and has no result" in seen.run.log("rest")


def test_a_failed_plain_upstream_fails_the_task_and_is_named(runs):
    expanded, iterated = runs("failed_input_expand"), runs("failed_input_iterate")
    assert (expanded.states["work"], iterated.states["work"]) == ("upstream_failed", "failed")
    assert "there is nothing to iterate over, as listing has ended as failed" in iterated.log("work")
