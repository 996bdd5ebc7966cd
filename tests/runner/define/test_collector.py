DAGS = "dags/late_collector.py"


def test_a_collector_that_times_out_finishes_its_callbacks(run):
    assert run.states == {"t__shares[0]": "success", "t": "failed"}
    assert run.stack.api("GET", "/variables/late_collector")["value"] == "AirflowTaskTimeout"
