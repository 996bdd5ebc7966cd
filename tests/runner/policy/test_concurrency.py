import pytest

DAGS = ["dags/kit.py", "dags/clock.py", "dags/concurrency.py"]


@pytest.mark.parametrize(("task", "width"), [("given", 40), ("lower_limit", 3), ("awaiting", 200)])
def test_as_many_items_run_at_once_as_the_first_option_that_is_set_allows(runs, notes, task, width):
    assert max(each["count"] for each in notes(runs("widths"), task, "inside")) == width


def test_the_default_is_the_cpus_that_the_task_may_use(runs, notes):
    inside = notes(runs("the_default_is_the_cpus_that_the_task_may_use"), "work", "inside")
    assert [(each["index"], each["count"]) for each in inside] == [(0, 1), (1, 1), (2, 1)]


def test_sync_items_run_in_threads_and_async_ones_on_one_loop(runs, notes):
    run = runs("widths")
    assert len({each["thread"] for each in notes(run, "given", "inside")}) >= 40
    assert len({each["thread"] for each in notes(run, "awaiting", "inside")}) == 1
    assert len({each["loop"] for each in notes(run, "awaiting", "loop")}) == 1
