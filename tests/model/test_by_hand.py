"""Dags and events that no generated history has, on the same stand-ins."""

import csv
import gzip
import sqlite3
from contextlib import closing
from dataclasses import make_dataclass
from types import SimpleNamespace

import pytest
from airflow.sdk import task
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy, resource, source

from .play import stage
from .server import HAS_ATTEMPTS
from .tries import KILLED, Tries, die
from .worker import current_process


@pytest.fixture(scope="module", autouse=True)
def _stage():
    with stage():
        yield


@pytest.fixture
def tries():
    return Tries()


def iterated(function, policy=None, **options):
    return task(function, task_id="work", retries=3, task_concurrency=1, item_policy=policy or ItemPolicy(), **options)


@pytest.mark.skipif(HAS_ATTEMPTS, reason="Airflow 3.4 starts a new round of tries")
@pytest.mark.parametrize("is_upstream_cleared", [True, False])
def test_a_clear_while_the_worker_is_lost_counts_though_it_looks_like_a_retry(tries, is_upstream_cleared):
    loaded = []

    def load(row, task_state_store):
        if task_state_store.get("job") is None:
            task_state_store.set("job", row)
            loaded.append(row)
        if (row, tries.number) == ("c", 1):
            die()

    def define():
        return iterated(load).iterate(row=["a", "b", "c", "d"])

    tries.run(define, KILLED)
    loaded.clear()
    tries.server.clear([tries.upstream] * is_upstream_cleared, keep_state=True)
    if is_upstream_cleared:
        tries.run_upstream()
    assert tries.run(define).state == "success"
    assert loaded == (["a", "b", "c", "d"] if is_upstream_cleared else ["d"])


def test_a_kept_batch_gets_the_callback_that_it_missed(tries):
    calls, called_back = [], []

    def load(row):
        calls.append(row)

    def note(context):
        if tries.number == 1:
            die()
        with current_process().alive():
            called_back.append(context["task"].op_kwargs["row"])

    def define():
        return iterated(load, ItemPolicy(batch_size=2), on_success_callback=note).iterate(row=[1, 2, 3, 4])

    tries.run(define, KILLED)
    assert tries.run(define).state == "success"
    assert sorted(called_back) == calls == [[1, 2], [3, 4]]


def test_another_resource_runs_every_item(tries):
    written = {}

    @resource
    def staging():
        yield "staging"

    @resource
    def production():
        yield "production"

    def load(row, database):
        assert (row, tries.number) != ("b", 1)
        written[row] = database

    tries.run(lambda: iterated(load).partial(database=staging()).iterate(row=["a", "b"]))
    tries.run(lambda: iterated(load).partial(database=production()).iterate(row=["a", "b"]))
    assert written == {"a": "production", "b": "production"}


def test_a_skipped_value_that_stays_does_not_show_that_the_others_were_changed(tries):
    inbox = ["README", "a", "b"]

    @source
    def files():
        yield from list(inbox)

    def move(name):
        if name == "README":
            raise AirflowSkipException
        assert (name, tries.number) != ("b", 1)
        inbox.remove(name)

    tries.run(define := lambda: iterated(move).iterate(name=files()))
    inbox.append("c")
    assert "ItemPolicy(key=" in str(tries.run(define).error)


def test_a_source_that_rolls_back_the_items_connection_loses_no_row(tries, tmp_path):
    @resource
    def connection():
        with closing(sqlite3.connect(tmp_path / "db", check_same_thread=False)) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS loaded (row)")
            yield db

    @source
    def rows(db):
        with db:
            yield from "ab"
            if tries.number == 1:
                for _ in range(5):
                    current_process().be_slow()
                raise ConnectionError
            yield "c"

    def load(row, db):
        db.execute("INSERT INTO loaded VALUES (?)", [row])

    tries.run(define := lambda: iterated(load).partial(db=connection()).iterate(row=rows(connection())))
    assert tries.run(define).state == "success"
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        assert {row for (row,) in db.execute("SELECT row FROM loaded")} == {"a", "b", "c"}


class File:
    def write(self, text):
        pass

    def flush(self):
        pass


HOLDERS = {
    "asyncpg": SimpleNamespace(is_in_transaction=lambda: True),
    "csv": csv.writer(File()),
    "csv with names": csv.DictWriter(File(), ["row"]),
    "namespace": SimpleNamespace(file=File()),
    "dataclass": make_dataclass("Files", ["file"], slots=True)(File()),
}


@pytest.mark.parametrize("kind", HOLDERS)
def test_work_held_without_a_commit_method_runs_again_after_a_kill(tries, kind):
    ran = []

    @resource
    def holder(name):
        yield HOLDERS[name]

    def load(row, out):
        ran.append(row)
        if (row, tries.number) == ("c", 1):
            die()

    tries.run(define := lambda: iterated(load).partial(out=holder(kind)).iterate(row=["a", "b", "c"]), KILLED)
    assert tries.run(define).state == "success"
    assert ran == ["a", "b", "c"] * 2


@pytest.mark.parametrize(("opener", "per"), [(open, "task"), (gzip.open, "thread")])
def test_a_set_up_that_empties_the_output_has_every_item_run_again(tries, tmp_path, opener, per):
    @resource(per=per)
    def output():
        with opener(tmp_path / "out", "wt") as file:
            yield file

    def write(row, file):
        assert (row, tries.number) != ("b", 1)
        file.write(row)

    tries.run(define := lambda: iterated(write).partial(file=output()).iterate(row=["a", "b", "c"]))
    assert f"emptied {tmp_path / 'out'}" in str(tries.run(define).error)
    assert tries.run(define).state == "success"
    with opener(tmp_path / "out", "rt") as file:
        assert file.read() == "abc"


