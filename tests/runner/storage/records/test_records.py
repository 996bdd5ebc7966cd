import pytest
from airflow.sdk import DAG, task

from taskiter_conformance.stack import in_dag_file
from taskiter_runner import ItemPolicy, records
from taskiter_runner.storage import segments
from taskiter_runner.storage.results import pieces
from taskiter_runner.testing import run_task

if in_dag_file():
    import asyncio
    import datetime
    import os
    import signal
    import threading
    import time

    from airflow.sdk import DAG, BaseOperator, task, task_group
    from airflow.sdk.exceptions import AirflowSkipException
    from airflow.sdk.log import mask_secret
    from airflow.triggers.testing import SuccessTrigger

    from taskiter_runner import ItemPolicy, ItemRecord, records

    def outcome(x):
        if x == "bad":
            raise ValueError("no good")
        if x == "skip":
            raise AirflowSkipException
        return x.upper()

    @task(trigger_rule="all_done")
    def show(found, fields="key state value input error"):
        assert all(isinstance(each, ItemRecord) for each in found)
        assert list(found[::-1]) == list(found)[::-1]
        return [[getattr(each, name) for name in fields.split()] for each in found]

    class Deferring(BaseOperator):
        def __init__(self, x, **options):
            super().__init__(**options)
            self.x = x

        def execute(self, context):
            self.defer(trigger=SuccessTrigger(), method_name="finish")

        def finish(self, context, event):
            return outcome(self.x)

    async def awaited(x):
        await asyncio.sleep(0)
        return outcome(x)

    with DAG("every_kind_of_item_has_the_same_record"):
        named = {"key": "k-{x}", "label": "the {x}", "tolerated_failures": 1, "retries": 1, "retry_delay": 0}
        policy, items = ItemPolicy(**named), ["a", "bad", "skip", "b"]
        kinds = {
            "sync": task(outcome, task_id="sync", item_policy=policy),
            "awaited": task(awaited, item_policy=policy),
            "process": task(outcome, task_id="process", item_policy=ItemPolicy(**named, run_in="process")),
            "deferred": Deferring.partial(task_id="deferred", item_policy=policy),
            "spread": task(outcome, task_id="spread", item_policy=policy).spread(across=2),
            "silent": task(outcome, task_id="silent", item_policy=policy, do_xcom_push=False),
        }
        outputs = {name: kind.iterate(x=items) for name, kind in kinds.items()}

        @task(trigger_rule="none_failed")
        def compare(results, found):
            fields = ["index", "key", "label", "state", "value", "input", "error", "attempts", "try_number"]
            for name, result in results.items():
                assert result.records() == found[name]
                assert result.failures == [(1, "the bad", "ValueError: no good")]
                assert [each.index for each in result.records("Skipped")] == [2]
                assert all(0 < each.seconds < 60 for each in found[name])
            return {name: [[getattr(one, field) for field in fields] for one in each] for name, each in found.items()}

        compare(
            {name: getattr(output, "output", output) for name, output in outputs.items()},
            {name: records(output) for name, output in outputs.items()},
        )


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


@pytest.mark.parametrize(
    ("key", "expected"),
    [
        (None, [(0, 0, None, "A"), (1, 2, None, "C"), (2, 3, None, None)]),
        ("{x}", [(0, "a", "row a", "A"), (1, "c", "row c", "C"), (2, "d", "row d", None)]),
    ],
)
def test_a_key_survives_a_chain_with_gaps(key, expected):
    def upper(x):
        assert x != "bad"
        return x.upper()

    with DAG("chain"):
        policy = ItemPolicy(key=key, label=key and "row {x}", tolerated_failures=1)
        first = task(upper, task_id="first", item_policy=policy).iterate(x=["a", "bad", "c", "d"])
        second = task(upper, task_id="second", item_policy=ItemPolicy(tolerated_failures=1))
        second = second.iterate(x=first.map(lambda x: "bad" if x == "D" else x))
        third = task(lambda record, ti: [ti.index, record.input], task_id="third")
        third = third.iterate(record=records(second, "failed"))

    ran = run_task(second, upstream={"first": run_task(first).result})
    assert [(each.index, each.key, each.label, each.value) for each in ran.records()] == expected
    ran = run_task(third, upstream={"second": ran.result})
    assert [(each.key, each.value) for each in ran.records()] == [(expected[-1][1], [0, {"x": "bad"}])]


