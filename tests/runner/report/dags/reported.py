import asyncio
import logging
import sys
import time

import structlog
from airflow.sdk import Variable, dag, task
from airflow.sdk.log import mask_secret

from taskiter_runner import ItemPolicy


@dag
def mixed():
    @task(task_concurrency=4, item_policy=ItemPolicy(label="user {n}"))
    def fetch(n):
        if n == 150:
            mask_secret("swordfish-" + str(n))
            raise PermissionError(f"the key swordfish-{n} was refused")
        if n % 20 == 7:
            raise LookupError(f"no user {n}")
        return n

    @task(task_concurrency=8, item_policy=ItemPolicy(label="{n}%s"))
    def talk(n):
        print("printed", n, "a\nsecond line", n)
        print("complained", n, file=sys.stderr)
        logging.getLogger("mine").info("logged %d", n)
        structlog.get_logger().info(f"structured {n}")

    @task(task_concurrency=8)
    async def murmur(n):
        await asyncio.to_thread(print, "from a thread", n)
        print("unfinished", n, end="")

    @task(retries=1)
    def flaky(n, ti):
        if n == 3 and ti.try_number == 1:
            raise ValueError("not yet")
        return n

    @task
    def plain():
        pass

    fetch.iterate(n=range(200))
    talk.iterate(n=range(40))
    murmur.iterate(n=range(20))
    flaky.iterate(n=range(5))
    plain()


@dag
def spread():
    @task
    def split(n):
        if n in (0, 27):
            raise ValueError(f"no {n}")

    split.spread(across=3).iterate(n=range(30))


@dag
def private():
    @task
    def secret(n):
        return n

    secret.iterate(n=range(3))


@dag(tags=["steered"])
def waiting():
    @task(retries=1, retry_delay=3600, task_concurrency=1)
    def gated(n):
        while n == 3 and Variable.get("gate", "shut") == "shut":
            time.sleep(0.1)
        if n == 4:
            raise ValueError("always")

    gated.iterate(n=range(5))


mixed()
spread()
private()
waiting()
