import sys

import pytest

from taskiter_conformance.stack import in_dag_file

DAGS = ["dags/both_ways.py", "dags/users.sql", "dags/scripted.py"]


@pytest.fixture(scope="module")
def dags(dags, users):
    """With the triggerer that .expand() needs."""
    command = [sys.executable, "-m", "airflow", "triggerer", "--skip-serve-logs"]
    triggerer = dags.spawn("triggerer", *command, env={"PYTHONPATH": str(dags.home / "dags")})
    yield dags
    triggerer.terminate()
    triggerer.wait()


if in_dag_file("queries.py"):
    # Dags that query a database.

    from airflow.providers.common.sql.operators.sql import SQLExecuteQueryOperator
    from both_ways import both_ways, collect

    @both_ways()
    def queries(over):
        query = SQLExecuteQueryOperator.partial(
            task_id="query", conn_id="users_db", sql="users.sql", params={"most": 2}
        )
        collect(over(query, parameters=[{"least": 1}, {"least": 1000}]))


def test_a_sql_file_is_rendered_for_each_item(same):
    assert same("queries").results == {"query": "[[('user 1', 0), ('user 2', 0)], [('user 1000', 1)]]"}


if in_dag_file("http_calls.py"):
    # Dags that call an HTTP service.

    import aiohttp
    from airflow.providers.http.hooks.http import HttpAsyncHook
    from airflow.providers.http.operators.http import HttpOperator
    from airflow.sdk import task
    from both_ways import CALLBACKS, both_ways, collect

    @both_ways()
    def requests(over):
        @task
        async def hooked(user_id):
            async with aiohttp.ClientSession() as session:
                response = await HttpAsyncHook("GET", "users_api").run(session=session, endpoint=f"users/{user_id}")
                return (await response.json())["name"]

        get = {
            "http_conn_id": "users_api",
            "method": "GET",
            "data": {"at": "{{ ti.map_index }}"},
            "response_filter": lambda response: list(response.json().values()),
        }
        missing = HttpOperator.partial(task_id="missing", deferrable=True, **get, **CALLBACKS)
        over(missing, endpoint=["users/-1"])
        collect(
            over(HttpOperator.partial(task_id="plain", **get), endpoint=["users/1", "users/2"]),
            over(HttpOperator.partial(task_id="deferred", deferrable=True, **get), endpoint=["users/1", "users/2"]),
            over(hooked, user_id=[1, 2]),
        )


def test_http_calls_give_the_same_answers_plain_deferred_and_async(same):
    seen = same("requests")
    answers = "[[1, 'user 1', '0'], [2, 'user 2', '1']]"
    assert seen.results == {"plain": answers, "deferred": answers, "hooked": "['user 1', 'user 2']"}
    assert seen.notes == [["missing", 0, "execute"], ["missing", 0, "execute"], ["missing", 0, "failure"]]


if in_dag_file("waits.py"):
    # Dags whose items defer, poke and trigger other Dags.

    from datetime import timedelta

    from airflow.providers.standard.operators.empty import EmptyOperator
    from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
    from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
    from airflow.sdk import DAG, BaseOperator, PokeReturnValue, task
    from both_ways import both_ways, collect, note
    from scripted import Scripted

    class Defer(BaseOperator):
        def __init__(self, *, how, **kwargs):
            super().__init__(**kwargs)
            self.how, self.is_new = how, True

        def execute(self, context):
            self.is_new = False
            timeout = timedelta(seconds=0.2) if self.how == "hang" else None
            self.defer(trigger=Scripted(self.how), method_name="again", kwargs={"seen": ()}, timeout=timeout)

        def again(self, context, event, seen):
            if not seen:
                self.defer(trigger=Scripted("second"), method_name="again", kwargs={"seen": (event,)})
            return seen, event, self.is_new

    def note_error(context):
        note(context["ti"].map_index, type(context["exception"]).__name__)

    @both_ways()
    def deferrals(over):
        over(Defer.partial(task_id="broken", on_failure_callback=note_error), how=["raise", "hang"])
        over(Defer.partial(task_id="failed_by_trigger"), how=["end failed"])
        collect(over(Defer.partial(task_id="deferring"), how=["end skipped", "first"]))


