import pytest

from taskiter_conformance.chaos import suite

SEEDS = [3011, 1, 2, 7, 8, 9, 975, 39, 774, 229]


@pytest.mark.e2e
@pytest.mark.timeout(900)
def test_a_fixed_set_of_trials_breaks_no_invariant():
    results = list(suite.run(SEEDS))
    assert not [f"seed {each.plan.seed}: {each.failure}\n{each.log}" for each in results if each.failure]
    assert [each.struck for each in results] == [each.plan.strikes for each in results]
    assert {each.plan.kind for each in results} == {"sync", "async", "operator", "process"}
    assert {each.plan.source for each in results} == {None, "sync", "async"}
    assert {each.plan.rerun for each in results} == {None, "of a success", "of a failure"}
    assert {each.plan.group.side for each in results if each.plan.group} == {None, "nested", "batched"}
    for trait in ("spread", "object_storage", "keyed", "resources", "batch_size", "lost"):
        assert any(getattr(each.plan, trait) for each in results), trait
    assert any(each.late_writes for each in results) and any(each.has_upstream_run_again for each in results)
