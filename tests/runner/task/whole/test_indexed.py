from datetime import datetime

from taskiter_conformance.stack import in_dag_file

DAGS = "dags/helpers.py"


if in_dag_file():
    import asyncio
    import time
    from datetime import timedelta

    from airflow.sdk import BaseHook, Variable, dag, get_current_context, task, task_group
    from airflow.sdk.definitions.retry_policy import RetryDecision, RetryPolicy
    from airflow.sdk.exceptions import AirflowFailException
    from airflow.sdk.log import mask_secret, redact
    from helpers import give, named, shown

    @dag(params={"seen": []})
    def items_share_nothing_that_they_change():
        @task(task_concurrency=2)
        def meddle(x, nested, tags, params=None, task_state_store=None):
            x.append(None)
            nested["inner"].append(len(x))
            tags.add(get_current_context()["ti"].map_index)
            params["seen"].append(1)
            before = task_state_store.get("mine")
            task_state_store.set("mine", min(tags))
            task_state_store.set("gone", 1)
            time.sleep(0.1)
            mine = task_state_store.get("mine")
            task_state_store.clear()
            return x, nested, tags, params["seen"], before, mine, task_state_store.get("gone")

        @task(task_concurrency=1)
        def changes_large(x, rows):
            rows[-1]["id"] = x

        @task_group
        def group(outer):
            @task
            def inner(x, outer, ti=None):
                return outer, ti.map_index, ti.index

            shown(inner=inner.partial(outer=outer).iterate(x=[0, 0]))

        rows = [{"id": number} for number in range(1000)]
        shown(decorated=meddle.partial(nested={"inner": []}, tags=set()).iterate(x=[[]] * 3))
        changes_large.partial(rows=rows).iterate(x=[1, 2])
        group.expand(outer=["a", "b"])

    items_share_nothing_that_they_change()


def test_items_share_nothing_that_they_change(run):
    assert run.xcom("shown") == {
        "decorated": repr([([None], {"inner": [1]}, {index}, [1], None, index, None) for index in range(3)]),
    }
    assert run.xcom("group.shown[1]") == {"inner": "[('b', 1, 0), ('b', 1, 1)]"}
    assert run.states["changes_large"] == "failed"
    assert "an item of changes_large tried to change the argument 'rows'" in run.log("changes_large")
    left = "SELECT key FROM task_state_store WHERE run_id = :run_id AND task_id = 'changes_large' AND key LIKE :key"
    assert run.stack.sql(left, run_id=run.run_id, key="taskiter.checkpoint%") == []


if in_dag_file():

    @dag(tags=["steered"])
    def lookups():
        @task(task_concurrency=32)
        def in_threads(x, pulled):
            mask_secret(secret := f"hidden-{x}-value")
            connection = BaseHook.get_connection("shared_connection")
            connection.host += str(x)
            return connection.host, connection.extra_dejson, Variable.get("absent", None), redact(secret), pulled

        @task(task_concurrency=32)
        async def on_loop(x):
            if x % 2:
                return (await BaseHook.aget_connection("shared_connection")).host
            await asyncio.sleep(0)
            return BaseHook.get_connection("shared_connection").host

        @task(task_concurrency=1)
        def counts(x):
            Variable.set("counter", str(int(Variable.get("counter")) + 1))
            return Variable.get("counter")

        @task
        def check(threads, loop, counted):
            expected = [(f"host{x}", {"a": 1}, None, "***", "7") for x in range(64)]
            return [list(threads) == expected, list(set(loop)), list(counted)]

        threads = in_threads.partial(pulled="{{ ti.xcom_pull('give') }}").iterate(x=range(64))
        give(7) >> threads
        check(threads, on_loop.iterate(x=range(64)), counts.iterate(x=range(3)))

    lookups()


def test_lookups_are_shared_and_a_write_is_seen_at_once(dags):
    dags.set_connection("shared_connection", "http", host="host", extra={"a": 1})
    dags.set_variable("counter", "0")

    run = dags.trigger("lookups").wait()

    assert run.xcom("check") == [True, ["host"], ["1", "2", "3"]]
    for task in ("in_threads", "on_loop"):
        periods = 1 + run.seconds(task) // 5  # On SQLite, 3.3.0's own duration is wrong across a minute.
        reads = {route: count for route, count in run.requests(task).items() if route.startswith("GET")}
        assert any("connections" in route for route in reads)
        assert max(reads.values()) <= periods, reads


if in_dag_file():

    class ByError(RetryPolicy):
        def evaluate(self, exception, try_number, max_tries, context=None):
            if isinstance(exception, KeyError):
                return RetryDecision.fail()
            return RetryDecision.retry(timedelta(seconds=exception.args[0]), f"index {context['ti'].index}")

    @dag(default_args={"retries": 1, "task_concurrency": 2})
    def failed_items_decide_the_retry():
        @task
        def raises(error):
            if error:
                raise error

        @task(retries=0, task_concurrency=1)
        def all_fail(x):
            raise ValueError(x)

        named(raises, "retried").iterate(error=[None, ValueError(), SystemExit(3)])
        named(raises, "forbidden").iterate(error=[ValueError(), AirflowFailException("no")])
        named(raises, "policy_fails", retry_policy=ByError()).iterate(error=[ValueError(0), KeyError(), ValueError(0)])
        named(raises, "policy_delays", retry_policy=ByError()).iterate(
            error=[ValueError(0), ValueError(3), ValueError(1)]
        )
        all_fail.iterate(x=range(100_000))

    failed_items_decide_the_retry()


def test_failed_items_decide_the_retry(run):
    assert run.tries == {"retried": 2, "forbidden": 1, "policy_fails": 1, "policy_delays": 2, "all_fail": 1}
    assert set(run.states.values()) == {"failed"}
    assert "2 of 3 items failed:\n  retried[1]: ValueError\n  retried[2]: SystemExit: 3" in run.log("retried", 1)
    first, second = run.stack.api("GET", f"{run.path}/taskInstances/policy_delays/tries")["task_instances"]
    assert (datetime.fromisoformat(second["start_date"]) - datetime.fromisoformat(first["end_date"])).seconds >= 3
    assert "reason=index 1" in run.log("policy_delays", 1)
    log = run.log("all_fail")
    assert "100,000 of 100,000 items failed:\n  all_fail[0]: ValueError: 0" in log
    assert len(log) < 30_000
