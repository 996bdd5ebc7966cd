"""What the tab and the commands say of tasks that have run in memory."""

import pytest
from airflow.sdk import task, task_group

from taskiter_runner import ItemPolicy, Limit
from taskiter_runner.sdk.masking import is_sensitive

from .play import stage
from .viewed import Run

KEYED = ItemPolicy(key="{x}")


@pytest.fixture(scope="module", autouse=True)
def _stage():
    with stage():
        yield


def failing(bad):
    return lambda x: 1 / (x not in bad) and x


def test_only_whole_harmless_words_are_spared_from_masking():
    hidden = ["admin_tokens", "access_token_used", "api_token_per_region", "tokenization_key", "tokenizer_token"]
    shown = ["max_tokens", "maxTokens", "usage_total_tokens", "token_count", "tokens_per_minute", "secretary"]
    assert [name for name in hidden + shown if is_sensitive(name)] == hidden


def test_a_value_of_per_with_a_sensitive_name_is_never_stored():
    policy = ItemPolicy(stop_after=2, rate_limit=Limit("1000/s", per="{api_key}"))
    work = task(lambda x, api_key: 1 / 0, task_id="work", task_concurrency=1, item_policy=policy)
    run = Run(lambda: work.iterate(x=range(6), api_key=["sk-live-123"]))
    assert run.overview.report.waits[0].value.startswith("***")
    assert "sk-live" not in repr(run.overview)


def test_a_rerun_warns_of_a_spread_task_that_was_marked_as_a_success():
    run = Run(lambda: task(failing({0}), task_id="work").spread(across=2).iterate(x=range(4)), across=2)
    run.server.end(run.instances[-1], "success")
    assert "work was marked as a success" in run.rerun("--index", "3")
    assert run.instances[-1].state == "failed"


def test_a_share_over_another_input_of_the_same_length_is_left_out():
    bad, given = {"k3"}, [f"k{number}" for number in range(8)]
    run = Run(lambda: task(failing(bad), task_id="work", item_policy=KEYED).spread(across=2).iterate(x=[*given]), 2)
    given.append(given.pop(0))
    bad.clear()
    run.rerun("--failed")
    rows = run.find().rows
    assert [row.index for row in rows] == list(range(8))
    assert all(row.key in (None, given[row.index]) for row in rows)
    assert "Left out: 1 share that ran over another input." in run.overview.notes


def test_a_step_counts_the_failures_that_a_rerun_leaves():
    bad = {1, 2}
    run = Run(lambda: task_group(group_id="work")(lambda x: task(failing(bad), task_id="a")(x)).iterate(x=range(4)))
    bad.remove(1)
    run.rerun("--index", "1")
    assert [step.failed for step in run.overview.report.steps] == [1]


def test_a_key_that_differs_in_case_is_not_the_exact_one():
    found = Run(lambda: task(lambda x: x, task_id="work", item_policy=KEYED).iterate(x=["aB", "Ab"])).find("Ab")
    assert ([row.key for row in found.first], found.matches) == (["Ab"], 2)