if in_dag_file():
    with DAG("records_can_be_read_however_the_task_has_ended"):
        policy = ItemPolicy(fail_fast=True, keep_inputs="all")
        failed = task(outcome, task_id="failed", task_concurrency=1, item_policy=policy).iterate(x=["a", "bad", "c"])
        never = task(outcome, task_id="never").iterate(x=["a"])
        failed >> never
        share_failed = task(outcome, task_id="share_failed").spread(across=2).iterate(x=["a", "bad"])

        def stuck(x, ending, ti=None):
            while x == "stuck" and ending == "killed":
                stored = ti.xcom_pull(ti.task_id, key="taskiter.records", include_prior_dates=True)
                if stored and stored["result"].get("values"):
                    os.kill(os.getpid(), signal.SIGKILL)
                time.sleep(0.2)
            if x == "stuck":
                os.kill(os.getpid(), signal.SIGTERM)
                threading.Event().wait()
            return x

        ended = {
            ending: task(stuck, task_id=ending, task_concurrency=1).partial(ending=ending).iterate(x=["a", "stuck"])
            for ending in ("stopped", "killed")
        }
        ended |= {"failed": failed, "never": never, "share_failed": share_failed}
        ended["empty"] = task(outcome, task_id="empty").iterate(x=[])

        @task(trigger_rule="all_done")
        def read(found, plain):
            assert not plain
            return {name: [[one.state, one.value, one.input] for one in each] for name, each in found.items()}

        read({name: records(output) for name, output in ended.items()}, failed)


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


if in_dag_file():
    with DAG("a_teardown_learns_what_a_partly_failed_setup_made"):
        made = task(outcome, task_id="acquire").iterate(x=["a", "bad", "c"])
        release = show.override(task_id="release")(records(made, "success"), "value")
        made >> task(lambda: None, task_id="use")() >> release.as_teardown(setups=made)
        task(lambda values: 0, task_id="of_result")(made).as_teardown(setups=made)
        made = task(outcome, task_id="in_shares").spread(across=2).iterate(x=["a", "bad", "c"])
        each = task(lambda record: record.value, task_id="each").iterate(record=records(made, "success"))
        each.as_teardown(setups=made)
        show.override(task_id="released")(records(each), "value")


def test_a_teardown_learns_what_a_partly_failed_setup_made(run):
    assert (run.states["acquire"], run.xcom("release")) == ("failed", [["A"], ["C"]])
    assert (run.states["of_result"], run.xcom("released")) == ("success", [["A"], ["C"]])


if in_dag_file():
    with DAG("a_skipped_item_skips_no_task_that_takes_only_records"):
        output = task(outcome, task_id="work").iterate(x=["a", "skip"])
        task(lambda found: len(found), task_id="plain")(records(output))
        task(lambda found: found.state, task_id="iterating").iterate(found=records(output))
        task(lambda found, values: 0, task_id="both")(records(output), output)


def test_a_skipped_item_skips_no_task_that_takes_only_records(run):
    assert run.states == {"work": "success", "plain": "success", "iterating": "success", "both": "skipped"}


if in_dag_file():
    with DAG("bad_keys_and_inputs_are_named_and_lose_nothing"):
        policy = ItemPolicy(key="{row[id]}", tolerated_failures=9)
        task(lambda row: 0, task_id="twice", item_policy=policy).iterate(row=[{"id": 1}, {"id": 2}, {"id": 1}])
        shares = task(lambda row: 0, task_id="across", item_policy=policy).spread(across=2)
        shares.iterate(row=[{"id": 1}, {"id": 1}])

        @task(item_policy=policy, task_concurrency=1)
        def picky(row):
            mask_secret("hunter2-secret")
            raise ValueError(f"refused {row['id']}")

        rows = [
            {"name": "no id"},
            {"id": "large", "text": "x" * 100_000},
            {"id": "lock", "lock": threading.Lock()},
            {"id": "hunter2-secret", "password": "swordfish", "day": datetime.date(2026, 1, 2)},
        ]

        @task
        def described(found):
            return [[each.key, each.error, repr(each.input)] for each in found]

        described(records(picky.iterate(row=rows)))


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


if in_dag_file():
    with DAG("each_instance_of_a_mapped_group_has_its_own_records") as dag:

        @task_group
        def group(letters):
            found = records(task(outcome, task_id="work").iterate(x=letters))
            show.override(task_id="inside")(found, "value")

        group.expand(letters=[["a"], ["b", "c"]])
        show.override(task_id="outside")(records(dag.get_task("group.work")), "value")


def test_each_instance_of_a_mapped_group_has_its_own_records(run):
    assert [run.xcom(f"group.inside[{number}]") for number in (0, 1)] == [[["A"]], [["B"], ["C"]]]
    assert run.xcom("outside") == [["A"], ["B"], ["C"]]


if in_dag_file():
    with DAG("records_are_passed_on"):
        output = task(outcome, task_id="work", item_policy=ItemPolicy(key="k{x}", tolerated_failures=1)).iterate(
            x=["bad", "a"]
        )
        show.override(task_id="of_records")(task(lambda found: found, task_id="pass_records")(records(output)), "key")
        passed = task(lambda result: result, task_id="pass_result")(output)
        task(lambda result: [[each.key, each.input] for each in result.records()], task_id="of_result")(passed)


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
