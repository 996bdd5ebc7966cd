import inspect

from airflow.sdk import dag, task

import comms


@dag
def orders():
    @task(retries=1, task_concurrency=2, queue="shop")
    def price(order, ti=None):
        if order == 2 and ti.try_number == 1:
            raise ValueError("the first try fails")
        return [comms.greet(order), ti.try_number]

    @task
    def collect(prices):
        return {"prices": list(prices), "read by": inspect.getfile(type(prices))}

    collect(price.iterate(order=[1, 2, 3]))


orders()
