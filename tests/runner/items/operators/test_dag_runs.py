import asyncio
from types import SimpleNamespace

from taskiter_runner.sdk import dag_runs


def test_many_items_start_their_runs_a_few_at_a_time(monkeypatch):
    in_flight, crowds = [], []

    async def send(message):
        in_flight.append(message)
        await asyncio.sleep(0)
        crowds.append(len(in_flight))
        in_flight.pop()
        return SimpleNamespace(count=0)

    async def start_all():
        options = {"logical_date": None, "run_after": None, "conf": None, "reset_dag_run": False, "note": None}
        requests = [SimpleNamespace(trigger_dag_id="d", dag_run_id=f"run {n}", **options) for n in range(50)]
        return await asyncio.gather(*map(dag_runs.start_run, requests))

    monkeypatch.setattr(dag_runs, "_send", send)
    for _ in range(2):  # Under dag.test(), each task has a loop of its own.
        assert asyncio.run(start_all()) == [True] * 50
    assert max(crowds) == dag_runs.MOST_AT_ONCE
