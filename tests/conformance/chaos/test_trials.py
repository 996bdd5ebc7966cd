import pytest

from taskiter_conformance.chaos import suite

SEEDS = [2, 8, 10, 13, 67, 77, 90, 95]


@pytest.mark.e2e
@pytest.mark.timeout(900)
def test_a_fixed_set_of_trials_breaks_no_invariant():
    results = list(suite.run(SEEDS))
    assert not [f"seed {each.plan.seed}: {each.failure}\n{each.log}" for each in results if each.failure]
    assert [each.struck for each in results] == [each.plan.strikes for each in results]
    assert {each.plan.kind for each in results} == {"sync", "async", "operator", "process"}
