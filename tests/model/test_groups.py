"""Generated task groups. ``TASKITER_TEST_SEED`` and ``TASKITER_TEST_CASES`` choose others, or more."""

import os

import pytest

pytest.register_assert_rewrite("tests.model.groups")

from . import groups  # noqa: E402
from .play import stage  # noqa: E402

SEED, CASES = (int(os.environ.get(f"TASKITER_TEST_{name}", usual)) for name, usual in (("SEED", 0), ("CASES", 60)))


@pytest.fixture(scope="module", autouse=True)
def _stage():
    with stage():
        yield


@pytest.mark.parametrize("seed", range(SEED, SEED + CASES))
def test_a_group_ends_as_the_reference_does_and_runs_only_what_is_left(seed):
    print(case := groups.numbered(seed))
    groups.play(case)
