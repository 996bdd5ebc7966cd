"""What a batch may return. The libraries that are not installed are skipped."""

import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import numpy as np
import pytest
from airflow.sdk import task

from taskiter_runner import ItemPolicy
from taskiter_runner.testing import run_task

DAY = datetime(2026, 1, 2, tzinfo=UTC)
COLUMNS = {"n": [1, 2], "name": ["a", None], "day": [DAY, None]}
ROWS = [{"n": 1, "name": "a", "day": DAY}, {"n": 2, "name": None, "day": None}]


def ran(answer, **options):
    policy = ItemPolicy(batch_size=2, tolerated_failures=2)
    return run_task(task(lambda x: answer, task_id="work", item_policy=policy, **options), {"x": [1, 2]})


@pytest.mark.parametrize(
    ("library", "make", "expected"),
    [
        ("pandas", lambda pd: pd.DataFrame(COLUMNS, index=[7, 3]), ROWS),
        ("pandas", lambda pd: pd.Series([1, None], dtype="Int64"), [1, None]),
        ("polars", lambda pl: pl.DataFrame(COLUMNS), ROWS),
        ("polars", lambda pl: pl.Series([1, None]), [1, None]),
        ("pyarrow", lambda pa: pa.table(COLUMNS), ROWS),
        ("pyarrow", lambda pa: pa.record_batch(COLUMNS), ROWS),
        ("pyarrow", lambda pa: pa.chunked_array([[1], [None]]), [1, None]),
        ("numpy", lambda np: np.arange(4).reshape(2, 2), [[0, 1], [2, 3]]),
        ("numpy", lambda np: np.array([(1,), (2,)], dtype=[("n", int)]), [{"n": 1}, {"n": 2}]),
        ("numpy", lambda np: np.array([2000, 0], dtype="timedelta64[ns]"), [DAY.resolution * 2, DAY - DAY]),
    ],
)
def test_a_table_or_an_array_counts_by_rows(library, make, expected):
    table = make(pytest.importorskip(library))
    assert list(ran(table).result) == expected
    assert len(ran(table[:1]).records("failed")) == 2
    assert not ran(table[:1], do_xcom_push=False).records("failed")


def test_a_table_whose_columns_share_a_name_is_refused():
    table = pytest.importorskip("pandas").DataFrame([[1, 2], [3, 4]], columns=["n", "n"])
    assert "two of its columns have the same name" in ran(table).records("failed")[0].error


def test_an_answer_that_is_not_stored_is_ignored():
    with closing(sqlite3.connect(":memory:")) as db:
        cursor = db.cursor()
    for answer in ([], [1, 2, 3], {"errors": []}, np.int64(2), iter([1]), cursor):
        assert [each.state for each in ran(answer, do_xcom_push=False).records()] == ["success"] * 2


@pytest.mark.parametrize(
    ("answer", "failed"),
    [
        ([None, KeyError()], [1]),
        ((each for each in [KeyError(), None]), [0]),
        (np.array([None, KeyError()]), [1]),
        ([{"error": None}, {"error": KeyError()}], [1]),
        ([KeyError()], [0, 1]),
        ({2: KeyError()}, [0, 1]),
        (KeyError(), [0, 1]),
    ],
)
def test_an_exception_in_an_answer_that_is_not_stored_still_counts(answer, failed):
    assert [each.index for each in ran(answer, do_xcom_push=False).records("failed")] == failed


def test_a_named_index_is_kept_in_the_rows():
    table = pytest.importorskip("pandas").DataFrame(rows := [{"x": 1, "to": "b", "n": 5}, {"x": 2, "to": "a", "n": 6}])
    for answer in (table.set_index("to"), table.set_index("x", drop=False), table.groupby(["x", "to"]).sum()):
        assert list(ran(answer).result) == rows


def test_rows_in_another_order_than_the_items_are_refused():
    pd = pytest.importorskip("pandas")
    table = pd.DataFrame({"id": [2, 1], "n": [6, 5]})
    named_alike = table.rename(columns={"id": "x"})
    for answer in (table.set_index("id"), table.set_index("id")["n"], table.sort_values("n"), named_alike):
        assert "in another order" in ran(answer).records("failed")[1].error
    for answer in (table, named_alike.sort_values("x")):
        assert not ran(answer).records("failed")
