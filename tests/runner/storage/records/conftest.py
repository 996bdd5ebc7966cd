import json

import pytest

from taskiter_runner.cli import main


@pytest.fixture
def rerun(stack, monkeypatch, capsys):
    """``rerun(run, task, *options)`` is the command's exit code and all that it printed."""

    def rerun(run, task, *options, user="admin"):
        monkeypatch.setenv("AIRFLOW_CLI_TOKEN", stack.login(user))
        code = main(["rerun", run.dag_id, run.run_id, task, "--url", stack.url, *options])
        return code, "".join(capsys.readouterr())

    return rerun


@pytest.fixture
def calls(stack):
    """``calls(run)`` lists the items that have begun since it was last asked, sorted."""

    def calls(run):
        if not (path := stack.home / f"calls-{run.dag_id}").exists():
            return []
        lines = path.read_text().splitlines()
        path.unlink()
        return sorted(map(json.loads, lines))

    return calls


@pytest.fixture
def leftovers(stack):
    """The keys in a run's task state store, but for what is kept of its earlier tries."""
    statement = "SELECT stored.key FROM task_state_store AS stored WHERE run_id = :run_id"
    kept = "taskiter.try", "taskiter.live-try", "taskiter.ended"
    return lambda run: [key for (key,) in stack.sql(statement, run_id=run.run_id) if not key.startswith(kept)]


@pytest.fixture
def steer(dags):
    def steer(dag_id, **plan):
        (dags.home / "plan").write_text(json.dumps({"items": list(range(10)), **plan}))
        (dags.home / "plan").rename(dags.home / f"plan-{dag_id}")

    return steer
