from taskiter_conformance.stack import in_dag_file

DAGS = "dags/both_ways.py"


if in_dag_file():
    # Libraries that start threads while the file is parsed, and items that hold the GIL.

    import re
    import threading
    from concurrent.futures import ThreadPoolExecutor
    from datetime import timedelta

    from airflow.sdk import Variable, get_parsing_context, task
    from both_ways import both_ways, collect

    from taskiter_runner import ItemPolicy

    RUNNING = get_parsing_context().dag_id or ""
    NO_HANG = {"execution_timeout": timedelta(seconds=120)}

    if RUNNING.startswith("polars"):
        import polars

        PRICES = polars.DataFrame({"k": [1, 2, 1] * 1000, "v": [1, 2, 3] * 1000}).sort("k")

    if RUNNING.startswith("grpc"):
        import grpc

        SERVER = grpc.server(ThreadPoolExecutor(1))
        SERVER.add_registered_method_handlers(
            "echo", {"loud": grpc.unary_unary_rpc_method_handler(lambda x, _: x.upper())}
        )
        CHANNEL = grpc.insecure_channel(
            f"127.0.0.1:{SERVER.add_insecure_port('127.0.0.1:0')}", [("grpc.enable_http_proxy", 0)]
        )
        SERVER.start()
        CHANNEL.unary_unary("/echo/loud")(b"")

    def in_processes(over, **policy):
        if over.method == "expand":
            return {}
        return {"task_concurrency": 1, "item_policy": ItemPolicy(run_in="process", **policy)}

    @both_ways(params={"unit": "EUR"})
    def polars_at_the_top(over):
        class Flaky(Exception):
            pass

        failed = []

        @task(**NO_HANG, **in_processes(over, retries=1, retry_delay=0, retry_on=Flaky))
        def total(k, lock, unit, ti=None):
            if over.method == "iterate" and not failed:
                failed.append(k)
                raise Flaky
            print("adding up")
            with lock:
                sums = dict(PRICES.lazy().group_by("k").agg(polars.col("v").sum()).collect().rows())
            return [ti.map_index, sums[k], unit, Variable.get("absent", default="asked")]

        collect(over(total.partial(lock=threading.Lock(), unit="{{ params.unit }}"), k=[1, 2]))


def test_workers_can_use_polars_after_the_dag_file_has(same):
    seen = same("polars_at_the_top")
    assert seen.results == {"total": "[[0, 4000, 'EUR', 'asked'], [1, 2000, 'EUR', 'asked']]"}
    assert "total[1]: adding up" in seen.run.log("total").splitlines()


if in_dag_file():

    @both_ways()
    def grpc_at_the_top(over):
        @task(**NO_HANG, **in_processes(over))
        async def shout(word):
            return CHANNEL.unary_unary("/echo/loud")(word.encode()).decode()

        collect(over(shout, word=["a", "b"]))


def test_workers_can_use_a_grpc_channel_that_the_dag_file_has_opened(same):
    assert same("grpc_at_the_top").results == {"shout": "['A', 'B']"}


if in_dag_file():

    @both_ways()
    def backtracking(over):
        def match(text):
            return bool(re.fullmatch(r"(a+)+", text))

        limit, texts = {"execution_timeout": timedelta(seconds=2)}, ["a" * 60 + "!"]
        over(task(match, task_id="in_a_thread", **limit), text=texts)
        over(task(match, task_id="in_a_process", **limit, **in_processes(over)), text=texts)


def test_execution_timeout_ends_a_regular_expression_that_backtracks(same):
    assert same("backtracking").states == {"in_a_thread": "failed", "in_a_process": "failed"}
