import datetime
import pickle

import pytest
from airflow.sdk import task
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemFailure, ItemPolicy, ItemRecord, XComIterable
from taskiter_runner.testing import make_result, run_task


def test_a_made_result_has_values_gaps_failures_and_records():
    day = datetime.date(2026, 1, 2)
    outcomes = [day, KeyError("lost"), None, AirflowSkipException(), (1, "two\nlines")]
    inputs = [{"x": number} for number in range(5)]
    result = make_result(iter(outcomes), keys=list("abcde"), labels=list("ABCDE"), inputs=inputs)
    assert isinstance(result, XComIterable)
    assert result == pickle.loads(pickle.dumps(result)) == [day, None, (1, "two\nlines")]
    assert [index for index, _ in result.items()] == [0, 2, 4]
    assert result.failures == [ItemFailure(1, "B", "KeyError: 'lost'")]
    assert result.records("failed") == [ItemRecord(1, "b", "B", "failed", None, {"x": 1}, "KeyError: 'lost'", 1, 0, 1)]
    assert [each.state for each in result.records()] == ["success", "failed", "success", "skipped", "success"]


def test_a_made_result_reads_as_that_of_a_task_whose_items_ended_so():
    outcomes = [1, ValueError("bad: very"), AirflowSkipException("no need"), OSError(), None]

    @task(item_policy=ItemPolicy(tolerated_failures=2, keep_inputs="all"))
    def end(number):
        if isinstance(outcomes[number], Exception):
            raise outcomes[number]
        return outcomes[number]

    def seen(result):
        return list(result.items()), result.failures, [{**vars(each), "seconds": 0} for each in result.records()]

    made = make_result(outcomes, inputs=[{"number": number} for number in range(5)])
    assert seen(made) == seen(run_task(end, {"number": range(5)}).result)


def test_a_result_of_no_items_is_empty():
    assert (make_result([]), make_result([]).records(), make_result([]).failures) == ([], [], [])


def test_nothing_has_been_removed_before_a_test():
    work = task(lambda x: x, task_id="work", item_policy=ItemPolicy(key="{x}", incremental=True))
    assert make_result([1]).records("removed") == run_task(work, {"x": [1]}).result.records("removed") == []


def test_names_that_do_not_match_the_outcomes_are_refused():
    with pytest.raises(ValueError, match="2 outcomes and 1 keys"):
        make_result([1, 2], keys=["a"])
    with pytest.raises(TypeError, match="is a dict of arguments by name"):
        make_result([1, 2], inputs=[5, 6])
