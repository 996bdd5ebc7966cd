import pytest
from airflow.sdk import DAG, task

from taskiter_conformance.stack import in_dag_file
from taskiter_runner import ItemPolicy

if in_dag_file():
    from airflow.sdk import Variable, dag, task

    from taskiter_runner import ItemPolicy

    REVISION = ItemPolicy(revision="{{ var.value.revision }}")

    @task
    def same(x):
        return x

    @dag(tags=["steered"], params={"width": 3, "rate": "500/s"})
    def templated_options():
        @task(item_policy=REVISION)
        def revised(x):
            assert x != 2 or Variable.get("revision") == "2"
            return Variable.get("revision")

        @task
        def shown(values):
            return list(values)

        shown(revised.iterate(x=range(3)))
        limited = ItemPolicy(rate_limit="{{ params.rate }}")
        same.override(task_id="limited", task_concurrency="{{ params.width }}", item_policy=limited).iterate(x=range(5))
        same.override(task_id="no_width", task_concurrency="{{ params.rate }}").iterate(x=[1])
        same.override(task_id="no_rate", item_policy=ItemPolicy(rate_limit="{{ params.width }}")).iterate(x=[1])
        wider = "{{ ti.map_index + 1 }}"
        same.override(task_id="spread", task_concurrency=wider, item_policy=REVISION).spread(across=2).iterate(
            x=range(4)
        )

    templated_options()


def test_options_are_rendered_when_the_task_starts(dags):
    dags.set_variable("revision", "1")
    run = dags.trigger("templated_options").wait()
    assert [task for task, state in sorted(run.states.items()) if state == "failed"] == [
        "no_rate",
        "no_width",
        "revised",
    ]
    assert "3 at a time" in run.log("limited")
    assert "500/s" in run.log("limited")
    assert "2 at a time" in run.log("spread__shares[1]")
    assert "task_concurrency of no_width is '500/s', but must be a whole number" in run.log("no_width")
    assert "ItemPolicy.rate_limit is '3', but must be" in run.log("no_rate")

    dags.set_variable("revision", "2")
    run.clear("revised", "shown", "spread")
    assert run.wait().xcom("shown") == ["2", "2", "2"]
    assert "the revision has changed. Clear spread__shares" in run.log("spread", 2)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task_concurrency": "{{ params.width"}, "task_concurrency of work is .* no template"),
        ({"item_policy": ItemPolicy(rate_limit="{% if %}")}, "rate_limit of work is .* no template"),
        ({"item_policy": ItemPolicy(revision="{{ ti.try_number }}")}, "uses ti.try_number, on which its shares would"),
    ],
)
def test_a_template_that_cannot_work_is_refused_when_the_dag_is_parsed(options, message):
    with DAG("templated"), pytest.raises(ValueError, match=message):
        task(lambda x: x, task_id="work", **options).spread(across=2).iterate(x=[1])
