from datetime import datetime

DAGS = ["dags/indexed.py", "dags/helpers.py"]


def test_items_share_nothing_that_they_change(run):
    assert run.xcom("shown") == {
        "decorated": repr([([None], {"inner": [1]}, {index}, [1], None, index, None) for index in range(3)]),
        "classic": "[([1], [1], [1], [1]), ([2], [2], [2], [2])]",
        "in_executor": "[0, 1]",
        "native": "[(datetime.date(2020, 1, 2), 0)]",
        "beside_large": "[(1000, [1]), (1000, [2])]",
    }
    assert run.xcom("group.shown[1]") == {"inner": "[('b', 1, 0), ('b', 1, 1)]"}
    assert run.states["changes_large"] == "failed"
    assert "an item of changes_large tried to change the argument 'rows'" in run.log("changes_large")
    left = "SELECT key FROM task_state_store WHERE run_id = :run_id AND task_id = 'changes_large' AND key LIKE :key"
    assert run.stack.sql(left, run_id=run.run_id, key="taskiter.checkpoint%") == []


def test_lookups_are_shared_and_a_write_is_seen_at_once(dags):
    dags.set_connection("shared_connection", "http", host="host", extra={"a": 1})
    dags.set_variable("counter", "0")

    run = dags.trigger("lookups").wait()

    assert run.xcom("check") == [True, ["host"], ["1", "2", "3"]]
    for task in ("in_threads", "on_loop"):
        periods = 1 + run.seconds(task) // 5  # On SQLite, 3.3.0's own duration is wrong across a minute.
        reads = {route: count for route, count in run.requests(task).items() if route.startswith("GET")}
        assert any("connections" in route for route in reads)
        assert max(reads.values()) <= periods, reads


def test_failed_items_decide_the_retry(run):
    assert run.tries == {"retried": 2, "forbidden": 1, "policy_fails": 1, "policy_delays": 2, "all_fail": 1}
    assert set(run.states.values()) == {"failed"}
    assert "2 of 3 items failed:\n  retried[1]: ValueError\n  retried[2]: SystemExit: 3" in run.log("retried", 1)
    first, second = run.stack.api("GET", f"{run.path}/taskInstances/policy_delays/tries")["task_instances"]
    assert (datetime.fromisoformat(second["start_date"]) - datetime.fromisoformat(first["end_date"])).seconds >= 3
    assert "reason=index 1" in run.log("policy_delays", 1)
    log = run.log("all_fail")
    assert "100,000 of 100,000 items failed:\n  all_fail[0]: ValueError: 0" in log
    assert len(log) < 30_000
