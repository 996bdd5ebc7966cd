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
    same.override(task_id="spread", task_concurrency=wider, item_policy=REVISION).spread(across=2).iterate(x=range(4))


templated_options()
