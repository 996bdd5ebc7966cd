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
        return [failure.error for failure in result.failures] == [f"ValueError: {noise(x, 200)}" for x in range(1500)]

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


large_results()
quick_large_results()
many_failures()
large_summaries()
with_callbacks()
