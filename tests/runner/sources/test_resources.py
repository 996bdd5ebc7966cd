from itertools import accumulate

import pytest

DAGS = ["dags/sharing.py", "dags/logbook.py", "../policy/dags/clock.py"]


@pytest.fixture
def works(runs):
    return runs("resources_that_work")


@pytest.fixture
def fails(runs):
    return runs("resources_that_fail")


@pytest.fixture
def lives(book):
    """By resource, its entries, having checked that it was opened first and closed last, each once."""

    def read(run, task):
        by_name = {}
        for entry in book(run, task, "opened", "used", "closed"):
            by_name.setdefault(entry.value, []).append(entry)
        assert by_name
        for entries in by_name.values():
            assert [each.what for each in entries] == ["opened", *["used"] * (len(entries) - 2), "closed"]
        return by_name

    return read


@pytest.mark.parametrize("task", ["sync", "templated", "sync_for_async", "nested"])
def test_all_items_get_the_one_object_uncopied_and_unrendered(works, lives, task):
    assert works.xcom("seen")[task] == list(range(6))
    assert [len(entries) - 2 for entries in lives(works, task).values()] == [6]


def test_a_source_and_the_items_share_an_async_resource_which_is_closed_before_what_it_takes(works, lives, book):
    assert [len(entries) - 2 for entries in lives(works, "async").values()] == [0, 12]
    assert [each.value.split()[0] for each in book(works, "async", "closed")] == ["loop", "inner"]


@pytest.mark.parametrize("task", ["threads", "processes", "deferring"])
def test_each_thread_opens_uses_and_closes_its_own_outside_the_timeout(works, lives, task):
    assert works.xcom("seen")[task] == list(range(6))
    places = [{each.where for each in entries} for name, entries in lives(works, task).items() if "inner" not in name]
    assert [len(each) for each in places] in ([1, 1], [1] * (task == "deferring"))


def test_a_source_has_its_own_on_its_thread(works, lives):
    of_source, _ = lives(works, "source_thread").values()
    assert len({each.where for each in of_source}) == 1


def test_each_process_and_each_share_has_its_own(works, lives, book):
    assert works.xcom("seen")["async_processes"] == works.xcom("seen")["spread"] == list(range(6))
    processes = {each.where.partition("/")[0] for each in book(works, "async_processes", "used")}
    assert len(lives(works, "async_processes")) == len(processes)
    assert len(lives(works, "spread__shares")) == 2


def test_that_of_an_item_which_timed_out_is_not_used_again_and_is_closed_in_the_end(works, lives, book):
    assert works.xcom("seen")["timed_out"] == list(range(1, 6))
    (hung,) = book(works, "timed_out", "hung")
    (entries,) = (each for each in lives(works, "timed_out").values() if each[0].where == hung.where)
    assert len(entries) == 3
    steps = [1 if each.what == "opened" else -1 for each in book(works, "timed_out", "opened", "closed")]
    assert max(accumulate(steps)) <= 2


@pytest.mark.parametrize("task", ["unopened", "async_unopened", "process_unopened"])
def test_a_resource_that_cannot_be_opened_fails_the_task_once_with_its_error(fails, book, task):
    assert fails.states[task] == "failed"
    assert len(book(fails, task, "opened")) == 1
    assert [each.value for each in book(fails, task, "alert")] == ["ConnectionError('too many clients')"]
    assert "refuses could not be opened: ConnectionError: too many clients" in fails.log(task)


@pytest.mark.parametrize(("task", "tries"), [("unclosed", {1, 2}), ("process_unclosed", {1, 2}), ("unbuffered", {1})])
def test_a_failing_teardown_fails_the_try_and_its_items_run_again_unless_it_holds_nothing(fails, book, task, tries):
    assert (fails.tries[task], fails.xcom("seen")[task]) == (2, list(range(6)))
    assert sorted(each.try_number for each in book(fails, task, "used")) == sorted([*tries] * 6)
    assert {each.try_number for each in book(fails, task, "opened")} == tries
    assert "The resource sticks could not be closed: OSError: can't flush" in fails.log(task, 1)


@pytest.mark.parametrize("task", ["process_emptied", "async_emptied"])
def test_a_set_up_that_empties_a_file_fails_the_retry_and_the_next_runs_every_item(fails, book, task):
    assert (fails.states[task], fails.tries[task]) == ("success", 3)
    assert 'with mode "a"' in fails.log(task, 2)
    assert sorted(each.value for each in book(fails, task, "wrote") if each.try_number == 3) == list(range(6))


def test_a_resource_must_yield_exactly_once(fails):
    assert (fails.states["never"], fails.states["twice"]) == ("failed", "failed")
    assert "the resource never ended without a yield" in fails.log("never")
    assert "the resource twice yielded a second time" in fails.log("twice")


def test_its_arguments_are_input_and_its_object_is_not(fails, lives):
    for task, again in [("same_arguments", 1), ("other_arguments", 6)]:
        assert [len(entries) - 2 for entries in lives(fails, task).values()] == [6, again]


def test_a_stop_closes_each_once_and_after_the_items(dags, book, lives):
    run = dags.trigger("resources_that_are_stopped")
    for task in ("threads", "processes", "reading", "async"):
        dags.wait_until(lambda task=task: len(book(run, task, "used")) == 2)
        run.process(task).terminate()
        run.wait_for(task, "failed")
    run.wait()
    assert [len(lives(run, task)) for task in ("threads", "processes", "async")] == [3, 4, 2]
    assert [each.what for each in book(run, "async", "cancelled", "closed")] == ["cancelled"] * 2 + ["closed"] * 2
    assert [len({each.where for each in entries}) for entries in lives(run, "reading").values()] == [1, 1]