@pytest.mark.parametrize(("mode", "buffered"), [("a", None), ("w", False)])
def test_a_set_up_that_empties_no_output_resumes(tries, tmp_path, mode, buffered):
    ran = []

    @resource(buffered=buffered)
    def output():
        (tmp_path / "config").write_text("short" if (tmp_path / "out").exists() else "a longer one")
        with open(tmp_path / "out", mode) as file:
            yield file

    def write(row, file):
        ran.append(row)
        assert (row, tries.number) != ("b", 1)
        file.write(row)

    tries.run(define := lambda: iterated(write).partial(file=output()).iterate(row=["a", "b"]))
    assert (tries.run(define).state, ran) == ("success", ["a", "b", "b"])


def test_no_tolerance_hides_consumed_items_whose_output_was_emptied(tries, tmp_path):
    outbox = ["a", "b", "c"]

    @source
    def unsent():
        yield from list(outbox)

    @resource
    def output():
        with open(tmp_path / "out", "w") as file:
            yield file

    def send(row, file):
        assert row == "a" or tries.number > 1
        file.write(row)
        outbox.remove(row)

    def define():
        policy = ItemPolicy(key="{row}", tolerated_failures=1)
        return iterated(send, policy).partial(file=output()).iterate(row=unsent())

    errors = [str(tries.run(define).error) for _ in range(3)]
    assert "no longer gives it" in errors[2]


def roll_back(db):
    try:
        db.execute("INSERT INTO loaded VALUES ('a')")
    except sqlite3.IntegrityError:
        db.rollback()


def leave_a_block(db):
    with pytest.raises(sqlite3.IntegrityError), db:
        db.execute("INSERT INTO loaded VALUES ('a')")


def commit_after_an_error(db):
    with db, pytest.raises(sqlite3.IntegrityError):
        db.execute("INSERT INTO loaded VALUES ('a')")


@pytest.mark.parametrize("per", ["task", "thread"])
@pytest.mark.parametrize(
    ("end", "is_lost"),
    [
        (roll_back, True),
        (leave_a_block, True),
        (lambda db: db.cursor().execute("ROLLBACK"), True),
        (commit_after_an_error, False),
        (lambda db: db.commit(), False),
        (lambda db: db.execute("COMMIT"), False),
    ],
)
def test_a_rollback_of_a_connection_written_in_c_is_told_from_a_commit(tries, tmp_path, end, is_lost, per):
    @resource(per=per)
    def connection():
        with closing(sqlite3.connect(tmp_path / "db", check_same_thread=False)) as db, db:
            db.execute("CREATE TABLE IF NOT EXISTS loaded (row UNIQUE)")
            yield db

    def load(row, db):
        if (row, tries.number) == ("b", 1):
            end(db)
        db.execute("INSERT OR IGNORE INTO loaded VALUES (?)", [row])

    first = tries.run(define := lambda: iterated(load).partial(db=connection()).iterate(row=["a", "b", "c"]))
    assert ("rolled back" in str(first.error)) == is_lost
    assert (tries.run(define) if is_lost else first).state == "success"
    with closing(sqlite3.connect(tmp_path / "db")) as db:
        assert {row for (row,) in db.execute("SELECT row FROM loaded")} == {"a", "b", "c"}


@pytest.mark.parametrize("keep_inputs", ["failed", "none"])
def test_the_consumed_siblings_of_a_failed_item_never_become_failures(tries, keep_inputs):
    outbox, sent = ["a", "b", "c", "d"], []

    @source
    def unsent():
        yield from list(outbox)

    def send(row, ti):
        ti.xcom_push("sent", row)
        done = [each for each in row if each == "a" or tries.number > 1]
        outbox[:] = [each for each in outbox if each not in done]
        sent.extend(done * (tries.number > 1))
        return [each if each in done else ValueError() for each in row]

    policy = ItemPolicy(key="{row}", batch_size=2, tolerated_failures=1, keep_inputs=keep_inputs)
    tries.run(define := lambda: iterated(send, policy).iterate(row=unsent()))
    second = tries.run(define)
    if keep_inputs == "none":
        assert "had finished, and has to run again" in str(second.error)
    else:
        assert (second.state, sorted(sent)) == ("success", ["a", "b", "c", "d"])


@pytest.mark.parametrize("drains", [False, True])
def test_a_key_may_be_added_to_a_source_that_is_half_done(tries, drains):
    ran = []

    @source
    def rows():
        yield from "b" if drains and tries.number == 3 else "abc"

    def load(row):
        ran.append(row)
        assert row != "b" or tries.number == 3

    for key in (None, "{row}", "{row}"):
        last = tries.run(lambda key=key: iterated(load, ItemPolicy(key=key)).iterate(row=rows()))
    assert (last.state, ran) == ("success", ["a", "b", "c", "b", "b"])


def test_a_kill_at_the_first_item_of_a_source_that_drains_fails_the_retry(tries):
    unsent = ["a", "b", "c"]

    @source
    def outbox():
        yield from list(unsent)

    def send(row):
        with current_process().alive():
            unsent.remove(row)
        if tries.number == 1:
            current_process().kill()

    def define():
        return iterated(send, ItemPolicy(key="{row}")).iterate(row=outbox())

    tries.run(define, KILLED)
    assert "was cut off while it read its source" in str(tries.run(define).error)
