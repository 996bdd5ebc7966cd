"""What an incremental task is refused when its Dag is parsed."""

import pytest
from airflow.sdk import DAG, task, task_group

from taskiter_runner import ItemPolicy, records

KEYED, INCREMENTAL = ItemPolicy(key="{x}"), ItemPolicy(incremental=True)
BOTH = ItemPolicy(key="{x}", incremental=True)


@pytest.fixture(autouse=True)
def _dag():
    with DAG("incremental", auto_register=False):
        yield


def iterated(policy, x, **more):
    return task(lambda x, y=0: x, task_id="work", item_policy=policy).iterate(x=x, **more)


@pytest.mark.parametrize(
    "given", [lambda: [1], lambda: iterated(None, [1]), lambda: iterated(KEYED, [1]).zip(iterated(KEYED, [1]))]
)
def test_it_needs_a_key(given):
    with pytest.raises(ValueError, match=r'is incremental, so its items need a key.*key="\{x\}"'):
        iterated(INCREMENTAL, given())


def test_a_key_is_inherited_through_a_chain_but_not_by_a_product():
    first = iterated(KEYED, [1])
    last = iterated(INCREMENTAL, iterated(None, first).map(str))
    assert last.operator.recipe.key_givers[-1] is first.operator
    with pytest.raises(ValueError, match="need a key"):
        iterated(INCREMENTAL, first, y=[1, 2])


def test_a_group_needs_a_key_and_its_steps_none():
    def group(x):
        return task(lambda x: x, task_id="step")(x)

    task_group(default_args={"item_policy": BOTH})(group).iterate(x=[1])
    with pytest.raises(ValueError, match="need a key"):
        task_group(item_policy=INCREMENTAL)(group).iterate(x=[1])


def test_it_is_refused_in_a_mapped_group():
    with pytest.raises(ValueError, match="can't be incremental inside"):
        task_group(group_id="each")(lambda xs: iterated(BOTH, xs)).expand(xs=[[1], [2]])


@pytest.mark.parametrize("options", [{"fresh": True}, {"state": "removed"}])
def test_it_cannot_iterate_over_changes(options):
    with pytest.raises(ValueError, match="all that has not changed would count as removed"):
        iterated(INCREMENTAL, records(iterated(BOTH, [1]), **options))
    with pytest.raises(ValueError, match="all that has not changed would count as removed"):
        iterated(BOTH, task(lambda changed: changed, task_id="between")(records(iterated(BOTH, [1]), **options)))


@pytest.mark.parametrize(
    ("policy", "options", "words"),
    [
        (KEYED, {"state": "Removed"}, "incremental=True"),
        (BOTH, {"state": "removed", "fresh": True}, "leave out fresh"),
        (BOTH, {"fresh": "yes"}, "fresh is 'yes'"),
    ],
)
def test_records_refuses_what_it_cannot_give(policy, options, words):
    with pytest.raises(ValueError, match=words):
        records(iterated(policy, [1]), **options)
