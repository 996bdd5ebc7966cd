from airflow.sdk import DAG, task


@task(task_concurrency=8)
def price(cents):
    return cents / 100


@task
def total(prices):
    return sum(prices)


def test_one_item_is_a_call_of_the_function():
    assert price.function(250) == 2.5


def test_a_list_stands_in_for_a_result():
    assert total.function([2.5, 1.0]) == 3.5


def test_the_dag_is_wired_as_meant():
    with DAG("prices") as dag:
        total(price.iterate(cents=[250, 100]))
    assert dag.get_task("price").downstream_task_ids == {"total"}
