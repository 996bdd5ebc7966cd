import sqlite3
from contextlib import closing

from taskiter_conformance.stack import in_dag_file

DAGS = "dags/diary.py"


if in_dag_file():
    # Ordinary jobs that are interrupted, and have to end as if they had not been.

    import os
    import signal
    import sqlite3
    import time
    from contextlib import closing

    import diary
    from airflow.sdk import dag, task
    from airflow.sdk.log import mask_secret

    from taskiter_runner import ItemPolicy, records, resource, source
    from taskiter_runner.sdk.state import CheckpointStorage
    from taskiter_runner.storage.checkpoints.header import read_header
    from taskiter_runner.storage.checkpoints.stream import StreamReader

    RETRIED = {"retries": 1, "task_concurrency": 1}

    @task
    def read(values):
        return list(values)

    @task(trigger_rule="all_done")
    def read_records(found):
        return {"states": [[each.key, each.state] for each in found], "error": found.error}

    def stored(item_state, count):
        """Wait until the checkpoint has so many rows."""
        while rows_in(CheckpointStorage(None, item_state._store)) < count:
            time.sleep(0.05)

    def rows_in(storage):
        header = read_header(storage, 1)
        readers = [StreamReader(storage, each, print) for each in (header.streams if header else ())]
        return sum(segment.counts[0] for reader in readers for segment in reader.segments(lambda: None))

    @dag(tags=["steered"])
    def truncate_then_load():
        @task
        def truncate(ti):
            time.sleep(0.2 * (ti.try_number - 1))  # SQLite keeps a duration only to the millisecond.
            diary.path("table").write_text("")

        @task(task_concurrency=1)
        def load(row, ti):
            assert row != "c" or ti.try_number > 2
            diary.write("table", row)

        truncate() >> load.iterate(row=["a", "b", "c"])

    truncate_then_load()

    @dag(tags=["steered"])
    def upstream_reruns_an_item():
        @task
        def first(x):
            return x

        @task
        def second(x, ti):
            assert x != 2 or ti.try_number > 2
            return ti.try_number

        second.iterate(x=first.iterate(x=[0, 1, 2]))

    upstream_reruns_an_item()

    @dag
    def an_item_keeps_its_own_remote_job():
        @source
        def regions(ti):
            yield from ["north", "east"] if ti.try_number == 1 else ["south", "east", "north"]

        def export(region, ti, task_state_store):
            if task_state_store.get("job") is None:
                task_state_store.set("job", f"{region} {ti.try_number}")
            assert ti.try_number == 2
            return task_state_store.get("job")

        for name, policy in {"plain": ItemPolicy(), "keyed": ItemPolicy(key="{region}", run_in="process")}.items():
            task(export, task_id=name, item_policy=policy, **RETRIED).iterate(region=regions())

    an_item_keeps_its_own_remote_job()


def test_an_item_keeps_its_own_remote_job(run, values):
    assert values(run, "plain") == ["south 2", "east 1", "north 2"]
    assert values(run, "keyed") == ["south 2", "east 1", "north 1"]


if in_dag_file():

    @dag
    def an_outbox_loses_no_item():
        @source
        def unsent(box):
            yield from [name for name in "abcd" if name not in diary.lines(box)]

        def send(name, box, ti):
            if name == "d" and ti.try_number == 1:
                diary.write(box, name)  # It has left the outbox, and still fails.
            assert name in "ab" or ti.try_number == 2
            diary.write(box, name)
            return name

        keyed = task(send, task_id="keyed", item_policy=ItemPolicy(key="{name}"), **RETRIED)
        read(keyed.partial(box="keyed").iterate(name=unsent("keyed")))
        plain = task(send, task_id="plain", retries=2).partial(box="plain").iterate(name=unsent("plain"))
        read_records(records(plain))

    an_outbox_loses_no_item()


def test_an_outbox_loses_no_item(run):
    assert run.xcom("read") == ["c", "a", "b", "d"]
    assert (run.states["plain"], run.tries["plain"]) == ("failed", 2)
    assert "ItemPolicy(key=...)" in run.xcom("read_records")["error"]


