"""Generated histories of Dag runs. ``TASKITER_TEST_SEED`` and ``TASKITER_TEST_CASES`` choose others, or more."""

import os

import pytest

pytest.register_assert_rewrite("tests.model.runs")

from . import runs  # noqa: E402
from .play import stage  # noqa: E402

SEED, CASES = (int(os.environ.get(f"TASKITER_TEST_{name}", usual)) for name, usual in (("SEED", 0), ("CASES", 25)))


@pytest.fixture(scope="module", autouse=True)
def _stage():
    with stage():
        yield


@pytest.mark.parametrize("seed", range(SEED, SEED + CASES))
def test_an_incremental_task_leaves_the_world_as_its_input_says_and_runs_only_what_has_changed(seed):
    runs.play(seed)
