import pytest
from airflow.sdk import DAG, task

from taskiter_runner import ItemPolicy, records
from taskiter_runner.storage import segments
from taskiter_runner.storage.results import pieces

DAGS = "dags/records.py"


def test_every_kind_of_item_has_the_same_record(run):
    expected = [
        [0, "k-a", "the a", "success", "A", None, None, 1, 1],
        [1, "k-bad", "the bad", "failed", None, {"x": "bad"}, "ValueError: no good", 2, 1],
        [2, "k-skip", "the skip", "skipped", None, {"x": "skip"}, None, 1, 1],
        [3, "k-b", "the b", "success", "B", None, None, 1, 1],
    ]
    found = run.xcom("compare")
    assert found.pop("silent") == [[*each[:4], None, *each[5:]] for each in expected]
    assert found == dict.fromkeys(["sync", "awaited", "process", "deferred", "spread"], expected)


def test_a_key_survives_a_chain_with_gaps(run):
    assert run.xcom("indexed") == [[0, 0, None, "A"], [1, 2, None, "C"], [2, 3, None, None]]
    assert run.xcom("keyed") == [[0, "a", "row a", "A"], [1, "c", "row c", "C"], [2, "d", "row d", None]]
    assert run.xcom("over_records") == [["d", [0, {"x": "bad"}]]]


def test_records_can_be_read_however_the_task_has_ended(run):
    unfinished = ["unfinished", None, None]
    assert run.xcom("read") == {
        "failed": [["success", "A", {"x": "a"}], ["failed", None, {"x": "bad"}], unfinished],
        "share_failed": [["success", "A", None], ["failed", None, {"x": "bad"}]],
        "stopped": [["success", "a", None], unfinished],
        "killed": [["success", "a", None], unfinished],
        "never": [],
        "empty": [],
    }


def test_a_teardown_learns_what_a_partly_failed_setup_made(run):
    assert (run.states["acquire"], run.xcom("release")) == ("failed", [["A"], ["C"]])
    assert (run.states["of_result"], run.xcom("released")) == ("success", [["A"], ["C"]])


def test_a_skipped_item_skips_no_task_that_takes_only_records(run):
    assert run.states == {"work": "success", "plain": "success", "iterating": "success", "both": "skipped"}


def test_bad_keys_and_inputs_are_named_and_lose_nothing(run):
    assert (run.states["twice"], run.states["across"]) == ("failed", "failed")
    assert "twice[0] and twice[2] have the same key, '1'" in run.log("twice")
    assert "across[0] and across[1] have the same key, '1'" in "".join(
        run.log(f"across__shares[{number}]") for number in range(2)
    )
    no_id, large, lock, secret = run.xcom("described")
    assert no_id == [
        0,
        "ValueError: ItemPolicy.key '{row[id]}' can't be made from this item (KeyError: 'id')",
        "{'row': {'name': 'no id'}}",
    ]
    assert large[2] == "{'row': '(not kept: it is larger than 64 KB)'}"
    assert "(not kept: TypeError: cannot serialize" in lock[2].replace("Cannot", "cannot")
    assert secret[0].startswith("***~") and secret[1] == "ValueError: refused ***"
    assert "'swordfish', 'day': datetime.date(2026, 1, 2)" in secret[2]
    (link,) = run.xcom("picky", "taskiter.records")["result"]["records"]["failed"]
    notes = str(segments.decode(pieces.joined([("", link["inline"])])))
    assert "2026-01-02" in notes and "hunter2" not in notes and "swordfish" not in notes


def test_each_instance_of_a_mapped_group_has_its_own_records(run):
    assert [run.xcom(f"group.inside[{number}]") for number in (0, 1)] == [[["A"]], [["B"], ["C"]]]
    assert run.xcom("outside") == [["A"], ["B"], ["C"]]


def test_records_are_passed_on(run):
    assert run.xcom("of_records") == [["kbad"], ["ka"]]
    assert run.xcom("of_result") == [["kbad", {"x": "bad"}], ["ka", None]]


def test_wrong_uses_fail_when_the_dag_is_parsed():
    with DAG("wrong"):
        output = task(lambda x: x, task_id="work").iterate(x=[1])
        with pytest.raises(ValueError, match="state is 'broken', but must be None or one of 'success'"):
            records(output, "broken")
        with pytest.raises(TypeError, match="plain does not iterate"):
            records(task(lambda: 1, task_id="plain")())
        with pytest.raises(TypeError, match=r"without \.map"):
            records(output.map(str))
        with pytest.raises(ValueError, match="the key of keyed names 'y', which is none of its arguments"):
            task(lambda x: x, task_id="keyed", item_policy=ItemPolicy(key="{y}")).iterate(x=[1])
