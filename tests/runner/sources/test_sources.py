import signal

import pytest

DAGS = ["dags/streams.py", "dags/logbook.py"]


@pytest.fixture
def works(runs):
    return runs("sources_that_work")


@pytest.fixture
def fails(runs):
    return runs("sources_that_fail")


def test_a_source_takes_outputs_templates_and_the_context_and_its_values_are_data(works):
    assert works.xcom("seen")["arguments"] == ["{{ data }}", "3", "arguments", 2, "sources_that_work", "{{ data }}"]


def test_a_source_filters_and_regroups_a_result_or_another_source_and_may_refill_its_list(works):
    seen = works.xcom("seen")
    assert seen["regrouped"] == [[1, 2], [4, 5], [7, 8]]
    assert seen["sync_over_a_source"] == [[1, 2], [4, 5]]
    assert seen["async_over_a_result"] == [0, 2, 4, 6, 8]
    assert seen["async_over_a_source"] == list(range(2, 501, 2))


def test_an_error_in_map_or_a_bad_row_fails_that_item_alone(works):
    assert works.xcom("seen")["mapped"] == ["6", "3"]
    assert works.xcom("seen")["rows"] == [[1, 2], [3, None]]
    assert "needs a mapping for each item, and got a str from the source rows" in works.log("rows")


def test_a_source_feeds_a_product_processes_and_the_tasks_of_a_mapped_group(works):
    assert works.xcom("seen")["product"] == [[0, "2"], [0, "b"], [1, "2"], [1, "b"]]
    assert works.xcom("seen")["in_processes"] == [0, 1, 2]
    assert [works.xcom(f"group.grouped[{index}]", "taskiter.report")["total"] for index in (0, 1)] == [1, 3]


def test_when_a_source_raises_the_running_items_finish_and_are_kept(fails, book):
    assert sorted((each.try_number, each.value) for each in book(fails, "retried", "ran")) == [
        *[(1, 0), (1, 1), (1, 2)],
        (2, 3),
    ]
    assert fails.xcom("seen")["retried"] == [0, 1, 2, 3]
    assert "The source breaks_once failed after 3 values: ConnectionError: page 2 is gone" in fails.log("retried", 1)
    last_error = [each for each in fails.log_records("retried", 1) if each.get("error_detail")][-1]
    assert last_error["error_detail"][0]["frames"][-1]["name"] == "breaks_once"


def test_the_items_before_a_duplicate_key_finish_and_are_kept(fails, book):
    assert (fails.states["twins"], fails.tries["twins"]) == ("failed", 1)
    assert [each.value for each in book(fails, "twins", "ran")] == ["a", "b"]
    assert fails.xcom("twins", "taskiter.report")["counts"]["success"] == 2
    assert "twins[0] and twins[2] have the same key, 'a'" in fails.log("twins")


def test_a_retry_keeps_outcomes_by_key(fails, book):
    assert sorted(each.value for each in book(fails, "keyed", "ran") if each.try_number == 2) == ["b", "d"]
    assert fails.xcom("seen")["keyed"] == list("dcba")


def test_a_sources_error_decides_how_the_task_ends_and_leaves_no_result(fails):
    assert [fails.states[task] for task in ("for_good", "cancelled", "skipped")] == ["failed", "failed", "skipped"]
    assert fails.tries["for_good"] == 1
    assert (fails.xcom("seen")["for_good"], fails.xcom("seen")["cancelled"]) == ([], [])


def test_a_value_that_cannot_be_pickled_is_blamed_on_its_source(fails):
    assert "the item from the source locks can't be sent to a worker process" in fails.log("unpicklable")
    assert "unpicklable[0] from the source locks can't be fingerprinted" in fails.log("unpicklable")


def test_fail_fast_closes_an_endless_source(fails, book):
    assert fails.states["fail_fast"] == "failed"
    assert len(book(fails, "fail_fast", "closed")) == 1


def test_a_stop_closes_a_source_and_names_one_that_is_blocked(dags, book):
    run = dags.trigger("sources_that_are_stopped")
    for task in ("ahead", "reading", "awaiting", "blocked"):
        dags.wait_until(lambda task=task: book(run, task, "waiting"))
        if task == "ahead":
            dags.wait_until(lambda: len(book(run, "ahead", "ran")) == 3)
        run.process(task).send_signal(signal.SIGALRM if task == "blocked" else signal.SIGTERM)  # As a timeout does.
    assert set(run.wait().states.values()) == {"failed"}
    assert [len(book(run, task, "closed")) for task in ("ahead", "reading", "awaiting", "blocked")] == [1, 1, 1, 0]
    assert len(book(run, "ahead", "gave")) < 200
    assert "The source waits had given 1 value and had not ended; it was at line" in run.log("blocked")
    assert "The source waits is blocked" in run.log("blocked")
