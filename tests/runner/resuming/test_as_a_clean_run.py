import sqlite3
from contextlib import closing

DAGS = ["dags/diary.py", "dags/as_a_clean_run.py"]


def test_an_item_keeps_its_own_remote_job(run, values):
    assert values(run, "plain") == ["south 2", "east 1", "north 2"]
    assert values(run, "keyed") == ["south 2", "east 1", "north 1"]


def test_an_outbox_loses_no_item(run):
    assert run.xcom("read") == ["c", "a", "b", "d"]
    assert (run.states["plain"], run.tries["plain"]) == ("failed", 2)
    assert "ItemPolicy(key=...)" in run.xcom("read_records")["error"]


def test_a_resource_that_commits_in_its_teardown_loses_no_row(run):
    def rows(name):
        with closing(sqlite3.connect(run.stack.home / "diary" / f"{name}.db")) as db:
            return [n for (n,) in db.execute("SELECT n FROM rows ORDER BY n")]

    assert {name: (state, rows(name)) for name, state in run.states.items()} == dict.fromkeys(
        run.states, ("success", [0, 1, 2])
    )
    assert "a resource's teardown failed or was skipped" in run.log("killed", 2)
    assert all("2 kept" in run.log(name, 2) for name in ("stopped", "commits_itself"))


def test_a_kept_item_gets_the_callback_that_it_missed(run, values, diary):
    assert values(run) == [1, 1, 1]
    assert diary("called back") == ["0 1 a", "1 2 b", "2 2 c"]


def test_a_failed_lookup_replaces_no_success(run, values):
    assert values(run) == [1, 2, 2]
    assert "the secrets backend is down" in run.log("work", 2) and run.tries["work"] == 3


def test_nor_does_it_beside_a_resource(run, values):
    assert values(run) == [1, 2, 2] and run.tries["work"] == 3


def test_an_error_of_no_item_is_in_the_records(run, command):
    error = "ConnectionError: page 2 is gone. The source pages failed after 1 value"
    assert run.xcom("read_records") == {"states": [[0, "success"]], "error": error}
    assert error in command("report", run, "work") and f'"error":"{error}"' in command("report", run, "work", "--json")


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
