"""A request for a rerun belongs to the clear that was made for it, whether the command or the tab asks."""

import asyncio
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

from taskiter_conformance.proxy import Fault, Proxy, Response
from taskiter_conformance.stack import in_dag_file
from taskiter_conformance.stack.processes import SCRIPTS, free_port
from taskiter_runner.report.rerun import asking
from taskiter_runner.report.rerun.plan import Choice, make_plan
from taskiter_runner.report.rest import Task, with_rest

DAGS = "dags/reruns.py"
SITE = Path(__file__).with_name("site")
ALL = list(range(10))


if in_dag_file():
    from airflow.sdk import DAG
    from reruns import define

    with DAG("overtaken", tags=["steered"]) as dag:
        define(dag, retries=1)


@pytest.fixture
def ended(dags, steer, calls):
    def ended(**plan):
        steer("overtaken", **plan)
        run = dags.trigger("overtaken").wait()
        calls(run)
        steer("overtaken")
        return run

    return ended


@contextmanager
def paused(run):
    run.stack.api("PATCH", f"/dags/{run.dag_id}", json={"is_paused": True})
    yield
    run.stack.api("PATCH", f"/dags/{run.dag_id}", json={"is_paused": False})


@contextmanager
def other_server(stack, **env):
    """A second API server on the same database."""
    url = f"http://127.0.0.1:{(port := free_port())}"
    env = {"AIRFLOW__API__PORT": str(port), "PYTHONPATH": str(SITE), **env}
    server = stack.spawn("other-server", sys.executable, "-P", SCRIPTS / "api_server.py", "api-server", env=env)

    def is_up():
        with suppress(httpx.TransportError):
            return httpx.get(f"{url}/api/v2/version", trust_env=False).is_success

    try:
        stack.wait_until(is_up, "the second API server")
        yield url
    finally:
        server.kill()


def in_the_tab(run, index, url=None):
    """Return the answer to the confirmation, or the refusal before it."""
    address = f"{url or run.stack.url}/taskiter/dags/{run.dag_id}/rerun.json?run_id={run.run_id}&task_id=work"
    options = {"headers": {**run.stack.http.headers, "X-Taskiter": "1"}, "timeout": 120, "trust_env": False}
    if (plan := httpx.post(address, json={"indexes": [index]}, **options)).is_error:
        return plan
    return httpx.post(address, json={"indexes": [index], "confirm": plan.json()["confirm"]}, **options)


def test_clearing_the_run_before_a_rerun_starts_runs_every_item(ended, rerun, calls, leftovers):
    run = ended()
    with paused(run):
        assert rerun(run, "work", "--index", "3")[0] == 0
        run.clear()
    assert calls(run.wait()) == ALL
    assert "runs as after a plain clear" in run.log("work", 2)
    with paused(run):
        assert in_the_tab(run, 4).is_success
        run.clear()
    assert (calls(run.wait()), leftovers(run)) == (ALL, [])


def test_a_failed_task_that_is_marked_and_cleared_resumes_and_still_runs_what_was_promised(ended, rerun, calls):
    run = ended(fail=[2, 7])
    with paused(run):
        assert rerun(run, "work", "--index", "3")[0] == 0
        run.mark("work", "failed").clear()
    assert {2, 3, 7} <= set(calls(run.wait()))
    assert run.state == "success"


def test_a_request_whose_command_died_before_its_clear_counts_for_nothing(ended, calls, leftovers, monkeypatch):
    class Killed(BaseException):
        pass

    async def die(*_):
        raise Killed

    async def ask(rest):
        task = Task(run.dag_id, run.run_id, "work")
        await asking.carry_out(rest, task, await make_plan(rest, task, Choice(indexes=(range(3, 4),)), downstream=True))

    run = ended()
    monkeypatch.setattr(asking._Asking, "must_clear", die)
    monkeypatch.setattr(asking._Asking, "withdraw", lambda _: asyncio.sleep(0))
    with pytest.raises(Killed):
        with_rest(run.stack.url, run.stack.login("admin"), ask)
    assert "taskiter.rerun" in leftovers(run)
    assert (calls(run.clear().wait()), leftovers(run)) == (ALL, [])


def test_a_rerun_whose_clear_gets_no_answer_runs_its_item(ended, rerun, calls, stack):
    run = ended(fail=[2])
    with Proxy(stack.url) as proxy:
        lost = proxy.add(Fault("POST */clearTaskInstances", after=1, drop="reply"))
        code, said = rerun(run, "work", "--index", "2,3", "--url", proxy.url)
    assert (code, lost.hit.is_set(), calls(run.wait())) == (0, True, [2, 3]), said

    with other_server(stack, AIRFLOW__CORE__PLUGINS_FOLDER=str(SITE)) as url:
        answer = in_the_tab(run, 5, url)
    assert (answer.status_code, calls(run.wait())) == (200, [5]), answer.text


def test_a_clear_that_never_arrives_is_not_announced(ended, rerun, stack, monkeypatch):
    run = ended()
    monkeypatch.setattr(asking, "ANSWER_SECONDS", 1)
    with Proxy(stack.url) as proxy:
        proxy.add(Fault("POST */clearTaskInstances", after=1, drop="request"))
        code, said = rerun(run, "work", "--index", "3", "--url", proxy.url)
    assert (code, run.states["work"]) == (3, "success")
    assert "has not carried it out so far" in said and "will run" not in said


def test_a_rerun_counts_after_other_tasks_were_cleared(ended, rerun, calls):
    run = ended().clear("read").wait()
    code, said = rerun(run, "work", "--index", "3")
    assert (code, calls(run.wait())) == (0, [3]), said


def test_a_retry_takes_over_the_rerun_that_the_try_before_could_not_read(ended, rerun, calls, stack):
    run = ended()
    with paused(run), Proxy(stack.url) as proxy:
        assert rerun(run, "work", "--index", "3")[0] == 0
        proxy.add(Fault("GET */taskiter.rerun", status=403))
        run.execute("work", api_url=proxy.url).wait()
        assert (run.states["work"], calls(run)) == ("up_for_retry", [])
    assert calls(run.wait()) == [3]


def test_a_server_whose_tasks_keep_their_state_elsewhere_refuses_before_it_clears(ended, rerun, stack):
    run = ended()
    with other_server(stack, AIRFLOW__STATE_STORE__BACKEND="state_in_memory.InMemory") as url:
        code, said = rerun(run, "work", "--index", "3", "--url", url)
        assert code == 2 and "custom [state_store] backend" in said
        assert "custom [state_store] backend" in in_the_tab(run, 3, url).json()["detail"]
        assert run.states["work"] == "success"

        with paused(run):  # The task's own configuration tells too, for a server that lacks the tab.
            env = {"AIRFLOW__STATE_STORE__BACKEND": "state_in_memory.InMemory"}
            unreadable = f"{run.clear('work').path}/taskInstances/work/state-store/taskiter.rerun"
            stack.api("PUT", unreadable, json={"value": {"version": 99}})
            run.execute("work", api_url=url, env=env).wait()
            assert run.states["work"] == "success"  # So it does not see what REST writes.
    with Proxy(stack.url) as proxy:
        proxy.add(Fault("GET /taskiter/*", answer=lambda _: Response(200, b"<html>")))
        code, said = rerun(run.wait(), "work", "--index", "3", "--url", proxy.url)
    assert code == 2 and "custom [state_store] backend" in said
