from importlib.metadata import version

DAGS = "dags/running.py"


def events_of(run):
    found = run.stack.api("GET", "/assets/events", params={"source_run_id": run.run_id})["asset_events"]
    return sorted([(event["partition_key"], event["extra"]) for event in found], key=repr)


def test_the_task_instance_decides_on_the_environment_and_the_timeout(run):
    # The iterated task has exported its variables and armed its timer. No item has done either again, and what
    # an item sets is its own.
    assert run.xcom("collect") == [
        [["unbounded", "unbounded"], "untouched", False],
        [["sync", "sync"], "untouched", True],
        [["awaited", "awaited"], "untouched", True],
    ]
    assert run.xcom("plain") == ["plain", True]


def test_subprocesses_run_side_by_side(run):
    assert run.states == {"external": "success", "venv": "success", "bash": "success"}


def test_a_virtualenv_task_is_given_the_values(run):
    assert run.xcom("total") == ["list", 14]


def test_each_instance_of_a_mapped_group_iterates(run):
    first, second = ["a 0 of ab 0", "b 1 of ab 0"], ["c 1 of -c 1"]
    assert run.xcom("spell.listed[0]") == first
    assert run.states["spell.listed[1]"] == "skipped"
    assert run.xcom("after") == [[first, second], second]
    assert run.clear("spell.listed").wait().xcom("spell.listed[0]") == first
    is_remembered = not version("apache-airflow").startswith("3.3.")  # See docs/differences.md.
    assert run.states["spell.listed[1]"] == ("skipped" if is_remembered else "success")


def test_items_pull_by_index_without_a_request_each(run):
    assert run.states["check"] == "success"
    assert run.requests("check").total() < 100


def test_kept_items_emit_their_events_with_the_rest(run):
    assert run.tries == {"load": 2}
    assert events_of(run) == [("north", {"region": "north"}), ("south", {"region": "south"})]


def test_too_many_asset_events_fail_the_task_at_once(run):
    assert (run.states, run.tries, events_of(run)) == ({"load": "failed"}, {"load": 1}, [])
    assert "more than 1,000 distinct asset events" in run.log("load")


def test_only_the_first_hundred_failures_call_back(run):
    notes = (run.stack.home / run.run_id).read_text().splitlines()
    assert sorted(notes[:2]) == ["success 0", "success 1"]
    assert notes[2:] == [f"{state} {index}" for state in ("up_for_retry", "failed") for index in range(2, 102)]


def test_a_failure_of_no_item_calls_back_once_and_listeners_hear_once(run):
    assert sorted((run.stack.home / run.run_id).read_text().splitlines()) == [
        "alert bad_input -1",
        "alert items 0",
        "alert items 1",
        "alert too_slow -1",
        "listener items",
    ]


def test_a_success_callback_fires_only_once_the_outcome_is_safe(run):
    assert (run.states, run.tries) == ({"work": "success"}, {"work": 2})
    assert (run.stack.home / run.run_id).read_text().split() == ["ran", "callback", "callback"]


def test_an_item_reads_no_value_of_a_sibling(run):
    assert run.xcom("listed") == [[7, [7, "none"]], ["none", ["none", 8]]]


def test_an_item_that_skips_downstream_tasks_fails(run):
    assert run.states == {"sneaky": "failed", "listed": "upstream_failed"}
    assert "can't branch or wait for a person (DownstreamTasksSkipped); use .expand()" in run.log("sneaky")
