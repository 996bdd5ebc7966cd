"""What stock MySQL and a stock proxy take. ``make test-mysql`` runs this folder on MySQL."""

import asyncio

import httpx

from taskiter_conformance.proxy import Fault
from taskiter_conformance.stack import in_dag_file
from taskiter_runner.report.rest import Rest

DAGS = "dags/noise.py"

MOST_BYTES = 200_000


def noted(run, what):
    return sorted((run.stack.home / f"{run.run_id}.{what}").read_text().split())


def execute(run, task, proxy):
    run.execute(task, api_url=proxy.url).wait()
    return run.states[task]


def finished(run):
    """Let the scheduler run what is left of a held run."""
    run.stack.api("PATCH", f"/dags/{run.dag_id}", json={"is_paused": False})
    return run.wait()


def report_of(run, task):
    async def read():
        async with httpx.AsyncClient(base_url=run.stack.url, headers=run.stack.http.headers, trust_env=False) as client:
            return await Rest(client).report(run.instances[task])

    return asyncio.run(read())


if in_dag_file():
    import resource

    from airflow.sdk import Asset, dag, get_current_context, task
    from noise import noise, note

    from taskiter_runner import ItemPolicy

    LENGTHS = [100] * 3000 + [1_200_000, 100]
    EXPORT = Asset("export")

    def is_whole(result):
        return list(result) == [noise(index, length) for index, length in enumerate(LENGTHS)]

    @dag(tags=["steered"])
    def large_results():
        @task(retries=1)
        def work(length, ti):
            if ti.index == len(LENGTHS) - 1 and ti.try_number == 1:
                raise ValueError("the last item fails once")
            return noise(ti.index, length)

        @task
        def forward(result):
            return {"rows": result}

        @task(retries=1)
        def forward_in_an_item(result, is_last, ti):
            if is_last and ti.try_number == 1:
                raise ValueError("the last item fails once")
            return None if is_last else result

        @task
        def read(result, forwarded, by_item):
            return [is_whole(result), is_whole(forwarded["rows"]), is_whole(by_item[0])]

        result = work.iterate(length=LENGTHS)
        read(result, forward(result), forward_in_an_item.partial(result=result).iterate(is_last=[False, True]))

    large_results()


def test_large_results_are_resumed_read_passed_on_and_cleared_in_small_values(dags, largest, state_keys):
    run = dags.trigger("large_results").wait()
    assert run.xcom("read") == [True, True, True]
    assert "3,001 outcomes stored by earlier tries" in run.log("work", 2)
    assert "1 outcome" in run.log("forward_in_an_item", 2)
    assert not [key for key in state_keys(run) if "checkpoint" in key]
    assert run.clear("work", "read").wait().state == "success"
    assert (run.tries["work"], run.tries["forward"], run.tries["read"]) == (3, 1, 2)
    assert run.xcom("read") == [True, True, True]
    assert largest(run) <= MOST_BYTES


