import dataclasses
from datetime import timedelta

import pytest
from airflow.sdk import DAG, task

from taskiter_runner import ItemPolicy
from taskiter_runner.core.policy import Rate, failures_allowed, parse_rate


@pytest.mark.parametrize(
    ("text", "rate"),
    [
        ("100/s", (100, 1)),
        ("600/min", (600, 60)),
        ("5 per second", (5, 1)),
        (" 5 / Sec ", (5, 1)),
        ("1,000 requests per hour", (1000, 3600)),
        ("10_000/day", (10_000, 86400)),
        ("100 req/s", (100, 1)),
        ("30/10s", (30, 10)),
        ("1 every 2.5 minutes", (1, 150)),
        ("20 calls a minute", (20, 60)),
        ("1/100ms", (1, 0.1)),
        ("0.5/s", (1, 2)),
        ("2.5/s", (2, 1)),
    ],
)
def test_ordinary_spellings_of_a_rate_work(text, rate):
    assert parse_rate(ItemPolicy(rate_limit=text).rate_limit) == rate


@pytest.mark.parametrize(("shares", "rate"), [(1, (10, 1)), (2, (5, 1)), (4, (2, 1)), (20, (1, 2))])
def test_shares_of_a_rate_never_add_up_to_more(shares, rate):
    assert Rate(10, 1).share(shares) == rate


@pytest.mark.parametrize(
    ("tolerated", "total", "allowed"),
    [(3, 10, 3), ("3", 10, 3), ("1%", 250, 2), ("1%", 99, 0), ("0.7 %", 1000, 7), ("29 percent", 100, 29)],
)
def test_a_tolerance_is_a_count_or_a_percentage_that_rounds_down(tolerated, total, allowed):
    assert failures_allowed(ItemPolicy(tolerated_failures=tolerated).tolerated_failures, total) == allowed


def test_other_spellings_make_the_same_policy():
    assert ItemPolicy(run_in="Processes", retry_on={OSError, KeyError}) == ItemPolicy(
        run_in="process", retry_on=[KeyError, OSError]
    )


async def asks(error):
    return True


BAD = {
    "retries": ([-1, 1.5, "3", True], "3"),
    "retry_delay": ([-1, "1s", None, float("nan"), timedelta(seconds=-1)], "0.5"),
    "retry_on": (["OSError", int, (OSError, 404), OSError(), None, asks], "(ConnectionError, TimeoutError)"),
    "timeout": ([0, -1, "30", float("inf"), timedelta(0)], "30"),
    "rate_limit": ([100, "100", "0/s", "-1/s", "5/0s", "5 per fortnight", "fast", "", "9" * 400 + "/s"], '"100/s"'),
    "tolerated_failures": ([-1, 0.01, "101%", "some", True, None], '"1%"'),
    "fail_fast": (["yes", 1], "True"),
    "run_in": (["fork", None], '"process"'),
    "label": (["{}", "{0}", "{open", 3, "{x!z}"], '"{user_id}"'),
    "key": (["{}", "same for all", "{open", 3, len], '"{user_id}"'),
    "keep_inputs": (["some", True, None], '"all"'),
    "reuse_hooks": (["yes", 1], "True"),
    "batch_size": ([0, -1, 2.5, "100", True], "100"),
    "split_failed_batches": (["yes", 1], "True"),
    "cost": ([5, "tokens", asks], "len(text)"),
    "adaptive": (["yes", 1], "True"),
    "revision": ([1.5, ["a"]], '"2"'),
}


@pytest.mark.parametrize("field", [field.name for field in dataclasses.fields(ItemPolicy)])
def test_a_bad_value_fails_when_the_policy_is_built_and_shows_a_good_one(field):
    values, good = BAD[field]
    for value in values:
        with pytest.raises(ValueError, match=rf"ItemPolicy\.{field} is ") as raised:
            ItemPolicy(**{field: value})
        assert good in str(raised.value).partition("must be")[2]


def test_a_label_that_names_no_argument_fails_at_parse_time():
    with DAG("labels"), pytest.raises(ValueError, match="names 'user', which is none of its arguments"):
        task(lambda user_id: None, task_id="t", item_policy=ItemPolicy(label="{user}")).iterate(user_id=[1])


def test_a_policy_is_frozen_and_reads_the_same_in_every_process():
    policy = ItemPolicy(retries=2, retry_on=lambda error: True, timeout=timedelta(seconds=3))
    assert repr(policy) == "ItemPolicy(retries=2, retry_on=<lambda>, timeout=datetime.timedelta(seconds=3))"
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.retries = 3
