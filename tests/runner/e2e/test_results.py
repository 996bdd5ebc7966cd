DAGS = ["dags/results.py", "dags/helpers.py"]


def test_a_result_serves_every_kind_of_reader(run):
    assert run.xcom("read") == {
        "async": True,
        "aget": 98,
        "pulled": ["XComIterable", 100, "99"],
        "templated": "[None] [3, 4]",
    }
    assert [run.xcom(f"expanded[{index}]") for index in range(2)] == ["3", "4"]


def test_pushed_keys_are_sequences_and_cost_no_request_per_item(run):
    assert run.xcom("shown") == {
        "own": "[(0, (0,)), (100, (100,)), (200, (200,))]",
        "square": "[9, 16]",
        "whole": "[{'double': 6, 'square': 9}, {'double': 8, 'square': 16}]",
    }
    assert run.xcom("read_back") == "[(0,), (100,), (200,)]"
    assert "return_value" not in run.xcom_keys("silent")
    assert not [route for route in run.requests("pushes") if route.startswith("GET /xcoms")]


def test_limits_and_bad_results_fail_with_the_way_out(run):
    failed = {task for task, state in run.states.items() if state == "failed"}
    assert failed == {"unstorable", "zip_iterated", "zip_plain", "long"}
    assert "1 of 3 items failed:\n  unstorable[1]: TypeError: a value of type object" in run.log("unstorable")
    for task in ("zip_iterated", "zip_plain"):
        assert "zip() would pair the wrong rows: 2 of the items of gappy" in run.log(task)
    log = run.log("long")
    assert log.index("max_map_length is 1,024") < log.index("Iterating long") < log.index("Use .iterate() there")
    kept = "SELECT count(*) FROM task_state_store WHERE run_id = :run_id AND task_id = 'long' AND key LIKE :key"
    assert run.stack.sql(kept, run_id=run.run_id, key="taskiter.checkpoint.%.0") == [(1,)]


def test_a_result_passed_on_outlives_its_pages_and_a_reader_of_lost_pages_fails(dags):
    run = dags.trigger("passed_on").wait()
    assert run.xcom("read") == run.xcom("read_directly") == ["0", "1", "2", "3"]
    last_page = max(key for key in run.xcom_keys("large") if key.startswith("taskiter.page"))
    dags.api("DELETE", f"{run.path}/taskInstances/large/xcomEntries/{last_page}")

    run.clear("read", "read_directly").wait()

    assert run.tries["read"] == 2
    assert run.xcom("read") == ["0", "1", "2", "3"]
    assert run.states["read_directly"] == "failed"
    assert "of the result of large can't be read: it is missing" in run.log("read_directly", 2)
