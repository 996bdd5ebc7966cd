from taskiter_conformance.stack import in_dag_file

DAGS = "dags/helpers.py"


if in_dag_file():
    import asyncio
    import os
    import time

    from airflow.sdk import dag, task
    from airflow.sdk.exceptions import AirflowSkipException
    from helpers import echo, give, named, shown

    from taskiter_runner import ItemPolicy

    @dag
    def a_result_serves_every_kind_of_reader():
        @task(task_concurrency=16)
        async def shuffled(x):
            await asyncio.sleep(x * 7 % 5 / 100)
            return [x, "." * 20_000]

        @task
        async def read(values, pulled, templated, ti=None):
            return {
                "async": [value[0] async for value in values] == list(range(100)),
                "aget": (await values.aget(-2))[0],
                "pulled": [type(ti.xcom_pull("shuffled")).__name__, len(await ti.axcom_pull("shuffled")), pulled],
                "templated": templated,
            }

        one = named(echo, "one").iterate(x=[None])
        few = named(echo, "few").iterate(x=[3, 4])
        read(shuffled.iterate(x=range(100)), "{{ ti.xcom_pull('shuffled')[99][0] }}", f"{one} {few}") << [one, few]
        named(give, "expanded").expand(value=few.map(lambda x: str(x)))

    a_result_serves_every_kind_of_reader()


def test_a_result_serves_every_kind_of_reader(run):
    assert run.xcom("read") == {
        "async": True,
        "aget": 98,
        "pulled": ["XComIterable", 100, "99"],
        "templated": "[None] [3, 4]",
    }
    assert [run.xcom(f"expanded[{index}]") for index in range(2)] == ["3", "4"]


if in_dag_file():

    @dag
    def pushed_keys_are_sequences_and_cost_no_request_per_item():
        @task(task_concurrency=4)
        def pushes(x, ti=None):
            if x % 100:
                return None
            ti.xcom_push("own", (x,))
            time.sleep(0.01)
            return ti.xcom_pull(key="own")

        @task
        def outputs(x) -> dict[str, int]:
            return {"double": 2 * x, "square": x * x}

        pushed, several = pushes.iterate(x=range(300)), outputs.iterate(x=[3, 4])
        silent = named(echo, "silent", do_xcom_push=False).iterate(x=[1])
        shown(own=pushed["own"], square=several["square"], whole=several) << silent

        @task
        def read_back(values):
            return repr([value for value in values if value])

        read_back(pushed)

    pushed_keys_are_sequences_and_cost_no_request_per_item()


def test_pushed_keys_are_sequences_and_cost_no_request_per_item(run):
    assert run.xcom("shown") == {
        "own": "[(0, (0,)), (100, (100,)), (200, (200,))]",
        "square": "[9, 16]",
        "whole": "[{'double': 6, 'square': 9}, {'double': 8, 'square': 16}]",
    }
    assert run.xcom("read_back") == "[(0,), (100,), (200,)]"
    assert "return_value" not in run.xcom_keys("silent")
    assert not [route for route in run.requests("pushes") if route.startswith("GET /xcoms")]


if in_dag_file():

    @dag
    def limits_and_bad_results_fail_with_the_way_out():
        @task
        def unstorable(x):
            return object() if x == 1 else x

        @task(item_policy=ItemPolicy(tolerated_failures=1))
        def gappy(x):
            if x == 0:
                raise AirflowSkipException
            return 1 // (x - 1)

        unstorable.iterate(x=range(3))
        gaps, numbers = gappy.iterate(x=range(3)), named(give, "numbers")([0, 1, 2])
        named(echo, "zip_iterated", trigger_rule="all_done").iterate(x=gaps.zip(numbers))
        named(give, "zip_plain", trigger_rule="all_done")(numbers.zip(gaps.map(str)))
        named(give, "too_many").expand(value=named(echo, "long").iterate(x=range(1025)))

    limits_and_bad_results_fail_with_the_way_out()


def test_limits_and_bad_results_fail_with_the_way_out(run):
    failed = {task for task, state in run.states.items() if state == "failed"}
    assert failed == {"unstorable", "zip_iterated", "zip_plain", "long"}
    assert "1 of 3 items failed:\n  unstorable[1]: TypeError: a value of type object" in run.log("unstorable")
    for task in ("zip_iterated", "zip_plain"):
        assert "zip() would pair the wrong rows: 2 of the items of gappy" in run.log(task)
    log = run.log("long")
    assert log.index("max_map_length is 1,024") < log.index("Iterating long") < log.index("Use .iterate() there")
    kept = "SELECT count(*) FROM task_state_store WHERE run_id = :run_id AND task_id = 'long' AND key LIKE :key"
    assert run.stack.sql(kept, run_id=run.run_id, key="taskiter.checkpoint.%.0") == [(1,)]


if in_dag_file():

    @dag(tags=["steered"])
    def passed_on():
        @task
        def large(x):
            return str(x) + os.urandom(100_000).hex()

        @task
        def forward(values):
            return {"rows": values}

        @task
        def read(forwarded):
            return [value[0] for value in forwarded["rows"]]

        @task
        def read_directly(values):
            return [value[0] for value in values]

        result = large.iterate(x=range(4))
        read(forward(result))
        read_directly(result.map(str))

    passed_on()


def test_a_result_passed_on_outlives_its_pages_and_a_reader_of_lost_pages_fails(dags):
    run = dags.trigger("passed_on").wait()
    assert run.xcom("read") == run.xcom("read_directly") == ["0", "1", "2", "3"]
    last_page = max(key for key in run.xcom_keys("large") if key.startswith("taskiter.page"))
    dags.api("DELETE", f"{run.path}/taskInstances/large/xcomEntries/{last_page}")

    run.clear("read", "read_directly").wait()

    assert run.tries["read"] == 2
    assert run.xcom("read") == ["0", "1", "2", "3"]
    assert run.states["read_directly"] == "failed"
    assert "of the result of large can't be read: it is missing" in run.log("read_directly", 2)