if in_dag_file():

    @dag(tags=["steered"])
    def many_failures():
        @task(retries=1, retry_delay=3600, item_policy=ItemPolicy(label="{text}"))
        def untolerated(text):
            raise type(f"Error{ord(text[0]) % 20}", (Exception,), {})(text)

        @task(item_policy=ItemPolicy(tolerated_failures="100%"))
        def tolerated(x):
            raise ValueError(noise(x, 200))

        @task
        def texts():
            return list(range(600))

        @task
        def read(result):
            return [failure.error for failure in result.failures] == [
                f"ValueError: {noise(x, 200)}" for x in range(1500)
            ]

        untolerated.iterate(text=texts().map(lambda x: "".join(chr(0x20000 + ord(c) * ord(d)) for c, d in _pairs(x))))
        read(tolerated.iterate(x=range(1500)))

    def _pairs(seed):
        return zip(noise(seed, 2000), noise(-seed - 1000, 2000), strict=True)

    @dag(tags=["steered"])
    def large_summaries():
        @task(outlets=[EXPORT])
        def work(x, outlet_events):
            outlet_events[EXPORT].extra = {"detail": noise(x, 30_000)}
            return x

        @task
        def read(result):
            return list(result)

        read(work.spread(across=2).iterate(x=range(20)))

    large_summaries()

    @dag(tags=["steered"])
    def with_callbacks():
        @task(retries=1, task_concurrency=1, on_success_callback=lambda context: note(context, "callbacks"))
        def work(x, ti, dag_run):
            note(get_current_context(), "items")
            if x == dag_run.conf.get("fails_once") and ti.try_number == 1:
                raise ValueError("it fails once")
            return noise(x, dag_run.conf["length"])

        @task
        def read(result, dag_run):
            return list(result) == [noise(x, dag_run.conf["length"]) for x in range(3)]

        read(work.iterate(x=range(3)))

    with_callbacks()

    @dag(tags=["steered"])
    def quick_large_results():
        @task(task_concurrency=2)
        def work(x, ti):
            ti.xcom_push("peak", resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
            return "x" * 5_000_000

        @task
        def peak(ti):
            return max(ti.xcom_pull("work", key="peak"))

        work.iterate(x=range(80)) >> peak()

    quick_large_results()


def test_large_results_do_not_pile_up_in_memory(dags):
    assert dags.trigger("quick_large_results").wait().xcom("peak") < 400e6


if in_dag_file():
    many_failures()


def test_many_failures_and_their_report_are_stored_whole_in_small_values(dags, largest, state_keys):
    run = dags.trigger("many_failures").wait_for("read", "success", "failed", "upstream_failed")
    run.wait_for("untolerated", "up_for_retry")
    report = report_of(run, "untolerated")
    size, keys = largest(run), [*run.xcom_keys("untolerated"), *state_keys(run)]
    run.mark("untolerated", "failed")
    run.wait()
    assert size <= MOST_BYTES
    assert {"taskiter.report.1", "taskiter.try-1.1"} & set(keys)  # On Airflow 3.4 the XComs have gone with their try.
    assert run.xcom("read") is True
    assert list(report.failed_indexes()) == list(range(600))
    assert len(report.failures) > 60
    assert sum(cause.count for cause in report.causes) == 600


def test_large_summaries_of_shares_are_collected(dags, largest):
    run = dags.trigger("large_summaries").wait()
    assert run.xcom("read") == list(range(20))
    assert dags.sql("SELECT count(*) FROM asset_event WHERE source_run_id = :run", run=run.run_id) == [(20,)]
    assert largest(run) <= MOST_BYTES


def test_a_task_resumes_behind_a_body_limit_of_1_mib(dags, proxy, refuse):
    refuse(lambda exchange: len(exchange.body) > 2**20)
    run = dags.trigger("with_callbacks", {"length": 1_200_000, "fails_once": 2}, held=True)
    assert [execute(run, "work", proxy) for _ in range(2)] == ["up_for_retry", "success"]
    assert finished(run).xcom("read") is True
    assert noted(run, "items") == ["1:0", "1:1", "1:2", "2:2"]
    assert noted(run, "callbacks") == ["1:0", "1:1", "2:2"]
    assert not [exchange for exchange in proxy.exchanges() if exchange.status == 413]


def test_writes_that_a_lower_limit_refuses_are_made_in_smaller_pieces(dags, proxy, refuse):
    refuse(lambda exchange: len(exchange.body) > 64_000)
    run = dags.trigger("with_callbacks", {"length": 100_000, "fails_once": 2}, held=True)
    assert [execute(run, "work", proxy) for _ in range(2)] == ["up_for_retry", "success"]
    assert finished(run).xcom("read") is True
    assert noted(run, "items") == ["1:0", "1:1", "1:2", "2:2"]


def test_a_task_with_a_success_callback_succeeds_though_every_checkpoint_is_refused(dags, proxy, refuse):
    refuse(lambda exchange: exchange.route.startswith("PUT") and "/taskiter.checkpoint" in exchange.route)
    run = dags.trigger("with_callbacks", {"length": 10}, held=True)
    assert execute(run, "work", proxy) == "success"
    assert finished(run).xcom("read") is True
    assert noted(run, "callbacks") == ["1:0", "1:1", "1:2"]
    assert run.log("work").count("have no checkpoint, and a retry would run them again") == 1


def test_slow_storing_is_shown_and_a_slow_clean_up_outlasts_the_overtime(dags, proxy, state_keys):
    proxy.add(Fault("POST */taskiter.page*", delay=0.5))
    proxy.add(Fault("DELETE */taskiter.checkpoint*", delay=1.0))
    run = dags.trigger("with_callbacks", {"length": 600_000}, held=True)
    settings = {"AIRFLOW__CORE__TASK_SUCCESS_OVERTIME": "0.2", "AIRFLOW__WORKERS__MIN_HEARTBEAT_INTERVAL": "1"}
    run.execute("work", api_url=proxy.url, env=settings).wait()
    assert not [key for key in state_keys(run) if "checkpoint" in key]
    assert any(b"storing results, with " in each.body for each in proxy.exchanges("POST */taskiter.report"))
    assert finished(run).xcom("read") is True
