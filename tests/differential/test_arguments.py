import pytest

from taskiter_conformance.stack import in_dag_file

DAGS = "dags/both_ways.py"
WAYS = ("sync", "async", "process")


@pytest.fixture(scope="module")
def dags(dags, users):
    return dags


def test_each_item_has_its_own_objects_arrays_and_hooks(runs):
    expanded = runs("changed_arguments_expand").xcom("results")["sync"]
    assert expanded == repr([[[1], 1.0, "POST!", "user 1"], [[2], 2.0, "POST!", "user 2"]])
    assert runs("changed_arguments_iterate").xcom("results") == dict.fromkeys(WAYS, expanded)


if in_dag_file():
    # Dags whose items change their arguments, and sources that change what they have yielded.

    import io
    import itertools
    from contextlib import suppress
    from xml.etree.ElementTree import iterparse

    import numpy
    from airflow.providers.http.hooks.http import HttpHook
    from airflow.providers.sqlite.hooks.sqlite import SqliteHook
    from airflow.sdk import DAG, task
    from both_ways import both_ways, collect

    from taskiter_runner import ItemPolicy, source

    IN_A_PROCESS = {"item_policy": ItemPolicy(run_in="process")}

    class Query:
        def __init__(self):
            self.filters = []

    def three_ways(function, **options):
        async def awaited(x, given):
            return function(x, given)

        return [
            task(function, task_id="sync", **options),
            task(awaited, task_id="async", **options),
            task(function, task_id="process", **options | IN_A_PROCESS),
        ]

    def narrow(x, given):
        given["query"].filters.append(x)
        given["array"][0] += x
        given["api"].method += "!"
        user = given["db"].get_first("SELECT name FROM users WHERE id = ?", [x])[0]
        return [given["query"].filters, float(given["array"].sum()), given["api"].method, user]

    @both_ways()
    def changed_arguments(over):
        given = {"query": Query(), "array": numpy.zeros(100_000), "api": HttpHook(), "db": SqliteHook("users_db")}
        given["db"].log.debug("A hook that has logged holds its logger")
        targets = [task(narrow, task_id="sync")] if over.method == "expand" else three_ways(narrow, task_concurrency=1)
        collect(*[over(each.partial(given=given), x=[1, 2]) for each in targets])

    def widen(x, given):
        with suppress(Exception):
            given.append(x)
            given.remove(x)

    with DAG("a_large_list_that_is_changed_and_changed_back_fails_the_task"):
        for target in three_ways(widen):
            target.partial(given=list(range(1000))).iterate(x=["a", "b"])


def test_a_large_list_that_is_changed_and_changed_back_fails_the_task(run):
    assert {each["state"] for each in run.instances.values()} == {"failed"}
    for way in WAYS:
        assert f"an item of {way} tried to change the argument 'given'" in run.log(way)


if in_dag_file():

    @source
    def moving_values():
        query, buffer = Query(), bytearray(1)
        rows = (each for _, each in iterparse(io.StringIO("<a><b>1</b><b>2</b></a>")) if each.tag == "b")
        for (_, group), element in zip(itertools.groupby("abb"), rows, strict=True):
            query.filters[:], buffer[0] = [element.text], int(element.text)
            yield group, element, query, buffer
            element.clear()

    def read(x, given):
        group, element, query, buffer = x
        return [list(group), element.text, query.filters, buffer[0]]

    with DAG("a_sources_values_are_as_they_were_when_yielded"):
        collect(*[each.partial(given=None).iterate(x=moving_values()) for each in three_ways(read)])


def test_a_sources_values_are_as_they_were_when_yielded(run):
    assert run.xcom("results") == dict.fromkeys(WAYS, repr([[["a"], "1", ["1"], 1], [["b", "b"], "2", ["2"], 2]]))
