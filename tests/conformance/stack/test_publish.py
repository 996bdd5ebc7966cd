import json

import pytest

from taskiter_conformance.stack import DagImportError, Stack


def dag_file(dag_id, task_id="'first'", header=""):
    return f"""{header}
from airflow.sdk import DAG, BaseOperator
with DAG({dag_id!r}):
    BaseOperator(task_id={task_id})
"""


def stored_tasks(stack, dag_id):
    [*_, (data,)] = stack.sql("SELECT data FROM serialized_dag WHERE dag_id = :id ORDER BY created_at", id=dag_id)
    data = json.loads(data) if isinstance(data, str) else data
    return [task["__var"]["task_id"] for task in data["dag"]["tasks"]]


def live_dags(stack):
    return {dag_id for (dag_id,) in stack.sql("SELECT dag_id FROM dag WHERE NOT is_stale")}


@pytest.mark.e2e
def test_a_change_that_airflow_puts_off_storing_is_waited_for():
    with Stack(components=["dag-processor"], config={"core.min_serialized_dag_update_interval": 4}) as stack:
        stack.publish({"race.py": dag_file("race", "'old'")})
        stack.publish({"race.py": dag_file("race", "'new'")})
        assert stored_tasks(stack, "race") == ["new"]
        parses = [json.loads(line)["hashes"] for line in (stack.notes / "parses").read_text().splitlines()]
        assert parses.count(parses[-1]) > 1, "Airflow stored the change at its first parse, so there was no race"


def test_a_changed_dag_runs_as_its_new_version(stack):
    source = "from airflow.sdk import dag, task\n@dag\ndef edited():\n    task(lambda: 1, task_id='{}')()\nedited()"
    for task_id in ("old", "new"):
        assert stack.publish({"edited.py": source.format(task_id)}) == {"edited.py": ["edited"]}
        assert stack.trigger("edited").wait().states == {task_id: "success"}


def test_unchanged_files_are_not_touched_or_waited_for(stack):
    files = {"kept.py": dag_file("kept"), "moved.py": dag_file("moved")}
    stack.publish(files)

    def traces():
        parsed = stack.sql("SELECT last_parsed_time FROM dag WHERE dag_id = 'kept'")
        return (stack.home / "dags/kept.py").stat().st_mtime_ns, parsed

    before = traces()
    stack.publish(files, timeout=0)
    stack.add({"moved.py": dag_file("moved", "'second'")})
    assert traces() == before


def test_an_edit_that_changes_nothing_serialized_returns(stack):
    stack.publish({"same.py": dag_file("same")})
    before = stack.sql("SELECT dag_hash FROM serialized_dag WHERE dag_id = 'same'")
    assert stack.publish({"same.py": dag_file("same") + "# A remark.\n"}, timeout=60) == {"same.py": ["same"]}
    assert stack.sql("SELECT dag_hash FROM serialized_dag WHERE dag_id = 'same'") == before


def test_removed_files_and_dags_are_gone(stack):
    stack.publish({"a.py": dag_file("one") + dag_file("two"), "b.py": dag_file("three")})
    assert live_dags(stack) == {"one", "two", "three"}
    stack.publish({"a.py": dag_file("one")})
    assert live_dags(stack) == {"one"}
    assert not (stack.home / "dags/b.py").exists()


def test_a_changed_helper_changes_the_dags_that_import_it(stack):
    user = dag_file("user", "NAME", header="from lib.names import NAME")
    for name in ("aaa", "bbb"):
        stack.publish({"user.py": user, "lib/names.py": f"NAME = {name!r}"})
        assert stored_tasks(stack, "user") == [name]


def test_a_file_that_fails_to_import_is_reported_until_it_is_fixed(stack):
    files = {"good.py": dag_file("good"), "broken.py": dag_file("broken", "1 / 0")}
    for _ in range(2):
        with pytest.raises(DagImportError, match=r"(?s)broken\.py.*ZeroDivisionError"):
            stack.publish(files)
    assert live_dags(stack) == {"good"}
    stack.add({"broken.py": dag_file("broken")})
    assert live_dags(stack) == {"good", "broken"}


def test_a_file_outside_the_folder_is_refused(stack):
    with pytest.raises(ValueError, match="inside the Dag folder"):
        stack.publish({"../airflow.cfg": ""})
