"""What Airflow and its cluster policies read from a task, and set on it."""

from taskiter_conformance.stack import in_dag_file

DAGS = "dags/both_ways.py"


if in_dag_file():
    # Cluster policies, written the way Airflow's docs do: one branch for a mapped task, one for any other.

    import functools
    import sys
    from datetime import timedelta

    from airflow import settings
    from airflow.policies import hookimpl
    from airflow.providers.standard.operators.bash import BashOperator
    from airflow.sdk import DAG, BaseOperator, task
    from both_ways import both_ways, collect
    from pydantic import BaseModel

    class Tagged(BaseOperator):
        template_fields = ("tags",)

        def __init__(self, *, word, tags=None, zone="home", **kwargs):
            super().__init__(**kwargs)
            self.word, self.tags, self.zone = word, list(tags or ()), zone

        def execute(self, context):
            return [self.word, self.tags, self.zone, self.owner, self.retries, self.execution_timeout.seconds]

    @hookimpl
    def task_policy(task):
        if not task.dag_id.startswith("policed"):
            return
        task.owner, task.retries, task.execution_timeout = "platform", task.retries + 1, timedelta(seconds=90)
        if task.is_mapped:
            given = task.partial_kwargs
            if task.task_type == "BashOperator":
                assert "sudo" not in given.get("bash_command", "")
                given["env"] = {**given["env"], "TEAM": "platform"}
            elif issubclass(task.operator_class, Tagged):
                given.setdefault("tags", []).append("{{ task.owner }}")
                given["zone"] = given.get("zone", "home") + "-eu"
            elif hasattr(task, "python_callable") and task.python_callable.__name__ == "greet":
                given["op_kwargs"]["greeting"] += "!"
        elif task.task_type == "BashOperator":
            assert "sudo" not in task.bash_command
            task.env["TEAM"] = "platform"
        elif isinstance(task, Tagged):
            task.tags.append("{{ task.owner }}")
            task.zone += "-eu"
        elif hasattr(task, "python_callable") and task.python_callable.__name__ == "greet":
            task.op_kwargs["greeting"] += "!"

    @hookimpl
    def dag_policy(dag):
        for each in dag.tasks if dag.dag_id == "traced" else ():
            if each.task_id == "plain":
                each.python_callable = functools.wraps(each.python_callable)(lambda x: f"traced {x}")

    if not settings.get_policy_plugin_manager().has_plugin("policies"):
        settings.get_policy_plugin_manager().register(sys.modules[__name__], "policies")

    @task
    def greet(name, greeting, task=None):
        return f"{greeting} {name}, from {task.owner}"

    def policed_tasks(over, rows):
        command = "echo {{ task.owner }} {{ task.retries }} $AIRFLOW_CTX_DAG_OWNER $TEAM $OWN"
        collect(
            over(BashOperator.partial(task_id="bash", env={"OWN": "own"}), bash_command=[command]),
            rows(Tagged.partial(task_id="tagged"), [{"word": "a"}, {"word": "b"}]),
            over(greet.partial(greeting="hello"), name=["Ann"]),
        )

    @both_ways()
    def policed(over):
        policed_tasks(over, over.rows)


def test_items_see_what_a_cluster_policy_assigned_or_changed_in_place(same):
    assert same("policed").results == {
        "bash": repr(["platform 1 platform platform own"]),
        "tagged": repr([[word, ["platform"], "home-eu", "platform", 1, 90] for word in "ab"]),
        "greet": repr(["hello! Ann, from platform"]),
    }


if in_dag_file():
    with DAG("policed_spread"):
        policed_tasks(
            lambda target, **inputs: target.spread(across=1).iterate(**inputs),
            lambda target, rows: target.spread(across=1).iterate_kwargs(rows),
        )


def test_a_cluster_policy_changes_the_items_of_a_spread_task_once(runs):
    assert runs("policed_spread").xcom("results") == runs("policed_expand").xcom("results")


if in_dag_file():
    with DAG("traced"):
        collect(task(lambda x: x, task_id="plain").iterate(x=[1, 2]))


def test_items_call_the_function_that_a_policy_put_in_place(runs):
    assert runs("traced").xcom("results") == {"plain": repr(["traced 1", "traced 2"])}


if in_dag_file():

    class Verdict(BaseModel):
        word: str

    class Classify(BaseOperator):
        deserialization_allowed_class_fields = ("output_type",)

        def __init__(self, *, word, output_type, **kwargs):
            super().__init__(**kwargs)
            self.word, self.output_type = word, output_type

        def execute(self, context):
            return self.output_type(word=self.word)

    @both_ways()
    def declared_model(over):
        collect(over(Classify.partial(task_id="classify", output_type=Verdict), word=["ox", "yak"]))


def test_an_operators_declared_model_can_be_read_downstream(same):
    assert same("declared_model").results == {"classify": "[Verdict(word='ox'), Verdict(word='yak')]"}
