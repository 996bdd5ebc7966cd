import pytest
from airflow.providers.common.sql.operators.sql import BranchSQLOperator
from airflow.providers.standard.operators.hitl import ApprovalOperator, HITLEntryOperator
from airflow.providers.standard.operators.trigger_dagrun import TriggerDagRunOperator
from airflow.providers.standard.sensors.external_task import ExternalTaskSensor
from airflow.sdk import DAG, Asset, task, task_group
from airflow.serialization.serialized_objects import DagSerialization


def choose(x):
    return x


@pytest.mark.parametrize(
    ("define", "reason"),
    [
        (lambda: task.branch(choose).iterate(x=[1]), "chooses which tasks run next"),
        (lambda: task.short_circuit(choose).iterate_kwargs([{"x": 1}]), "chooses which tasks run next"),
        (
            lambda: BranchSQLOperator.partial(
                task_id="choose", follow_task_ids_if_true=[], follow_task_ids_if_false=[]
            ).iterate(sql=["SELECT 1"]),
            "chooses which tasks run next",
        ),
        (lambda: ApprovalOperator.partial(task_id="choose").iterate(subject=["a"]), "waits for a person"),
        (lambda: HITLEntryOperator.partial(task_id="choose").iterate(subject=["a"]), "waits for a person"),
    ],
)
def test_operators_that_branch_or_ask_a_person_are_refused(define, reason):
    with DAG("d") as dag, pytest.raises(TypeError, match=rf"choose can't iterate: .*{reason}.*Use \.expand\(\)"):
        define()
    assert not dag.tasks


@pytest.mark.skipif(not hasattr(task_group(choose), "loop"), reason="this Airflow has no loops")
@pytest.mark.parametrize(
    "define",
    [
        lambda target, output: target.iterate(x=output),
        lambda target, output: target.iterate(x=output.map(choose)),
        lambda target, output: target.iterate_kwargs(output),
        lambda target, output: target.iterate_kwargs([output]),
    ],
)
def test_only_a_task_in_the_same_loop_may_iterate_over_a_task_of_a_loop(define):
    outputs = []

    @task_group
    def body():
        outputs.append(task(choose)(1))
        define(task(choose, task_id="inside"), outputs[0])

    with DAG("d"):
        body.loop(max_iterations=2)
        with pytest.raises(ValueError, match=r"outside can't iterate over body\.choose, .* the loop body"):
            define(task(choose, task_id="outside"), outputs[0])


@pytest.mark.parametrize(
    "over", [lambda target: target.iterate, lambda target: target.spread(across=2).iterate], ids=["whole", "spread"]
)
def test_the_serialized_dag_has_the_same_dependencies_on_other_dags(over):
    def dependencies(over):
        with DAG("d") as dag:
            over(TriggerDagRunOperator.partial(task_id="start", trigger_dag_id="next", outlets=[Asset("a")]))(conf=[{}])
            over(ExternalTaskSensor.partial(task_id="await", external_dag_id="last"))(external_task_id=["t"])
        return DagSerialization.to_dict(dag)["dag"]["dag_dependencies"]

    expected = dependencies(lambda target: target.expand)
    assert {each["dependency_type"] for each in expected} == {"trigger", "sensor", "asset"}
    assert dependencies(over) == expected
