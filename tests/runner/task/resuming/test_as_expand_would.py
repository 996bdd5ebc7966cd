from taskiter_conformance.stack import in_dag_file

DAGS = "dags/diary.py"


if in_dag_file():
    import bz2
    import gzip
    import sqlite3
    import threading

    import diary
    import numpy as np
    from airflow.sdk import DAG, task
    from airflow.sdk.exceptions import AirflowSkipException

    from taskiter_runner import ItemPolicy, resource, source

    RETRY = {"retries": 1, "task_concurrency": 1}

    def opener(name):
        """As if the Dag file were edited when something is written under that name."""
        return bz2.open if diary.lines(name) else gzip.open

    def pack(n, opener, beside=None, ti=None):
        if n == 2 and ti.try_number == 1:
            diary.write(ti.task_id)
            raise ConnectionError
        return f"{opener.__module__} {ti.try_number}"

    def counter():
        lock, calls = threading.Lock(), []

        def count():
            with lock:
                calls.append(1)

        return count

    with DAG("a_callable_counts_by_its_name_and_data"):

        @resource
        def opened(opener):
            yield opener

        @source
        def rows():
            db = sqlite3.connect(":memory:")
            db.row_factory = sqlite3.Row
            yield from db.execute("SELECT 0 AS n UNION ALL SELECT 1 UNION ALL SELECT 2")

        @task(**RETRY)
        def unchanged(row, count, day, ti=None):
            count()
            return pack(row["n"], gzip.open, ti=ti)

        task(pack, task_id="partial", **RETRY).partial(opener=opener("partial")).iterate(n=[1, 2])
        task(pack, task_id="of_resource", **RETRY).partial(opener=opened(opener("of_resource"))).iterate(n=[1, 2])
        unchanged.partial(count=counter(), day="{{ ti.index }}").iterate(row=rows())


def test_a_callable_counts_by_its_name_and_data(run, values):
    assert values(run, "partial") == values(run, "of_resource") == ["bz2 2", "bz2 2"]
    assert "the argument 'opener' changed" in run.log("partial", 2)
    assert values(run, "unchanged") == ["gzip 1", "gzip 1", "gzip 2"]


if in_dag_file():
    with DAG("shares_with_different_arguments_are_not_joined"):

        @task(retries=1)
        def work(n, opener, lock, ti=None):
            if n == 1:
                diary.write("first share")
            diary.wait_for("first share", 1)
            return pack(n, opener, ti=ti)

        work.partial(opener=opener("work__shares"), lock=threading.Lock()).spread(across=2).iterate(n=[1, 2])
        opaque = task(pack, task_id="opaque").partial(opener=gzip.open, beside=sqlite3.connect(":memory:"))
        opaque.spread(across=1).iterate(n=[1])


def test_shares_with_different_arguments_are_not_joined(run):
    assert run.states["work"] == "failed"
    assert "different values of the argument 'opener'. Clear work__shares[0] with downstream" in run.log("work")
    assert "the argument 'beside' can't be fingerprinted" in run.log("opaque__shares[0]")
    assert run.clear("work__shares[0]", include_downstream=True).wait().states["work"] == "success"


if in_dag_file():
    with DAG("fail_fast_and_batches"):

        @source
        def users():
            yield from range(5000)

        @task(task_concurrency=4, item_policy=ItemPolicy(fail_fast=True, tolerated_failures="1%"))
        def call(user):
            diary.write("calls")
            raise PermissionError

        @task(item_policy=ItemPolicy(batch_size=2))
        def score(n):
            return np.array([(each, 10 * each) for each in n], dtype=[("n", int), ("score", int)])

        @task(do_xcom_push=False, item_policy=ItemPolicy(batch_size=3))
        def insert(row):
            return []

        call.iterate(user=users())
        score.iterate(n=[1, 2]) >> insert.iterate(row=[1, 2, 3])


def test_fail_fast_and_batches(run, diary, values):
    assert run.states == {"call": "failed", "score": "success", "insert": "success"}
    assert 500 <= len(diary("calls")) < 510
    assert values(run, "score") == [{"n": 1, "score": 10}, {"n": 2, "score": 20}]


if in_dag_file():
    with DAG("a_teardown_runs_if_any_item_of_its_setup_succeeded"):

        def create(name, ti=None):
            if name == "skip":
                raise AirflowSkipException
            assert name != "bad"
            ti.xcom_push("id", name.upper())
            return name

        def delete(made, ids):
            return [*made, *ids]

        for name, items in {
            "some": ["a", "bad"],
            "shares": ["a", "bad", "c"],
            "none": ["bad"],
            "skips": ["skip"],
        }.items():
            setup = task(create, task_id=name)
            made = (setup.spread(across=2) if name == "shares" else setup).iterate(name=items)
            deleting = task(delete, task_id=f"after_{name}", on_failure_callback=lambda _: diary.write("alarm"))
            deleting(made, made["id"]).as_teardown(setups=made)
            if name == "some":
                task(lambda name: name, task_id="each").iterate(name=made).as_teardown(setups=made)


def test_a_teardown_runs_if_any_item_of_its_setup_succeeded(run, diary, values):
    assert (run.xcom("after_some"), run.xcom("after_shares")) == (["a", "A"], ["a", "c", "A", "C"])
    assert [run.states[name] for name in ("after_none", "after_skips")] == ["failed", "skipped"]
    assert values(run, "each") == ["a"]
    assert "nothing of its setup succeeded" in run.log("after_none") and not diary("alarm")


if in_dag_file():
    with DAG("multiple_outputs_may_have_any_number_of_keys"):

        @task
        def count_words(page, ti=None) -> dict:
            return {"try": ti.try_number} | {f"word{page}-{n}": n for n in range(1 if page == 0 else 150)}

        @task
        def read(words, name, ti=None):
            by_index = ti.xcom_pull(name, key="word2-7", map_indexes=2)
            return [list(words), list(ti.xcom_pull(name, key="try")), by_index, ti.xcom_pull(name, key="absent")]

        for counted in (count_words, count_words.override(task_id="in_shares").spread(across=3)):
            words = counted.iterate(page=range(3))
            read.override(task_id=f"read_{words.operator.task_id}")(words["word1-149"], words.operator.task_id)


def test_multiple_outputs_may_have_any_number_of_keys(run, command):
    assert run.xcom("read_count_words") == run.xcom("read_in_shares") == [[149], [1, 1, 1], 7, None]
    assert run.requests("count_words").total() < 50
    command("rerun", run, "count_words", "--index", "0")
    assert run.wait().xcom("read_count_words") == [[149], [2, 1, 1], 7, None]
