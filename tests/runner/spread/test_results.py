import json

from taskiter_runner.task.spread.dealing import in_runs

DAGS = "dags/results.py"


def test_a_hundred_thousand_items_come_back_in_order(run):
    assert run.xcom("check") == [100_000, True, [99_999, 99_999]]
    assert [task for task in sorted(run.states) if "[" in task] == [f"placed__shares[{n}]" for n in range(4)]
    assert len(json.dumps(run.xcom("placed"))) < 6000
    assert run.xcom_keys("placed") == ["return_value"]


def test_an_upstream_sets_the_number_of_shares_and_empty_ones_succeed(run):
    assert run.xcom("listed") == ["hi 0/0 a", "hi 1/1 b"]
    assert set(run.states.values()) == {"success"}
    assert {"group.greet__across", "group.greet__shares[2]", "group.greet"} < run.states.keys()
    assert "hi 0/0" not in json.dumps(run.xcom("group.greet"))


def test_keys_failures_and_assets_are_joined(run):
    assert run.xcom("read")[1:] == [[4, 9, 16, 25], [[n, f"row {n}", "ValueError: bad row"] for n in (0, 1)]]
    assert [pair["__data__"] for pair in run.xcom("read")[0]] == [[n, {"square": n * n}] for n in range(2, 6)]
    events = run.stack.api("GET", "/assets/events", params={"source_run_id": run.run_id})["asset_events"]
    emitted = sorted((event["source_task_id"], json.dumps(event["extra"])) for event in events)
    assert emitted == [("load", '{"high": true}'), ("load", "{}")]


def test_skips_count_over_all_shares(run):
    assert run.xcom("lenient") == [2, 3]
    skipped = {task for task, state in run.states.items() if state == "skipped"}
    assert skipped == {"strict", "every", "after_every", "after_some__shares[0]", "after_some"}
    assert set(run.states.values()) == {"success", "skipped"}


def test_empty_input_skips_also_across_zero(run):
    assert run.states == {
        **dict.fromkeys(["plan", "echo__across", "echo__shares[0]"], "success"),
        **dict.fromkeys(["echo", "after"], "skipped"),
    }


def test_a_branch_chooses_a_spread_task_by_its_id(run):
    assert run.states == {
        **dict.fromkeys(["choose", "left__shares[0]", "left"], "success"),
        **dict.fromkeys(["right__shares[0]", "right"], "skipped"),
    }


def test_limits_are_divided_among_the_shares(run):
    starts = run.xcom("listed")
    for number in range(2):
        share = [starts[index] for index in in_runs(number, 2, 48)]
        # However late a start is noted, 21 follow the first item's end. At ten a second, they take two windows.
        assert max(share) - min(share) >= 2
        assert "3 at a time" in run.log(f"started__shares[{number}]")


def test_a_rate_is_divided_only_by_the_shares_that_can_run_at_once(run):
    assert run.xcom("listed") == [5, 5, 5, 5]


def test_bad_numbers_of_shares_fail_without_a_retry(run):
    assert "many can't be spread across 'many' task instances" in run.log("many__across")
    assert "none can't spread 1 items across 0 task instances" in run.log("none__shares[0]")
    assert (run.states["many"], run.states["none"]) == ("upstream_failed", "upstream_failed")
    assert max(run.tries.values()) == 1