if in_dag_file():

    @dag
    def a_resource_that_commits_in_its_teardown_loses_no_row():
        @resource(per="thread")
        def database(name, ti):
            with closing(sqlite3.connect(diary.path(f"{name}.db"))) as db, db:
                db.execute("CREATE TABLE IF NOT EXISTS rows (n)")
                yield db
                assert name != "teardown_fails" or ti.try_number == 2

        def insert(n, db, ti, task_state_store):
            if n == 2 and ti.try_number == 1 and ti.task_id != "teardown_fails":
                stored(task_state_store, 2)
                os.kill(os.getpid(), signal.SIGTERM if ti.task_id == "stopped" else signal.SIGKILL)
                time.sleep(0.2)
                return
            db.execute("INSERT INTO rows VALUES (?)", [n])
            if ti.task_id == "commits_itself":
                db.commit()

        for name in ("teardown_fails", "killed", "stopped", "commits_itself"):
            task(insert, task_id=name, **RETRIED).partial(db=database(name)).iterate(n=[0, 1, 2])
        in_workers = task(
            insert, task_id="worker_dies", item_policy=ItemPolicy(run_in="process", tolerated_failures=1), **RETRIED
        )
        in_workers.partial(db=database("worker_dies")).iterate(n=[0, 1, 2])

    a_resource_that_commits_in_its_teardown_loses_no_row()


def test_a_resource_that_commits_in_its_teardown_loses_no_row(run):
    def rows(name):
        with closing(sqlite3.connect(run.stack.home / "diary" / f"{name}.db")) as db:
            return [n for (n,) in db.execute("SELECT n FROM rows ORDER BY n")]

    assert {name: (state, rows(name)) for name, state in run.states.items()} == dict.fromkeys(
        run.states, ("success", [0, 1, 2])
    )
    assert "a resource's teardown failed or was skipped" in run.log("killed", 2)
    assert all("2 kept" in run.log(name, 2) for name in ("stopped", "commits_itself"))


if in_dag_file():

    @dag
    def a_kept_item_gets_the_callback_that_it_missed():
        def note(context):
            ti = context["ti"]
            if ti.index == 1 and ti.try_number == 1:
                stored(context["task_state_store"], 4)
                os.kill(os.getpid(), signal.SIGKILL)
            diary.write(
                "called back", f"{ti.index} {ti.try_number} {ti.xcom_pull('work', key='own', map_indexes=ti.index)}"
            )

        @task(on_success_callback=note, **RETRIED)
        def work(x, ti):
            ti.xcom_push("own", x)
            return ti.try_number

        work.iterate(x=["a", "b", "c"])

    a_kept_item_gets_the_callback_that_it_missed()


def test_a_kept_item_gets_the_callback_that_it_missed(run, values, diary):
    assert values(run) == [1, 1, 1]
    assert diary("called back") == ["0 1 a", "1 2 b", "2 2 c"]


if in_dag_file():

    def lookup(ti):
        if ti.try_number == 2:
            raise ConnectionError("the secrets backend is down")
        return "host"

    @dag(user_defined_macros={"lookup": lookup})
    def a_failed_lookup_replaces_no_success():
        @task(retries=2, item_policy=ItemPolicy(tolerated_failures=1))
        def work(x, host, ti):
            assert x == 0 or ti.try_number > 1
            return ti.try_number

        work.partial(host="{{ lookup(ti) if ti.index == 0 else '' }}").iterate(x=[0, 1, 2])

    a_failed_lookup_replaces_no_success()


def test_a_failed_lookup_replaces_no_success(run, values):
    assert values(run) == [1, 2, 2]
    assert "the secrets backend is down" in run.log("work", 2) and run.tries["work"] == 3


if in_dag_file():

    @resource
    def session():
        yield "open"

    @dag(user_defined_macros={"lookup": lookup})
    def nor_does_it_beside_a_resource():
        @task(retries=2, item_policy=ItemPolicy(tolerated_failures=1))
        def work(x, host, session, ti):
            assert x == 0 or ti.try_number > 1
            return ti.try_number

        work.partial(host="{{ lookup(ti) if ti.index == 0 else '' }}", session=session()).iterate(x=[0, 1, 2])

    nor_does_it_beside_a_resource()


def test_nor_does_it_beside_a_resource(run, values):
    assert values(run) == [1, 2, 2] and run.tries["work"] == 3


