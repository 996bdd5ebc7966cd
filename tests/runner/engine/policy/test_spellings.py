import dataclasses
from datetime import timedelta

import pytest
from airflow.sdk import DAG, task, task_group

from taskiter_runner import ItemPolicy, Limit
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
    "rate_limit": (
        [100, "100", ["1/s", 5], [["1/s"]], "0/s", "-1/s", "5/0s", "5 per fortnight", "fast", "", "9" * 400 + "/s"],
        '"100/s"',
    ),
    "tolerated_failures": ([-1, 0.01, "101%", "some", True, None], '"1%"'),
    "fail_fast": (["yes", 1], "True"),
    "run_in": (["fork", None], '"process"'),
    "label": (["{}", "{0}", "{open", 3, "{x!z}"], '"{user_id}"'),
    "key": (["{}", "same for all", "{open", 3, len], '"{user_id}"'),
    "keep_inputs": (["some", True, None], '"all"'),
    "reuse_hooks": (["yes", 1], "True"),
    "batch_size": ([0, -1, 2.5, "100", True], "100"),
    "split_failed_batches": (["yes", 1], "True"),
    "stop_after": ([0, -1, 2.5, "20", True], "20"),
    "batch_wait": ([-1, "1s", None], "0.2"),
    "batch_cost": ([0, -1, "8000", True, float("inf")], "8000"),
    "cost": ([5, "tokens", asks], "len(text)"),
    "adaptive": (["yes", 1], "True"),
    "incremental": (["yes", 1], "True"),
    "max_items": ([0, -1, 2.5, "100", True], "100"),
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


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Limit("fast"), "Limit.rate is 'fast', but must be starts per unit of time"),
        (lambda: Limit("0/s"), "Limit.rate is '0/s'"),
        (lambda: Limit("1/s", per="tenant"), "Limit.per is 'tenant', but must be a format string"),
        (lambda: Limit("1/s", per="{{ params.tenant }}"), "Limit.per is .* but must be a format string"),
        (lambda: Limit("1/s", cost=5), "Limit.cost is 5"),
        (lambda: ItemPolicy(rate_limit=Limit("1/s"), cost=len), "A Limit has a cost of its own"),
        (lambda: ItemPolicy(batch_wait=5), "batch_wait needs batches"),
        (lambda: ItemPolicy(batch_cost=5, cost=len), "batch_cost needs batches"),
        (lambda: ItemPolicy(batch_size=5, batch_cost=5), "batch_cost needs one function"),
        (
            lambda: ItemPolicy(batch_size=5, batch_cost=5, rate_limit=[Limit("1/s", cost=len), Limit("1/s", cost=sum)]),
            "batch_cost needs one function",
        ),
    ],
)
def test_a_limit_that_cannot_work_is_refused_when_it_is_built(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@pytest.mark.parametrize("way", ["iterate", "iterate_kwargs", "step", "step that iterates"])
@pytest.mark.parametrize(
    ("limit", "message"),
    [
        (Limit("1/s", per="{tenant}"), "the per of a Limit of .*t names 'tenant', which is none of its arguments"),
        (Limit("1/s", cost=lambda row, text: 1), "the cost of .*t takes 'text', which is none of its arguments"),
    ],
)
def test_a_limit_that_names_no_argument_fails_at_parse_time(way, limit, message):
    limited = task(lambda row: None, task_id="t", item_policy=ItemPolicy(rate_limit=["5/s", limit]))
    ways = {
        "iterate": lambda: limited.iterate(row=[1]),
        "iterate_kwargs": lambda: limited.iterate_kwargs([{"row": 1}]),
        "step": lambda: task_group(group_id="g")(lambda x: limited(x)).iterate(x=[1]),
        "step that iterates": lambda: task_group(group_id="g")(lambda x: limited.iterate(row=x)).iterate(x=[[1]]),
    }
    with DAG("limits"), pytest.raises(ValueError, match=message):
        ways[way]()


def test_a_list_of_limits_is_frozen_and_only_its_plain_rates_take_the_policys_cost():
    policy = ItemPolicy(rate_limit=["9/s", Limit("1/s", per="{a}"), Limit("5/s", cost=sum)], cost=len)
    assert [limit.cost for limit in policy.limits] == [len, None, sum]
    assert repr(policy) == "ItemPolicy(rate_limit=('9/s', Limit('1/s', per='{a}'), Limit('5/s', cost=sum)), cost=len)"
    assert hash(policy) and ItemPolicy(rate_limit=[]) == ItemPolicy()


def test_a_policy_is_frozen_and_reads_the_same_in_every_process():
    policy = ItemPolicy(retries=2, retry_on=lambda error: True, timeout=timedelta(seconds=3))
    assert repr(policy) == "ItemPolicy(retries=2, retry_on=<lambda>, timeout=datetime.timedelta(seconds=3))"
    with pytest.raises(dataclasses.FrozenInstanceError):
        policy.retries = 3
