import pytest

from taskiter_conformance.crm import Crm
from taskiter_conformance.stack import in_dag_file
from taskiter_runner.report.overview import fetch
from taskiter_runner.report.rest import Task


@pytest.fixture(scope="module")
def crm(dags):
    return Crm(dags)


if in_dag_file():
    import json
    from urllib.request import Request, urlopen

    from airflow.sdk import DAG, task, task_group

    from taskiter_runner import ItemPolicy, Limit
    from taskiter_runner.task import steering

    steering.INTERVAL = 0.2

    def embed(x, url):
        with urlopen(Request(f"{url}/embeddings", json.dumps({"texts": ["word"]}).encode()), timeout=60):
            return x

    @task
    def calls(dag_run=None):
        return [{"x": x, "url": url} for x, url in enumerate(dag_run.conf["urls"])]

    @task
    def listed(values):
        return list(values)

    @task_group(task_concurrency=8)
    def pipeline(x, url):
        policy = ItemPolicy(rate_limit=Limit("500/s", per="{url}"), stop_after=3, run_in="process")
        return task(embed, task_concurrency=2, item_policy=policy)(task(lambda x: x, task_id="first")(x), url)

    with DAG("revoked", tags=["steered"]):
        policy = ItemPolicy(rate_limit=Limit("500/s", per="{url}"), stop_after=3)
        listed(task(embed, task_id="work", task_concurrency=2, item_policy=policy).iterate_kwargs(calls()))

    with DAG("revoked_in_a_group", tags=["steered"]):
        listed(pipeline.override(group_id="work").iterate_kwargs(calls()))


def test_a_revoked_tenant_is_stopped_and_the_next_try_runs_only_its_items(dags, crm):
    tried = []
    for dag_id in ("revoked", "revoked_in_a_group"):
        bad, good = crm.account(token_seconds=1), crm.account()
        tried.append((dags.trigger(dag_id, {"urls": [bad.url] * 30 + [good.url] * 10}), bad, good))
    for run, bad, good in tried:
        assert run.wait().states["work"] == "failed"
        assert 3 <= (refused := bad.usage()["unauthorized"]) <= 4 and good.usage()["served"] == 10
        report = run.xcom("work", "taskiter.report")
        assert [(each["reason"], each["value"], each["items"]) for each in report["waits"]] == [
            ("stopped", bad.url, 30 - refused)
        ]
        assert f"so stop_after left {30 - refused} unfinished" in report["error"]
        bad.change(token_seconds=None)
        run.resume("work", "listed")
    for run, bad, good in tried:
        assert run.wait().xcom("listed") == list(range(40))
        assert (bad.usage()["served"], good.usage()["served"]) == (30, 10)
    assert tried[1][0].xcom("work", "taskiter.report")["steps"][0]["kept"] == 40


if in_dag_file():
    with DAG("steered", tags=["steered"]):
        policy = ItemPolicy(rate_limit=Limit("{{ var.value.token_rate }}", per="{url}"))
        listed(task(embed, task_id="work", item_policy=policy).iterate_kwargs(calls()))


def test_a_variable_steers_a_running_task_which_says_what_it_waits_for_and_stops_cleanly_when_paused(dags, crm):
    account = crm.account()
    dags.set_variable("token_rate", "1/hour")
    run = dags.trigger("steered", {"urls": [account.url] * 20})
    task, token = Task("steered", run.run_id, "work", -1), dags.login("admin")

    def waits():
        report = fetch(dags.url, token, task).report
        return [(each.reason, each.limit, each.value, each.items) for each in report.waits] if report else []

    dags.wait_until(lambda: waits() == [("limit", "1 in 3600 s", account.url, 19)])
    dags.set_variable("token_rate", "faster")
    dags.wait_until(lambda: "stays 1 in 3600 s, and its template can't be used now" in run.log("work"))
    dags.set_variable("token_rate", "0")
    dags.wait_until(lambda: waits() == [("paused", "rate_limit", None, 0)])
    run.process("work").terminate()
    assert run.wait().xcom("work", "taskiter.report")["state"] == "stopped"

    run.resume("work", "listed")
    dags.wait_until(lambda: run.tries["work"] == 2 and "is 0, so nothing starts" in run.log("work", 2))
    assert account.usage()["served"] == 1
    dags.set_variable("token_rate", "100/s")
    assert run.wait().xcom("listed") == list(range(20)) and account.usage()["served"] == 20