if in_dag_file():

    @dag(tags=["steered"])
    def batch_pushes():
        @task(item_policy=ItemPolicy(batch_size=3))
        def insert(row, ti):
            ti.xcom_push("ids", row)
            return [ti.try_number] * len(row)

        @task
        def total(ti):
            return sorted(each for pushed in ti.xcom_pull("insert", key="ids") for each in pushed)

        insert.iterate(row=list(range(6))) >> total()

    batch_pushes()

    @dag
    def an_error_of_no_item_is_in_the_records():
        @source
        def pages():
            yield 1
            raise ConnectionError("page 2 is gone")

        @task
        def work(x):
            return x

        read_records(records(work.iterate(x=pages())))

    an_error_of_no_item_is_in_the_records()


def test_an_error_of_no_item_is_in_the_records(run, command):
    error = "ConnectionError: page 2 is gone. The source pages failed after 1 value"
    assert run.xcom("read_records") == {"states": [[0, "success"]], "error": error}
    assert error in command("report", run, "work") and f'"error":"{error}"' in command("report", run, "work", "--json")


if in_dag_file():

    @dag
    def no_secret_is_stored():
        secret = "".join(["made-up", '"', "passwört"])

        @source
        def links():
            yield from [f"sftp://me:{secret}@files.invalid/{name}" for name in ("lost", "early", "late")]

        def get(link, ti):
            if link.endswith("lost"):  # Before anything has told the task that it is a secret.
                raise ConnectionError(link)
            mask_secret(secret)
            assert link.endswith("early") or (ti.try_number == 2 and ti.task_id == "retried")
            return ti.try_number

        @task(trigger_rule="all_done")
        def describe(found):
            return [[each.key.partition("~")[0], each.value, each.input, each.input_is_masked] for each in found]

        policy = ItemPolicy(key="{link}", label="{link}", tolerated_failures=1)
        describe(records(task(get, task_id="retried", item_policy=policy, **RETRIED).iterate(link=links())))
        task(get, task_id="failed", item_policy=policy, task_concurrency=1).iterate(link=links())

    no_secret_is_stored()


def test_no_secret_is_stored(run, checkpoint_rows):
    lost, early, late = (f"sftp://me:***@files.invalid/{name}" for name in ("lost", "early", "late"))
    assert run.xcom("describe") == [[lost, None, {"link": lost}, True], [early, 1, None, False], [late, 2, None, False]]
    xcoms = [run.xcom(task, key) for task in ("retried", "failed") for key in run.xcom_keys(task)]
    state = run.stack.sql("SELECT value FROM task_state_store WHERE run_id = :run", run=run.run_id)
    for stored in map(str, (xcoms, [value for (value,) in state], checkpoint_rows(run))):
        assert "me:***@" in stored and "made-up" not in stored


def test_a_clear_keeps_outcomes_only_until_an_upstream_runs_again(dags, diary, keeping_state):
    run = dags.trigger("truncate_then_load").wait()
    assert "2 kept" in run.clear("load", **keeping_state).wait().log("load", 2)
    assert run.clear().wait().state == "success"
    assert diary("table") == ["a", "b", "c"]
    first = next(each["event"] for each in run.log_records("load", 3) if each.get("logger") == "taskiter")
    assert "the upstream task truncate has run again" in first
    assert "truncate" in run.xcom("load", "taskiter.report")["not_kept"]


def test_an_upstream_that_only_reran_chosen_items_has_not_run_again(dags, values, command):
    run = dags.trigger("upstream_reruns_an_item").wait()
    command("rerun", run, "first", "--index", "1")
    assert "2 kept" in run.wait().log("second", 2)
    assert values(run.clear().wait(), "second") == [3, 3, 3]


def test_what_a_batch_pushed_is_neither_lost_nor_doubled_by_a_rerun(dags, values, command):
    run = dags.trigger("batch_pushes").wait()
    for index, tries in (("0", [2, 2, 2, 1, 1, 1]), ("4", [2, 2, 2, 3, 3, 3])):
        command("rerun", run, "insert", "--index", index)
        assert (run.wait().xcom("total"), values(run, "insert")) == (list(range(6)), tries)