def test_deferred_items_resume_end_time_out_and_fail_alike(same):
    seen = same("deferrals")
    assert seen.results == {"deferring": "[((['first', 1],), ['second', 1], True)]"}
    assert seen.notes == [[0, "TaskDeferralError"], [1, "TaskDeferralTimeout"]]
    assert seen.states["failed_by_trigger"] == "failed"


if in_dag_file("waits.py"):
    with DAG("ended_by_a_trigger"):  # After .expand(), Airflow 3.3 encodes this value twice.
        collect(Defer.partial(task_id="ended").iterate(how=["end"]))


def test_a_trigger_that_ends_its_item_gives_the_result(runs):
    assert runs("ended_by_a_trigger").xcom("results") == {"ended": "['from the trigger']"}


if in_dag_file("waits.py"):

    @both_ways()
    def sensors(over):
        pokes = []

        @task.sensor(poke_interval=0.01)
        def poking(x):
            pokes.append(x)
            return PokeReturnValue(pokes.count(x) == 2, x)

        @task.sensor(mode="reschedule", poke_interval=0.01)
        def rescheduling(x, task_reschedule_count):
            return PokeReturnValue(task_reschedule_count == x, task_reschedule_count)

        @task.sensor(mode="reschedule", poke_interval=0.6, timeout=0.5, retries=1, on_failure_callback=note_error)
        def timing_out(x):
            return False

        @task.sensor(poke_interval=0.01, timeout=0, soft_fail=True)
        def soft(x):
            return False

        over(timing_out, x=[0])
        over(soft, x=[0])
        over(DateTimeSensorAsync.partial(task_id="deferring"), target_time=["{{ dag_run.run_after }}"])
        collect(over(poking, x=[1, 2]), over(rescheduling, x=[0, 1]))


def test_sensors_end_alike_in_every_mode(same):
    seen = same("sensors")
    assert seen.results == {"poking": "[1, 2]", "rescheduling": "[0, 1]"}
    assert seen.notes == [[0, "AirflowSensorTimeout"]]
    assert [seen.states[task] for task in ("timing_out", "soft", "deferring")] == ["failed", "skipped", "success"]
    assert seen.run.tries["timing_out"] == 1


if in_dag_file("waits.py"):

    @both_ways()
    def triggering(over):
        def trigger(task_id, **options):
            run_id = "{{ run_id }}-" + task_id + "-{{ ti.map_index }}"
            options = {"trigger_dag_id": "triggered", "trigger_run_id": run_id, "poke_interval": 1, **options}
            return TriggerDagRunOperator.partial(task_id=task_id, **options)

        started = over(trigger("started"), conf=[{"n": 1}, {"n": 2}])
        taken = "{{ run_id }}-started-0"
        started >> over(trigger("again", trigger_run_id=taken, skip_when_already_exists=True), conf=[{}])
        over(trigger("awaited", wait_for_completion=True), conf=[{"n": 3}])
        states = {"allowed_states": ["failed"], "failed_states": ["success"]}
        over(trigger("deferred", wait_for_completion=True, deferrable=True, **states), conf=[{"n": 4}])

        @task(multiple_outputs=False)
        def results(run_ids, run_id):
            return {"run ids": [each.removeprefix(run_id) for each in run_ids]}

        results(started.output["trigger_run_id"])

    with DAG("triggered", tags=["steered"]):
        EmptyOperator(task_id="nothing")


def test_each_item_triggers_one_run(same, dags):
    seen = same("triggering")
    assert seen.results == {"run ids": ["-started-0", "-started-1"]}
    assert [seen.states[task] for task in ("again", "awaited", "deferred")] == ["skipped", "success", "failed"]
    started = dags.api("GET", "/dags/triggered/dagRuns", params={"run_id_pattern": seen.run.run_id})["dag_runs"]
    assert sorted(run["conf"]["n"] for run in started) == [1, 2, 3, 4]
