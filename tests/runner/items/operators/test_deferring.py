"""The stack has no triggerer."""

import pytest

from taskiter_conformance.stack import in_dag_file


@pytest.fixture(scope="module")
def dags(dags):
    dags.set_connection("dag_folder", "fs", extra={"path": str(dags.home / "dags")})
    return dags


if in_dag_file():
    # Dags whose items wait.

    import asyncio
    import os
    from pathlib import Path

    import psutil
    from airflow.providers.standard.sensors.date_time import DateTimeSensorAsync
    from airflow.providers.standard.sensors.filesystem import FileSensor
    from airflow.sdk import BaseOperator, PokeReturnValue, dag, task
    from airflow.triggers.base import BaseTrigger, TriggerEvent

    from taskiter_runner import ItemPolicy

    HOME = Path(os.environ["AIRFLOW_HOME"])
    CROWD = 1000

    class Here(BaseTrigger):
        def __init__(self, n):
            super().__init__()
            self.n = n

        def serialize(self):
            return f"{__name__}.{type(self).__name__}", {"n": self.n}

    class Wait(BaseOperator):
        def __init__(self, *, n, trigger, deferrable=False, **kwargs):
            super().__init__(**kwargs)
            self.n, self.trigger, self.deferrable = n, trigger, deferrable

        def execute(self, context):
            self.defer(trigger=self.trigger(self.n), method_name="done")

        def done(self, context, event):
            return event

    @task
    def listed(values):
        return list(values)

    class HangsAtFirst(Here):
        async def run(self):
            self.note("run")
            if self.n in (3, 4, 5) and self.task_instance.try_number == 1:
                await asyncio.Event().wait()
            yield TriggerEvent(self.n)

        async def on_kill(self):
            self.note("on_kill")

        async def cleanup(self):
            await asyncio.sleep(0)
            self.note("cleanup")

        def note(self, event):
            with (HOME / self.task_instance.run_id).open("a") as file:
                file.write(f"{self.task_instance.try_number} {event} {self.n}\n")

    @dag
    def killed_while_deferred():
        def alert(context):
            with (HOME / context["run_id"]).open("a") as file:
                file.write(f"1 alert {context['ti'].map_index}\n")

        wait = Wait.partial(
            task_id="wait", trigger=HangsAtFirst, task_concurrency=3, retries=1, on_retry_callback=alert
        )
        listed(wait.iterate(n=range(8)).output)

    killed_while_deferred()


def test_a_kill_cleans_up_the_triggers_and_the_retry_resumes(dags):
    run = dags.trigger("killed_while_deferred")
    notes = dags.home / run.run_id

    def noted(try_number, event):
        lines = map(str.split, notes.read_text().splitlines() if notes.exists() else [])
        return sorted(int(n) for *what, n in lines if what == [str(try_number), event])

    dags.wait_until(lambda: len(noted(1, "run")) == 6)
    run.process("wait").terminate()
    assert run.wait().xcom("listed") == list(range(8))
    assert noted(1, "on_kill") == [3, 4, 5]
    assert noted(1, "alert") == [-1]
    assert noted(1, "cleanup") == noted(1, "run") == [0, 1, 2, 3, 4, 5]
    assert noted(2, "cleanup") == noted(2, "run") == [3, 4, 5, 6, 7]


if in_dag_file():
    everybody = asyncio.Barrier(CROWD)
    poked = set()

    class WaitsForEverybody(Here):
        async def run(self):
            await everybody.wait()
            yield TriggerEvent(psutil.Process().num_threads())

    class LetsIdleThreadsEnd(Here):
        """An operator that does not say it is deferrable starts with a thread for each item."""

        async def run(self):
            await everybody.wait()
            for _ in range(100 if self.n == 0 else 0):
                await asyncio.sleep(0.1 if psutil.Process().num_threads() >= 50 else 0)
            await everybody.wait()
            yield TriggerEvent(psutil.Process().num_threads())

    @dag
    def a_thousand_waiting_items_take_few_threads():
        @task.sensor(mode="reschedule", poke_interval=1, task_concurrency=CROWD)
        def rescheduled(n):
            poked.add(n)
            return PokeReturnValue(len(poked) == CROWD, psutil.Process().num_threads())

        @task
        def most(*threads):
            return [[len(each), max(each)] for each in threads]

        wait = {"task_concurrency": CROWD}
        most(
            Wait.partial(task_id="declared", trigger=WaitsForEverybody, deferrable=True, **wait)
            .iterate(n=range(CROWD))
            .output,
            Wait.partial(task_id="undeclared", trigger=LetsIdleThreadsEnd, **wait).iterate(n=range(CROWD)).output,
            rescheduled.iterate(n=range(CROWD)),
        )

    a_thousand_waiting_items_take_few_threads()


def test_a_thousand_waiting_items_take_few_threads(run):
    counts, threads = zip(*run.xcom("most"), strict=True)
    assert counts == (1000, 1000, 1000)
    assert max(threads) < 50, threads


if in_dag_file():

    class NeverExecutes:
        def execute(self, context):
            raise AssertionError("start_from_trigger leaves out execute")

    class Moment(NeverExecutes, DateTimeSensorAsync):
        def execute_complete(self, context, event=None):
            return event.isoformat()

    class File(NeverExecutes, FileSensor):
        pass

    @dag(params={"name": "dags_of_deferring"})
    def items_start_from_a_trigger_with_rendered_arguments():
        moments = ["200{{ ti.index }}-01-01T00:00:00+00:00", "200{{ ti.index }}-02-02T00:00:00+00:00"]
        listed(Moment.partial(task_id="moment", start_from_trigger=True).iterate(target_time=moments).output)
        file = File.partial(
            task_id="file", fs_conn_id="dag_folder", deferrable=True, start_from_trigger=True, timeout=20
        )
        file.iterate(filepath=["{{ params.name }}.py"])

    items_start_from_a_trigger_with_rendered_arguments()


def test_items_start_from_a_trigger_with_rendered_arguments(run):
    assert run.xcom("listed") == ["2000-01-01T00:00:00+00:00", "2001-02-02T00:00:00+00:00"]
    assert run.states["file"] == "success"


if in_dag_file():

    class RefusedOnce(Here):
        async def run(self):
            if self.n not in poked:
                poked.add(self.n)
                raise ConnectionRefusedError
            yield TriggerEvent(self.n)

    @dag
    def item_retries_see_the_error_of_a_trigger():
        policy = ItemPolicy(retries=1, retry_delay=0, retry_on=ConnectionRefusedError)
        Wait.partial(task_id="wait", trigger=RefusedOnce, item_policy=policy).iterate(n=[1, 2])

    item_retries_see_the_error_of_a_trigger()


def test_item_retries_see_the_error_of_a_trigger(run):
    assert run.states == {"wait": "success"}
