import json
import secrets

from taskiter_conformance.stack import in_dag_file


class Steered:
    """A run whose tasks read their settings from a file, and note what they do in another."""

    def __init__(self, stack, dag_id, **settings):
        run_id = f"run_{secrets.token_hex(5)}"
        self._folder, self._settings = stack.home / run_id, {"bad": [], "factor": 1}
        self._folder.mkdir()
        self._start_over(settings)
        self.run = stack.trigger(dag_id, dag_run_id=run_id).wait()

    def clear(self, *tasks, downstream=True, **settings):
        self._start_over(settings)
        self.run.clear(*tasks, include_downstream=downstream).wait()

    @property
    def notes(self):
        return sorted((self._folder / "notes").read_text().split())

    def error(self, task):
        assert self.run.states[task] == "failed"
        return self.run.log(task, self.run.tries[task])

    def _start_over(self, settings):
        self._settings |= settings
        (self._folder / "settings").write_text(json.dumps(self._settings))
        (self._folder / "notes").write_text("")


if in_dag_file():
    import json
    import os
    from pathlib import Path

    from airflow.sdk import dag, get_current_context, task

    from taskiter_runner import ItemPolicy

    def folder():
        return Path(os.environ["AIRFLOW_HOME"], get_current_context()["run_id"])

    def setting(name):
        return json.loads((folder() / "settings").read_text())[name]

    def note(text):
        with (folder() / "notes").open("a") as file:
            file.write(f"{text}\n")

    def work(x):
        note(x)
        if x in setting("bad"):
            raise ValueError("bad item")
        return x * setting("factor")

    def alarm(context):
        with Path(os.environ["AIRFLOW_HOME"], context["run_id"], "notes").open("a") as file:
            file.write(f"alarm:{context['ti'].task_id}\n")

    @task
    def listed(values):
        return list(values)

    @dag
    def failing():
        policy = ItemPolicy(tolerated_failures=1)
        retried = task(work, retries=1, task_concurrency=1, item_policy=policy, on_failure_callback=alarm)
        listed(retried.spread(across=2).iterate(x=range(6)))

    failing()


def test_a_share_retries_alone_and_the_collector_judges_the_sum_of_failures(dags):
    steered = Steered(dags, "failing", bad=[0, 3, 5])
    assert steered.notes == [*"01233455", *["alarm:work__shares"] * 2]
    assert [steered.run.tries[task] for task in ("work__shares[0]", "work__shares[1]", "work")] == [1, 2, 1]
    assert "work__shares[1] failed; see the log there" in steered.error("work")

    steered.clear("work__shares[1]", bad=[5])
    assert "2 of 6 items failed, and 1 may" in steered.error("work")
    assert "Clear work__shares with downstream tasks" in steered.error("work")
    assert steered.notes[-2:] == ["5", "alarm:work"]

    steered.clear("work__shares[0]", bad=[])
    assert steered.notes == [*"024"]
    assert steered.run.xcom("listed") == [0, 1, 2, 3, 4]

    steered.clear("work__shares[0]", "listed", downstream=False, factor=10)
    steered.clear("listed")
    assert "If work__shares was cleared meanwhile, clear the tasks downstream" in steered.error("listed")


if in_dag_file():

    @dag
    def changing():
        across, items = (task(setting, task_id=name)(name) for name in ("across", "items"))
        listed(task(work).spread(across=across).iterate(x=items))

    changing()


def test_a_change_of_the_input_or_of_the_number_never_mixes_results(dags):
    steered = Steered(dags, "changing", across=2, items=[1, 2, 3])
    assert steered.run.xcom("listed") == [1, 2, 3]

    steered.clear("items", downstream=False, items=[4, 5, 6])
    steered.clear("work__shares[1]")
    assert "work__shares[0] ran over another input than work has now" in steered.error("work")

    steered.clear("across", across=1)
    assert steered.run.states["work__shares[1]"] == "removed"
    assert steered.run.xcom("listed") == [4, 5, 6]

    steered.clear("across", across=3, factor=10)
    assert steered.run.xcom("listed") == [40, 50, 60]
