import pytest

from taskiter_conformance.stack import in_dag_file
from taskiter_runner.report.format import decode


@pytest.fixture
def unknown(runs):
    return runs("an_input_of_unknown_length")


def test_items_start_before_the_length_is_known_and_a_percentage_is_judged_at_the_end(unknown):
    assert unknown.xcom("of_tolerant") == [4995, sum(range(5000)) - sum(range(999, 5000, 1000)), 5]
    assert "Iterating tolerant: an input of unknown length" in unknown.log("tolerant")
    report = decode(unknown.xcom("tolerant", "taskiter.report"))
    assert (report.total, report.is_total_known, report.map.cell_size) == (5000, True, 8)
    assert [cell for cell, count in enumerate(report.map.failed) if count] == [x // 8 for x in range(999, 5000, 1000)]


def test_a_retry_over_a_shorter_input_keeps_no_outcome_from_beyond_its_end(unknown):
    assert unknown.xcom("of_shrinking") == [10, 45, 0]
    assert "10 kept from earlier tries" in unknown.log("shrinking", 2)


def test_no_items_is_a_skip_and_fail_fast_ends_an_endless_input(unknown):
    assert (unknown.states["empty"], unknown.states["endless"]) == ("skipped", "failed")
    assert "items so far failed" in unknown.log("endless")


if in_dag_file():
    # Inputs whose length is not known, and many async items that wait on Airflow.

    import asyncio
    import threading

    from airflow.sdk import Connection, dag, task

    from taskiter_runner import ItemPolicy
    from taskiter_runner.inputs.items import Items, Product

    def of_unknown_length(output, values):
        """Have an iterated task take its ``x`` from ``values(ti)``. No public input is of this kind."""

        class Unknown(Product):
            def open(self, context, check_stop):
                return Items(None, lambda _: (({"x": x}, (), None) for x in values(context["ti"])))

        recipe = output.operator.recipe
        object.__setattr__(recipe, "inputs", Unknown(recipe.inputs.value))
        return output

    @task(trigger_rule="all_done")
    def shown(result):
        return [len(result), sum(result), len(result.failures)]

    @dag
    def an_input_of_unknown_length():
        started = threading.Event()

        def work(x):
            started.set()
            assert x % 1000 != 999
            return x

        def streamed(ti):
            yield 0
            assert started.wait(60)
            yield from range(1, 5000)

        def shorter_in_the_retry(ti):
            yield from range(1200 if ti.try_number == 1 else 10)

        def over(name, values, **options):
            return of_unknown_length(task(work, task_id=name, **options).iterate(x=[0]), values)

        tolerant = over("tolerant", streamed, item_policy=ItemPolicy(tolerated_failures="0.1%", fail_fast=True))
        shown.override(task_id="of_tolerant")(tolerant)
        shown.override(task_id="of_shrinking")(over("shrinking", shorter_in_the_retry, retries=1))
        over("empty", lambda ti: ())
        over("endless", lambda ti: range(10**9), item_policy=ItemPolicy(fail_fast=True))

    an_input_of_unknown_length()

    WIDTH = 200

    @dag(tags=["steered"])
    def waiting_on_airflow():
        @task
        def text(x):
            return str(x) * 10_000

        iterated = text.override(task_id="iterated").iterate(x=range(2))
        mapped = text.override(task_id="mapped").expand(x=range(2))
        threads = set()

        @task(task_concurrency=WIDTH)
        async def work(x, iterated, mapped, ti, task_state_store):
            read = [
                lambda: iterated.aget(1),
                lambda: mapped.aget(1),
                lambda: ti.axcom_pull("iterated", map_indexes=1),
                lambda: task_state_store.aget("absent", "1"),
                lambda: Connection.async_get(f"service_{x % 25}"),
            ][x % 5]()
            if x == WIDTH - 1:
                iterated[0], mapped[0]  # A sync reader blocks the loop while async ones are reading.
            value = await read
            await asyncio.sleep(0)
            threads.update(
                each.name
                for each in threading.enumerate()
                if each.name.startswith(("taskiter-requests", "taskiter-lookup", "taskiter-read_", "taskiter-item"))
            )
            return [getattr(value, "host", value)[0], sorted(threads)]

        @task
        def last(results):
            return [sorted({first for first, _ in results}), max((names for _, names in results), key=len)]

        last(work.partial(iterated=iterated, mapped=mapped).iterate(x=range(WIDTH)))

    waiting_on_airflow()


def test_async_items_wait_on_airflow_with_no_thread_each(dags):
    for number in range(4, 25, 5):
        dags.set_connection(f"service_{number}", "generic", host="127.0.0.1")
    threads = ["taskiter-requests-loop", "taskiter-requests_0"]  # The second has looked at the upstreams' runs.
    assert dags.trigger("waiting_on_airflow").wait().xcom("last") == [["1"], threads]
