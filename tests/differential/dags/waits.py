"""Dags whose items defer, poke and trigger other Dags."""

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


with DAG("ended_by_a_trigger"):  # After .expand(), Airflow 3.3 encodes this value twice.
    collect(Defer.partial(task_id="ended").iterate(how=["end"]))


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
