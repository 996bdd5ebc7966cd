from decimal import Decimal

import pytest

from taskiter_runner import ItemPolicy, Limit
from taskiter_runner.core.block import Block
from taskiter_runner.engine import charges
from taskiter_runner.engine.charges import BadCost, Charges


def charge_of(policy, arguments, common=()):
    shared = {"model": "large"}
    return Charges(policy, shared, shared.copy, common).of(Block([0], [arguments], [()]).single(0))


def cost_of(function, **arguments):
    if (charge := charge_of(ItemPolicy(rate_limit="100/min", cost=function), arguments)).error:
        raise charge.error
    return charge.costs[0]


def test_each_limit_has_its_cost_and_each_per_its_value():
    limits = ["1/s", Limit("1/s", cost=len, per="{row[tenant]}"), Limit("1/s", per="{model}/{host}")]
    charge = charge_of(ItemPolicy(rate_limit=limits), {"row": {"tenant": 7, "text": ""}, "host": "h"}, common=["host"])
    assert (charge.values, charge.costs) == (("7", "large/h"), (1, 2, 1))


def test_a_value_that_cannot_be_made_is_named():
    charge = charge_of(ItemPolicy(rate_limit=Limit("1/s", per="{row[tenant]}")), {"row": {}})
    assert str(charge.error) == "the per '{row[tenant]}' of a Limit can't be made from this item (KeyError: 'tenant')"


@pytest.mark.parametrize(
    ("function", "arguments", "cost"),
    [
        (len, {"text": "abc"}, 3),
        (lambda anything: len(anything), {"text": "abc"}, 3),
        (lambda text: len(text) / 2, {"text": "abc", "n": 1}, 1.5),
        (lambda n, *, text, factor=2: n * len(text) * factor, {"text": "abc", "n": 2}, 12),
        (lambda model: len(model), {"text": "abc"}, 5),
        (lambda **all_of_them: len(all_of_them), {"text": "abc"}, 2),
        (lambda: Decimal(100), {"text": "abc"}, 100),
        (lambda text: 0, {"text": "abc"}, 0),
    ],
)
def test_it_gets_the_arguments_that_it_asks_for(function, arguments, cost):
    assert cost_of(function, **arguments) == cost


def test_it_gets_a_copy():
    words = [1, 2]
    assert (cost_of(list.pop, words=words), words) == (2, [1, 2])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: -1, "returned -1, but must return a number, 0 or more"),
        (lambda x: float("nan"), "returned nan"),
        (lambda x: None, "returned None"),
        (lambda x: "3", "returned a str"),
        (lambda x: x / 0, "raised ZeroDivisionError: division by zero"),
        (lambda x, y: 1, "raised TypeError: .* argument: 'y'"),
    ],
)
def test_a_bad_cost_is_named(function, message):
    with pytest.raises(BadCost, match=f"ItemPolicy.cost {message}"):
        cost_of(function, x=1)


@pytest.mark.parametrize(
    ("policy", "warns"),
    [
        ({"rate_limit": "600 tokens per minute"}, True),
        ({"rate_limit": "600 tokens/min", "cost": len}, False),
        ({"rate_limit": "600 items per minute", "batch_size": 5}, True),
        ({"rate_limit": "600 items per minute"}, False),
        ({"rate_limit": "600 Requests per minute"}, False),
        ({"rate_limit": "600 per minute"}, False),
        ({"rate_limit": "5 a second"}, False),
    ],
)
def test_a_unit_that_nothing_counts_gets_a_warning(policy, warns, monkeypatch):
    warnings = []
    monkeypatch.setattr(charges.log, "warning", lambda text, *values: warnings.append(text % values))
    charges.warn_of_uncounted_unit(made := ItemPolicy(**policy), made.limits[0], made.rate_limit)
    assert [("counts each call as one of its" in each) for each in warnings] == [True] * warns
