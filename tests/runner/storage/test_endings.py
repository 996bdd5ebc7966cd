DAGS = "dags/endings.py"


def test_a_skipped_task_removes_its_checkpoint(run, state_keys):
    assert run.states == {"work": "skipped", "emptied": "skipped"}
    assert not [key for key in state_keys(run) if "checkpoint" in key]


def test_a_full_temporary_folder_fails_the_task_with_the_way_out(run):
    assert run.states == {"work": "failed"}
    assert "results can't be kept in the temporary folder" in run.log("work")
    assert "set TMPDIR on the worker" in run.log("work")
