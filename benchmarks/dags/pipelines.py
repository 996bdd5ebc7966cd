"""Each object is got from S3, parsed in a process, sent to an API in a batch, and inserted: in five ways."""

import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import islice
from queue import Queue

import object_steps as steps
from airflow.sdk import DAG, TaskGroup, task, task_group
from common import check, numbers
from object_steps import BATCH_SIZE, CALLS, GETS, IN_FLIGHT, INSERTS, PARSERS, opened

from taskiter_runner import ItemPolicy, resource

URL = "{{ dag_run.conf['url'] }}"

client = resource(steps.s3_client)
session = resource(per="thread")(steps.api_session)
db = resource(per="thread")(steps.warehouse)

get = task(steps.get, task_concurrency=GETS)
parse = task(steps.parse, task_concurrency=PARSERS, item_policy=ItemPolicy(run_in="process"))
call = task(steps.call, task_concurrency=CALLS, item_policy=ItemPolicy(batch_size=BATCH_SIZE))
insert = task(steps.insert, task_concurrency=INSERTS)

with DAG("pipeline"):

    @task_group(task_concurrency=IN_FLIGHT)
    def work(x):
        text = get.override(do_xcom_push=False)(x, client())
        return insert(call(parse(text), session=session(), url=URL), db())

    check(work.iterate(x=numbers()))

with DAG("pipeline_chained"):
    items = numbers()
    with TaskGroup("work"):
        parsed = parse.iterate(text=get.partial(client=client()).iterate(x=items))
        answered = call.partial(session=session(), url=URL).iterate(row=parsed)
        inserted = insert.partial(db=db()).iterate(row=answered)
    check(inserted)

with DAG("pipeline_expanded"):

    @task(task_id="get")
    def get_one(x):
        with opened(steps.s3_client) as client:
            return steps.get(x, client)

    @task(task_id="call")
    def call_for_one(row, url):
        with opened(steps.api_session) as session:
            return steps.call([row], session, url)[0]

    @task(task_id="insert")
    def insert_one(row):
        with opened(steps.warehouse) as db:
            return steps.insert(row, db)

    @task_group
    def work(x):
        return insert_one(call_for_one(task(steps.parse)(get_one(x)), URL))

    check(work.expand(x=numbers()))


# -- The peers, each in one plain task

QUEUE_SIZE = IN_FLIGHT // 4


@contextmanager
def peers_steps(url):
    """Yield the processes to parse in, and the three other steps with the same clients as the resources give."""
    with ProcessPoolExecutor(PARSERS) as processes, ExitStack() as clients:
        processes.submit(int).result()  # Forks the workers before there are threads.
        of_thread = threading.local()

        def own(generator):
            if generator not in vars(of_thread):
                vars(of_thread)[generator] = clients.enter_context(opened(generator))
            return vars(of_thread)[generator]

        yield (
            processes,
            partial(steps.get, client=clients.enter_context(opened(steps.s3_client))),
            lambda rows: steps.call(rows, own(steps.api_session), url),
            lambda row: steps.insert(row, own(steps.warehouse)),
        )


def stage(function, values, width):
    """Start threads that take the values and fill a bounded queue with results. Return an iterator over that."""
    results, taking, end = Queue(QUEUE_SIZE), threading.Lock(), object()

    def worker():
        try:
            while True:
                with taking:
                    value = next(values, end)
                if value is end:
                    return
                results.put(function(value))
        finally:
            results.put(end)  # Also after an error, which the check then finds as a missing result.

    for _ in range(width):
        threading.Thread(target=worker, daemon=True).start()
    return (result for _ in range(width) for result in iter(results.get, end))


with DAG("pipeline_by_hand"):

    @task
    def work(items, url):
        with peers_steps(url) as (processes, get, call, insert):
            texts = stage(get, iter(items), GETS)
            rows = stage(lambda text: processes.submit(steps.parse, text).result(), texts, PARSERS)
            batches = stage(call, iter(lambda: list(islice(rows, BATCH_SIZE)), []), CALLS)
            return sorted(stage(insert, (row for batch in batches for row in batch), INSERTS))

    check(work(numbers(), URL))

with DAG("pipeline_spdl"):

    @task
    def work(items, url):
        from spdl.pipeline import PipelineBuilder

        with peers_steps(url) as (processes, get, call, insert):
            # Threads of their own for the steps that connect, so that there are as many connections as on the others.
            pipeline = (
                PipelineBuilder()
                .add_source(items)
                .pipe(get, concurrency=GETS)
                .pipe(steps.parse, concurrency=PARSERS, executor=processes)
                .aggregate(BATCH_SIZE)
                .pipe(call, concurrency=CALLS, executor=ThreadPoolExecutor(CALLS))
                .disaggregate()
                .pipe(insert, concurrency=INSERTS, executor=ThreadPoolExecutor(INSERTS))
                .add_sink(QUEUE_SIZE)
                .build(num_threads=GETS, max_failures=0)
            )
            with pipeline.auto_stop():
                return sorted(pipeline)

    check(work(numbers(), URL))
