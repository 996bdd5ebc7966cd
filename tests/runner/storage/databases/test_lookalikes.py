from taskiter_conformance.stack import in_dag_file

if in_dag_file():
    from airflow.sdk import dag, task

    MARK = "__taskiter_result__"

    def lookalikes(dag_id, run_id):
        """The last is the very handle of an empty result of ``work``."""
        whole = {MARK: 1, "dag_id": dag_id, "run_id": run_id, "task_id": "work", "items": 0, "parts": []}
        return [{MARK: "hello", "x": 1}, {MARK: 1}, {MARK: 2, "packed": {}}, {MARK: 99}, whole]

    @dag
    def a_value_that_looks_like_a_handle_is_read_as_it_is():
        @task
        def plain(ti):
            values = lookalikes(ti.dag_id, ti.run_id)
            for number, value in enumerate(values):
                ti.xcom_push(str(number), value)
            return values[0]

        def one(number, ti):
            ti.xcom_push("pushed", lookalikes(ti.dag_id, ti.run_id)[number])
            return lookalikes(ti.dag_id, ti.run_id)[number]

        @task
        def again(value):
            return value

        @task
        async def read(argument, mapped, iterated, over_mapped, ti):
            values, keys = lookalikes(ti.dag_id, ti.run_id), list("01234")
            found = {
                "argument": [argument, *values[1:]],
                "pulled": [ti.xcom_pull("plain", key=key) for key in keys],
                "pulled with an index": [ti.xcom_pull("plain", key=key, map_indexes=-1) for key in keys],
                "awaited": [await ti.axcom_pull("plain", key=key) for key in keys],
                "awaited with an index": [await ti.axcom_pull("plain", key=key, map_indexes=-1) for key in keys],
                "mapped": [*values[:3], *mapped],
                "sliced": [*values[:3], *mapped[:]],
                "iterated": list(iterated),
                "pushed by items": list(ti.xcom_pull("work", key="pushed")),
                "iterated over": [*values[:3], *over_mapped],
            }
            return {way: repr(got) for way, got in found.items() if got != values}

        mapped = task(one, task_id="mapped").expand(number=[3, 4])
        read(plain(), mapped, task(one, task_id="work").iterate(number=range(5)), again.iterate(value=mapped))

    a_value_that_looks_like_a_handle_is_read_as_it_is()


def test_a_value_that_looks_like_a_handle_is_read_as_it_is(run):
    assert run.xcom("read") == {}


if in_dag_file():

    @dag(tags=["steered"])
    def damaged_handle():
        @task
        def work(x):
            return x

        @task
        def read(result):
            return list(result)

        read(work.iterate(x=[1]))

    damaged_handle()


def test_a_handle_of_which_only_a_later_version_is_left_is_an_error(dags):
    run = dags.trigger("damaged_handle").wait()
    entry = f"{run.path}/taskInstances/work/xcomEntries/return_value"
    dags.api("PATCH", entry, json={"value": {"__taskiter_result__": 99}})
    assert run.clear("read").wait().states["read"] == "failed"
    assert "a result has format version 99; upgrade airflow-taskiter" in run.log("read", 2)
