"""Which requests for a rerun a try goes by. They were asked after try 1, of a task with one retry."""

import json

import pytest

from taskiter_runner.core.block import Block
from taskiter_runner.storage import reruns
from taskiter_runner.storage.checkpoints.rerun import Rerun
from taskiter_runner.storage.reruns import Receipt, Start
from taskiter_runner.storage.results.format import to_stored

RELEASED_REQUEST = json.loads(
    """{"version": 1, "failed": false, "indexes": [[3, 1]], "keys": [], "copied": [], "account": {
    "version": 3, "state": "failed", "try_number": 1, "ti_id": "old", "start": 0, "stop": 100, "is_total_known": true,
    "result": {"__taskiter_result__": 3, "dag_id": "d", "run_id": "r", "task_id": "work", "items": 100, "parts": []},
    "pushed": {}, "inputs": "inputs", "code": "code"}}"""
)
FIRST = Start("cleared", try_number=2, max_tries=2, retries=1, clear_number=5)
RETRY = FIRST._replace(ti_id="retried", try_number=3)
KEY = reruns.request_key("a")


def receipt(**fields):
    return Receipt(**{"ti_id": "cleared", "max_tries": 2, "clears": 1, **fields})


def ask(storage, receipt, key=KEY):
    account = {**RELEASED_REQUEST["account"], "clear_number": 4}
    storage.keys[key] = json.dumps({**RELEASED_REQUEST, "account": account, "gets_receipt": True})
    if receipt:
        storage.keys[reruns.receipt_key(key)] = json.dumps(to_stored(receipt))
    keys = sorted({key, *json.loads(storage.keys.get(reruns.PENDING_KEY, '{"keys": []}'))["keys"]})
    storage.keys |= dict.fromkeys(reruns.pending_keys(1), json.dumps({"version": 1, "keys": keys}))


@pytest.mark.parametrize(
    ("receipt", "start", "counts"),
    [
        pytest.param(receipt(), FIRST, True, id="its own clear"),
        pytest.param(receipt(), RETRY, True, id="a retry after that"),
        pytest.param(None, FIRST, False, id="no clear was confirmed"),
        pytest.param(receipt(), FIRST._replace(clear_number=6), False, id="a second clear that leaves the id"),
        pytest.param(receipt(clears_renew_id=True), FIRST._replace(ti_id="new", clear_number=6), False, id="or not"),
        pytest.param(receipt(clears_renew_id=True), RETRY._replace(clear_number=6), False, id="a retry after two"),
        pytest.param(receipt(clears_renew_id=True), FIRST._replace(clear_number=6), True, id="another task's clear"),
        pytest.param(receipt(was_scheduled=True), RETRY._replace(clear_number=9), True, id="others, once scheduled"),
        pytest.param(receipt(was_scheduled=True), Start("new", 3, 3, 1, 6), False, id="its own, once scheduled"),
        pytest.param(receipt(was_scheduled=True), Start("new", 3, 2, 0, 6), False, id="with fewer retries"),
        pytest.param(receipt(ti_id=None, max_tries=None), FIRST, False, id="it joined a plain clear"),
    ],
)
def test_a_request_counts_only_after_the_clear_that_was_made_for_it(storage, receipt, start, counts):
    ask(storage, receipt)
    assert bool(rerun := Rerun(storage, start)) == counts
    assert rerun.remove(None) and not storage.keys


def test_requests_share_a_clear_but_one_that_was_never_confirmed_stays_out(storage):
    ask(storage, receipt())
    ask(storage, receipt(ti_id=None, max_tries=None), joined := reruns.request_key("b"))
    ask(storage, None, reruns.request_key("c"))
    assert list(Rerun(storage, FIRST._replace(clear_number=6)).requests) == [KEY, joined]


def test_a_try_waits_for_a_receipt_that_is_on_its_way(storage):
    ask(storage, None)
    assert Rerun(storage, FIRST, check_stop=lambda: ask(storage, receipt()))


@pytest.mark.parametrize("late", [None, '{"version": 1, "keys": ["taskiter.rerun.0"]}'], ids=["delete", "write"])
def test_what_lands_late_of_an_earlier_rerun_hides_no_request(storage, late):
    ask(storage, receipt())
    del storage.keys[reruns.PENDING_KEY]
    storage.keys |= {reruns.PENDING_KEY: late} if late else {}
    assert list(Rerun(storage, FIRST).requests) == [KEY]


@pytest.mark.parametrize(("asked", "runs"), [("overtaken", {3}), ("by the last release", {3}), ("unconfirmed", set())])
def test_a_request_that_does_not_count_still_runs_what_was_promised(storage, new_try, asked, runs):
    new_try().finish(range(10)).save()
    ask(storage, receipt() if asked == "overtaken" else None)
    if asked == "by the last release":
        storage.keys[KEY] = json.dumps(RELEASED_REQUEST)
    rerun = Rerun(storage, FIRST._replace(clear_number=6))
    assert not rerun
    new_try(rerun=rerun)
    assert {*range(10)} - new_try().kept == runs


def test_a_keyed_item_that_the_records_lacked_is_chosen_by_its_index(storage, new_try):
    new_try().finish([2, 3], keys=["k2", "k3"]).save()
    ask(storage, receipt())
    second = new_try(rerun=Rerun(storage, FIRST))
    assert list(second.resolve(Block([2, 3], keys=["k2", "k3"], fingerprints=[3, 4]))) == [2]
