import json

import msgspec
import pytest

from taskiter_runner.cli import main
from taskiter_runner.storage.results.format import Handle
from taskiter_runner.storage.results.reader import PartReader


@pytest.fixture
def values():
    """``values(run, task)`` is a result that is small enough to be inside its handle."""

    def values(run, task="work", key="return_value"):
        links = msgspec.convert(run.xcom(task, key), Handle).values
        return [json.loads(text) for _, text in PartReader(links, None, "values").texts()]

    return values


@pytest.fixture
def command(stack, monkeypatch, capsys):
    def command(name, run, *arguments):
        monkeypatch.setenv("AIRFLOW_CLI_TOKEN", stack.login("admin"))
        main([name, run.dag_id, run.run_id, *arguments, "--url", stack.url])
        return capsys.readouterr().out

    return command


@pytest.fixture
def diary(stack):
    def lines(name):
        path = stack.home / "diary" / name
        return path.read_text().splitlines() if path.exists() else []

    return lines


@pytest.fixture
def stored(stack):
    """``stored(run)`` is the run's checkpoints in the metadata database, by key."""
    statement = "SELECT key, value FROM task_state_store WHERE run_id = :run_id AND key LIKE 'taskiter.checkpoint%'"
    return lambda run: dict(map(tuple, stack.sql(statement, run_id=run.run_id)))


@pytest.fixture
def keeping_state(stack):
    """The options with which a task clear keeps the task state. None are needed, or known, before Airflow 3.4."""
    from airflow import __version__

    return {} if __version__.startswith("3.3") else {"keep_task_state": True}
