"""Dags that run once, for all the tests that only read."""

import datetime
import logging
import random
import time
import traceback

from airflow.sdk import DAG, task, task_group
from airflow.sdk.exceptions import AirflowSkipException
from airflow.sdk.log import mask_secret

from taskiter_runner import ItemPolicy, source

ODD_NAMES = {
    5: "<img src=x onerror=top.hacked=1>",
    6: "=1+1",
    10: "a;=1+1",
    11: "-5",
    7: "山田太郎",
    9: "Émile",
    1001: "room 12",
    1998: "twin",
}
ODD_NAMES[1999] = "twin"
MISSING = ["email", *["phone"] * 30, *["zip"] * 9]
IDS = [7, 8, 401, 402, 403, 404, 425, 500, 503, 9000]


@task
def numbers(count):
    return list(range(count))


@task(task_concurrency=4, item_policy=ItemPolicy(key="u{user[id]}", label="{user[name]}"))
def greet(user):
    if user["id"] % 4:
        raise ValueError(f"cannot greet {user['name']}")
    return {"greeting": f"hello {user['name']}"}


@task(task_concurrency=1)
def causes(n):
    if n < 40:
        return {}[MISSING[n]]
    if n < 50:
        return {}[IDS[n - 40]]
    raise ConnectionError("the service answered " + "<body>" * 700)


@task(task_concurrency=4, item_policy=ItemPolicy(keep_inputs="all", tolerated_failures=4, retries=1, retry_delay=0))
def talk(n, login):
    print(f"printed {n}\nsecond line {n}")
    logging.getLogger("mine").info("logged %d\n  continued %d", n, n)
    if n == 2:
        raise AirflowSkipException("it has opted out")
    if n == 3:
        mask_secret(secret := 'sword"fish-' + str(n))
        return f"the word is {secret}"
    if n > 15:
        try:
            int("x")
        except ValueError:
            traceback.print_exc()
            logging.getLogger("mine").exception("it went wrong")
        raise LookupError(f"no row {n}")
    return {"on": datetime.date(2030, 1, 2), "pair": (n, "<b>bold</b>"), "api_key": f"key-of-{n}"}


@task
def echo(n):
    return n


@task(task_concurrency=4, item_policy=ItemPolicy(key="{name}", tolerated_failures=1))
def lookup(name):
    if name == "1234":
        raise ValueError("the service answered " + "<div>" * 400 + " quota exhausted " + "</div>" * 400)


@task
def text(kind):
    at = datetime.datetime(2030, 1, 2, 3, 4, tzinfo=datetime.UTC)
    if kind == "long":  # It takes 34 KB, and does not compress.
        return "".join(map(chr, random.Random(0).choices(range(0x4E00, 0x9FA0), k=11_400)))
    return {"max_tokens": 512, "secretary": "Ann", "token": "hunter", "at": at}


@task(item_policy=ItemPolicy(batch_size=1000))
def chatter(sku):
    for each in sku:
        print("pricing", each)
    return [AirflowSkipException("sold out") if each == "sku-1" else None for each in sku]


@task_group
def checked(n):
    @task
    def check(n):
        raise AirflowSkipException(f"{n} is too small")

    return echo(check(n))


@source
def broken():
    yield from range(3)
    raise ConnectionError("page 2 did not come")


@task(execution_timeout=datetime.timedelta(seconds=3))
def endless(n):
    time.sleep(600 * n)


with DAG("finished"):
    lookup.iterate(name=[*map(str, range(19_998, -1, -1)), "k" * 250 + "/and-the-end.pdf"])
    text.iterate(kind=["fields"])
    text.override(task_id="japanese").iterate(kind=["long"])
    chatter.iterate(sku=[f"sku-{n}" for n in range(1000)])
    echo.override(task_id="cut_short").iterate(n=broken())
    checked.iterate(n=[1])
    endless.iterate(n=[0, 1])
    users = [{"id": n, "name": ODD_NAMES.get(n, f"user{n}")} for n in range(2000)]
    greet.iterate(user=users) >> echo.override(task_id="after").iterate(n=[1])
    causes.iterate(n=range(51))
    talk.iterate_kwargs([{"n": n, "login": {"user": "ann", "password": f"hunter-{n}"}} for n in range(20)])
    echo.override(task_id="empty").iterate(n=numbers(0))
    echo.override(task_id="few").spread(across=2).iterate(n=[1])
    echo.override(task_id="unreadable").iterate(n=echo.override(task_id="scalar")(5))


@task(task_concurrency=4, item_policy=ItemPolicy(batch_size=5000, label="order {n}", tolerated_failures=10))
def load(n):
    print("loading from", n[0])
    return [ValueError("too heavy") if each == 987_654 else each % 10 for each in n]


with DAG("million"):
    load.iterate(n=range(1_000_000))
