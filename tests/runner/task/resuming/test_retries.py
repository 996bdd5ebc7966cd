import pytest

from taskiter_conformance.stack import in_dag_file

DAGS = "dags/diary.py"


if in_dag_file():
    # Each item returns the number of the try that ran it.

    import threading

    import diary
    from airflow.sdk import dag, task
    from airflow.sdk.exceptions import AirflowSkipException

    from taskiter_runner import ItemPolicy

    @dag
    def a_retry_runs_only_the_items_that_did_not_succeed_or_skip():
        @task(retries=2)
        def work(x, ti):
            diary.write("retry", f"{ti.try_number}:{x}")
            ti.xcom_push("pushed", [x, ti.try_number])
            if x == "skips":
                raise AirflowSkipException
            if ti.try_number <= {"fails": 1, "fails twice": 2}.get(x, 0):
                raise ValueError
            return ti.try_number

        work.iterate(x=["fine", "fails twice", "skips", "fails", "fine"])

    a_retry_runs_only_the_items_that_did_not_succeed_or_skip()


def test_a_retry_runs_only_the_items_that_did_not_succeed_or_skip(run, values, diary, stored):
    assert sorted(diary("retry"))[5:] == ["2:fails", "2:fails twice", "3:fails twice"]
    assert values(run) == [1, 3, 2, 1]
    assert values(run, key="pushed") == [["fine", 1], ["fails twice", 3], ["skips", 1], ["fails", 2], ["fine", 1]]
    assert "4 outcomes stored by earlier tries" in run.log("work", 3)
    assert "code has changed" not in run.log("work")
    assert not stored(run)


if in_dag_file():

    def last_fails_once(x, ti, shared=None):
        if x == "last" and ti.try_number == 1:
            diary.write(ti.task_id)
            raise ValueError
        return ti.try_number

    def mended(x, ti):
        return -ti.try_number

    @dag(default_args={"retries": 1})
    def changes():
        """Each task is defined another way once it has failed."""

        def work(name, first, second):
            options = {"function": last_fails_once, "x": [1, 2], **(second if diary.lines(name) else first)}
            function, items, partial = options.pop("function"), options.pop("x"), options.pop("partial", {})
            task(task_id=name, **options)(function).partial(**partial).iterate(x=[*items, "last"])

        work("item", {}, {"x": ["1", 2]})
        work("partial", {"partial": {"shared": {1: "a"}}}, {"partial": {"shared": {"1": "a"}}})
        work("params", {"params": {"limit": 1}}, {"params": {"limit": 2}})
        work("revision", {}, {"item_policy": ItemPolicy(revision=2)})
        work("code", {}, {"function": mended, "task_concurrency": 7, "item_policy": ItemPolicy(timeout=600)})
        work("rendering", *[{"partial": {"shared": "{{ ti.try_number if ti.index else 0 }}"}}] * 2)
        work("no_fingerprint", *[{"x": [threading.Lock(), 2]}] * 2)

    changes()


@pytest.mark.parametrize("changed", ["partial", "params", "revision"])
def test_a_change_to_what_all_items_share_runs_them_all(runs, values, changed):
    assert values(runs("changes"), changed) == [2, 2, 2]


def test_a_changed_item_runs_again_alone(runs, values):
    assert values(runs("changes"), "item") == [2, 1, 2]


def test_an_item_whose_template_renders_differently_runs_again(runs, values):
    assert values(runs("changes"), "rendering") == [1, 2, 2]


def test_an_item_without_a_fingerprint_runs_again(runs, values):
    assert values(runs("changes"), "no_fingerprint") == [2, 1, 2]
    assert "can't be fingerprinted" in runs("changes").log("no_fingerprint")


def test_changed_code_and_options_keep_the_results_with_a_warning(runs, values):
    assert values(runs("changes"), "code") == [1, 1, -2]
    assert "ItemPolicy(revision=...)" in runs("changes").log("code", 2)
