import pytest

from taskiter_runner.report.format import decode

DAGS = "dags/open_ended.py"


@pytest.fixture
def unknown(runs):
    return runs("an_input_of_unknown_length")


def test_items_start_before_the_length_is_known_and_a_percentage_is_judged_at_the_end(unknown):
    assert unknown.xcom("of_tolerant") == [4995, sum(range(5000)) - sum(range(999, 5000, 1000)), 5]
    assert "Iterating tolerant: an input of unknown length" in unknown.log("tolerant")
    report = decode(unknown.xcom("tolerant", "taskiter.report"))
    assert (report.total, report.is_total_known, report.map.cell_size) == (5000, True, 8)
    assert [cell for cell, count in enumerate(report.map.failed) if count] == [x // 8 for x in range(999, 5000, 1000)]


def test_a_retry_over_a_shorter_input_keeps_no_outcome_from_beyond_its_end(unknown):
    assert unknown.xcom("of_shrinking") == [10, 45, 0]
    assert "10 kept from earlier tries" in unknown.log("shrinking", 2)


def test_no_items_is_a_skip_and_fail_fast_ends_an_endless_input(unknown):
    assert (unknown.states["empty"], unknown.states["endless"]) == ("skipped", "failed")
    assert "items so far failed" in unknown.log("endless")


def test_async_items_wait_on_airflow_with_no_thread_each(dags):
    for number in range(4, 25, 5):
        dags.set_connection(f"service_{number}", "generic", host="127.0.0.1")
    threads = ["taskiter-requests-loop", "taskiter-requests_0"]  # The second has looked at the upstreams' runs.
    assert dags.trigger("waiting_on_airflow").wait().xcom("last") == [["1"], threads]
