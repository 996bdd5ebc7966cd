import gzip
import json

from taskiter_conformance.proxy import Fault, Proxy

DAGS = "dags/cleared.py"

READERS = ("forwards", "backwards", "awaited", "late", "echo", "look_up")


def meet(run, place, *tasks):
    """Wait until the tasks have come to a place, and return the function that lets them go on."""
    folder = run.stack.home / f"meeting-{run.run_id}" / place
    run.stack.wait_until(lambda: all((folder / task).exists() for task in tasks), f"{tasks} to be {place}")
    return (folder / "go").touch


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
