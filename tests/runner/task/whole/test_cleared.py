import gzip
import json

from taskiter_conformance.proxy import Fault, Proxy
from taskiter_conformance.stack import in_dag_file

READERS = ("forwards", "backwards", "awaited", "late", "echo", "look_up")


def meet(run, place, *tasks):
    """Wait until the tasks have come to a place, and return the function that lets them go on."""
    folder = run.stack.home / f"meeting-{run.run_id}" / place
    run.stack.wait_until(lambda: all((folder / task).exists() for task in tasks), f"{tasks} to be {place}")
    return (folder / "go").touch


if in_dag_file():
    # Readers of a mapped upstream that stop halfway until the test has cleared one of its instances.

    import asyncio
    import os
    import time
    from pathlib import Path

    from airflow.sdk import DAG, get_current_context, task

    os.environ["AIRFLOW__CORE__XCOM_SEQUENCE_CHUNK_SIZE"] = "2"

    def meet(place):
        """Tell the test that this task has come here, and wait until it lets all go on."""
        folder = Path(os.environ["AIRFLOW_HOME"], f"meeting-{os.environ['AIRFLOW_CTX_DAG_RUN_ID']}", place)
        folder.mkdir(parents=True, exist_ok=True)
        (folder / os.environ["AIRFLOW_CTX_TASK_ID"]).touch()
        while not (folder / "go").exists():
            time.sleep(0.05)

    def halfway(value):
        if value in (2, 3):
            meet("halfway")
        return value

    @task
    def forwards(values):
        return [halfway(value) for value in values]

    @task
    def backwards(values):
        return [halfway(value) for value in reversed(values)][::-1]

    @task
    def awaited(values):
        async def read():
            return [halfway(value) async for value in values]

        return asyncio.run(read())

    @task
    def late(values):
        meet("halfway")
        return list(values)

    @task(task_concurrency=1)
    def echo(x):
        return x

    @task(task_concurrency=1)
    def look_up(position, values):
        return halfway(values[position])

    @task
    def listed(results):
        return {name: list(result) for name, result in results.items()}

    with DAG("one_is_missing", tags=["steered"], default_args={"retries": 1}):

        @task
        def number(x):
            if get_current_context()["ti"].try_number > 1:
                meet("running again")
            return x

        numbers = number.expand(x=list(range(6)))
        listed(
            {
                **{reader.function.__name__: reader(numbers) for reader in (forwards, backwards, awaited, late)},
                "echo": echo.iterate(x=numbers.map(halfway)),
                "look_up": look_up.partial(values=numbers).iterate(position=range(6)),
            }
        )


def test_readers_fail_while_a_cleared_instance_has_no_value_and_their_retries_are_exact(dags):
    run = dags.trigger("one_is_missing")
    read_on = meet(run, "halfway", *READERS)
    run.clear("number[1]")
    finish = meet(run, "running again", "number")
    read_on()
    for reader in READERS:
        run.wait_for(reader, "up_for_retry", "success")
    finish()
    assert run.wait().xcom("listed") == {reader: [0, 1, 2, 3, 4, 5] for reader in READERS}
    for reader in READERS:
        assert "the values of number changed while this task read them" in run.log(reader, 1)


if in_dag_file():
    with DAG("as_many_as_before", tags=["steered"]):

        @task
        def number(x, without):
            return None if x == without[get_current_context()["ti"].try_number - 1] else x

        forwards.override(task_id="of_the_same")(
            number.override(task_id="same").partial(without=[9, 9]).expand(x=[1, 2, 3])
        )
        swapped = number.override(task_id="swapped").partial(without=[6, 1]).expand(x=[1, 2, 4, 5, 6])
        forwards.override(task_id="of_others")(swapped)

    with DAG("stored_by_the_test", tags=["steered"]):

        @task
        def first(values):
            return len(values[0])

        @task
        def lengths(values):
            return [len(value) for value in values]

        texts = task(halfway, task_id="text").expand(value=list(range(5)))
        first(texts)
        lengths(texts)


def test_instances_that_run_again_between_two_chunks_give_an_exact_result_or_an_error(dags):
    run = dags.trigger("as_many_as_before")
    read_on = meet(run, "halfway", "of_the_same", "of_others")
    cleared = ("same[0]", "swapped[0]", "swapped[4]")
    run.clear(*cleared)
    for instance in cleared:
        run.wait_for(instance, "success", try_number=2)
    read_on()
    assert run.wait().xcom("of_the_same") == [1, 2, 3]
    assert run.states["of_others"] == "failed"
    assert "the values of swapped changed while this task read them" in run.log("of_others")


def with_texts(dags, length):
    run = dags.trigger("stored_by_the_test", held=True)
    for index in range(5):
        entry = {"key": "return_value", "value": "x" * length, "map_index": index}
        dags.api("POST", f"{run.path}/taskInstances/text/xcomEntries", json=entry)
    return run


def count_values(response):
    is_packed = response.headers.get("content-encoding") == "gzip"
    return len(json.loads(gzip.decompress(response.body) if is_packed else response.body))


def test_the_first_of_large_values_is_fetched_alone(dags):
    run, counts = with_texts(dags, 600_000), []
    with Proxy(dags.url) as proxy:
        proxy.add(Fault("*/xcoms/*/text/*", edit=lambda _, response: counts.append(count_values(response))))
        run.execute("first", api_url=proxy.url).wait()
    assert counts == [1]
    assert run.xcom("first") // 100 == 6000


def test_a_chunk_that_times_out_is_fetched_in_smaller_parts(dags):
    def hold_large_replies(exchange, response):
        if count_values(response) > 1:
            dags.wait_until(lambda: proxy.exchanges("*/slice")[-1] is not exchange or supervisor.poll() is not None)

    run = with_texts(dags, 1000)
    impatient = {"AIRFLOW__WORKERS__EXECUTION_API_TIMEOUT": "5", "AIRFLOW__WORKERS__EXECUTION_API_RETRIES": "1"}
    with Proxy(dags.url) as proxy:
        proxy.add(Fault("*/slice", edit=hold_large_replies))
        supervisor = run.execute("lengths", api_url=proxy.url, env=impatient)
        supervisor.wait()
    assert "ReadTimeout" in dags.output("supervisor")
    assert [length // 100 for length in run.xcom("lengths")] == [10] * 5
