DAGS = "dags/basics.py"


def test_sync_async_and_classic_items_give_ordered_results(run):
    assert run.xcom("collect") == [
        "[(1, 'x', Decimal('1'), datetime.date(2020, 1, 1)), None, "
        "(2, 'x', Decimal('2'), datetime.date(2020, 1, 2)), None]",
        "[0, 1, 2]",
        "['0/0 a', '1/1 b']",
    ]


def test_many_items_take_few_requests(run):
    assert run.xcom("check") == [100_000, 99_999 * 100_000, 199_998, [140_000, 140_002], 199_998]
    assert run.requests("double").total() <= 300
    assert run.states["with_callback"] == "success"
