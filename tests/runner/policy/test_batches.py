from collections import Counter

import pytest

DAGS = ["dags/kit.py", "dags/clock.py", "dags/batches.py"]

every_kind = pytest.mark.parametrize("kind", ["sync", "coroutine", "deferring", "process"])


def calls(notes, run, task, try_number=1):
    return sorted(each["xs"] for each in notes(run, task, "call") if each["try"] == try_number)


@every_kind
def test_each_item_of_a_batch_has_its_own_result_or_failure(runs, kind):
    seen = runs("batched").xcom("seen")[kind]
    assert seen["values"] == [[x, x * 10] for x in (0, 1, 2, 3, 7, 8, 10, 11)] + [[16, None], [17, None]]
    failures = {index: (label, error) for index, label, error in seen["failures"]}
    assert list(failures) == [4, 6, 9, 12, 13, 14, 15]
    assert (failures[4], failures[9]) == (("x=4", "KeyError: 'four'"), ("x=9", "ValueError: nine"))
    assert "a value of type object can't be stored" in failures[6][1]
    assert f"{kind}[12] (batch of 4) returned 1 values for 4 items" in failures[15][1]


@every_kind
def test_a_list_gets_full_batches_and_only_what_failed_runs_again(runs, notes, kind):
    whole, again = [[*range(first, min(first + 4, 18))] for first in range(0, 18, 4)], [[1], [8, 9], [8], [9], [10, 11]]
    assert calls(notes, runs("batched"), kind) == sorted(whole + again)


@every_kind
def test_a_callback_follows_each_call(runs, notes, kind):
    """A call with a failed item counts as failed, and as for single items, a failure that is tolerated has none."""
    called = [(each["state"], each["index"]) for each in notes(runs("batched"), kind, "callback")]
    assert Counter(called) == Counter(("success", index) for index in (0, 1, 8, 10, 16))


@pytest.mark.parametrize("task", ["sync", "process", "steady"])
def test_the_next_try_batches_only_what_is_left(runs, notes, task):
    run = runs("batches_resumed")
    assert calls(notes, run, task, 2) == [[1, 4, 7, 10]]
    assert run.xcom("seen")[task]["values"] == [[x, x] for x in range(12)]


def test_a_partial_template_that_renders_differently_runs_all_again(runs, notes):
    assert calls(notes, runs("batches_resumed"), "changed", 2) == [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11]]


def test_outputs_are_per_item_and_pushes_and_log_lines_per_call(runs):
    run = runs("batch_particulars")
    assert run.xcom("pushed") == [[11, 12, 13], [2, 1]]
    assert "outputs[2] (batch of 1): loading" in run.log("outputs")


@pytest.mark.parametrize(
    ("task", "values", "error"),
    [
        ("shapes", [[0, [[1], None]], [1, [[2, 4], [3, 5]]], [2, [[2, 4], [3, 5]]]], None),
        ("changes_its_rows", [[0, {"seen": 1}], [1, {"seen": 11}]], None),
        ("hangs", [[1, 1]], "hangs[0] (batch of 1) timed out after 600 s"),
        ("no_list", [], "returned a str, but with batch_size a call returns a list"),
        ("mapped", [[0, 3], [1, 3], [3, 3], [4, 1]], "ZeroDivisionError"),
        ("spread", [[0, 0], [1, 1], [2, 0], [3, 1], [4, 0], [5, 1], [6, 6], [7, 7]], None),
    ],
)
def test_batches_go_with(runs, task, values, error):
    seen = runs("batch_particulars").xcom("seen")[task]
    assert seen["values"] == values
    assert {error in each for _, _, each in seen["failures"]} == ({True} if error else set())
