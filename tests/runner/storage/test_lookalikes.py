DAGS = "dags/lookalikes.py"


def test_a_value_that_looks_like_a_handle_is_read_as_it_is(run):
    assert run.xcom("read") == {}


def test_a_handle_of_which_only_a_later_version_is_left_is_an_error(dags):
    run = dags.trigger("damaged_handle").wait()
    entry = f"{run.path}/taskInstances/work/xcomEntries/return_value"
    dags.api("PATCH", entry, json={"value": {"__taskiter_result__": 99}})
    assert run.clear("read").wait().states["read"] == "failed"
    assert "a result has format version 99; upgrade airflow-taskiter" in run.log("read", 2)
