DAGS = ["dags/late_collector.py", "dags/early_requests.py"]


def test_a_collector_that_times_out_finishes_its_callbacks(run):
    assert run.states == {"t__shares[0]": "success", "t": "failed"}
    assert run.stack.api("GET", "/variables/late_collector")["value"] == "AirflowTaskTimeout"


def test_shares_and_their_collector_make_their_first_request_on_the_channel(run):
    assert [run.states[task] for task in ("work__shares[0]", "work__shares[1]", "work")] == ["success"] * 3
