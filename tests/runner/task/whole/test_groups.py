from taskiter_conformance.stack import in_dag_file

DAGS = "dags/helpers.py"


if in_dag_file():
    # Outputs of a mapped task group, which Airflow 3.3 can't expand over.

    from airflow.sdk import DAG, task, task_group
    from airflow.sdk.exceptions import AirflowSkipException
    from helpers import echo, give, named, shown

    with DAG("a_group_of_one_gives_one_item"):

        @task_group
        def inner(folder):
            return named(give, "row")({"x": folder})

        @task_group
        def group(folder):
            return give([folder, "b"]), inner(folder)

        pair, row = group.expand(folder=["a"])
        shown(
            plain=named(echo, "plain").iterate(x=pair),
            combined=named(echo, "combined").iterate(x=pair.map(len).concat(pair.zip(row))),
            rows=named(echo, "rows").iterate_kwargs(row),
            spread=named(echo, "spread").spread(across=2).iterate(x=pair),
        )


def test_a_group_of_one_gives_one_item(run):
    assert run.xcom("shown") == {
        "plain": "[['a', 'b']]",
        "combined": "[2, (['a', 'b'], {'x': 'a'})]",
        "rows": "['a']",
        "spread": "[['a', 'b']]",
    }


if in_dag_file():
    with DAG("a_group_of_one_gives_one_result"):

        @task
        def read(results, ti):
            pulled = ti.xcom_pull("group.echo")
            return [[list(each) for each in results], [list(each) for each in pulled]]

        @task_group
        def group(numbers):
            result = echo.iterate(x=numbers)
            shown(sibling=named(echo, "sibling").iterate(x=result))
            return result

        results = group.expand(numbers=[[1, 2]])
        read(results)
        shown(sums=named(echo, "sums").iterate(x=results.map(sum)))


def test_a_group_of_one_gives_one_result(run):
    assert run.xcom("read") == [[[1, 2]], [[1, 2]]]
    assert run.xcom("shown") == {"sums": "[3]"}
    assert run.xcom("group.shown[0]") == {"sibling": "[1, 2]"}


if in_dag_file():
    with DAG("a_skipped_instance_of_a_group_gives_nothing"):

        @task
        def skip(x):
            raise AirflowSkipException

        @task(trigger_rule="none_failed")
        def count(results):
            return len(results)

        @task_group
        def group(x):
            skipped = skip(x)
            named(echo, "sibling", trigger_rule="none_failed").iterate(x=skipped)
            return named(echo, "never").iterate(x=skipped)

        results = group.expand(x=[1])
        count(results)
        named(echo, "after", trigger_rule="none_failed").iterate(x=results)


def test_a_skipped_instance_of_a_group_gives_nothing(run):
    assert run.states["group.sibling[0]"] == run.states["after"] == "skipped"
    assert run.xcom("count") == 0
