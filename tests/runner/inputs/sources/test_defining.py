import asyncio
import copy
import json
import subprocess
import sys
from contextlib import aclosing

import pytest
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import DAG, BaseOperator, task
from airflow.serialization.serialized_objects import DagSerialization

from taskiter_runner import ItemPolicy, resource, source


@source
def numbers(start=0, step=None):
    yield from range(start, 3)


@source
async def anumbers(session=None):
    yield session


@source
def needs(since):
    yield since


@resource
def client(url=None):
    yield url


@resource(per="thread")
def cursor(of=None):
    yield of


@resource
async def session(of=None):
    yield of


@task
def work(x, y=None):
    return x


@task
async def awork(x, y=None):
    return x


@task
def listed():
    return [1]


class Untemplated(BaseOperator):
    def __init__(self, *, x, client=None, **kwargs):
        super().__init__(**kwargs)
        self.x, self.client = x, client


def with_policy(**options):
    return work.override(item_policy=ItemPolicy(**options))


def generator():
    yield 1


async def agenerator():
    yield 1


@pytest.mark.filterwarnings("ignore:Task .* was never mapped")
@pytest.mark.parametrize(
    ("define", "message"),
    [
        (lambda: work.iterate(x=generator()), "of type generator.* put @source"),
        (lambda: work.iterate(x=(x for x in [1])), "put @source"),
        (lambda: work.iterate(x=agenerator()), "put @source"),
        (lambda: work.iterate(x=generator), "put @source"),
        (lambda: work.iterate_kwargs(generator()), "put @source"),
        (lambda: work.iterate(x=numbers), r"the source numbers has to be called, as in numbers\(\)"),
        (lambda: source(lambda: [1]), "@source needs a function that uses yield"),
        (lambda: needs(), "the source needs can't be called like that: missing a required argument: 'since'"),
        (lambda: numbers(stat=1), "unexpected keyword argument 'stat'"),
        (lambda: work.iterate(y=[1], x=numbers()), "the source numbers again for each value of 'y'. Put x= first"),
        (lambda: work.iterate(x=[numbers()]), "the source numbers inside a list"),
        (lambda: work.spread(across=2).iterate(x=numbers()), r"spread over the source numbers.* without .spread\(\)"),
        (lambda: work.expand(x=numbers()), r"the source numbers .* Use .iterate\(\) in place of .expand\(\)"),
        (lambda: work.expand_kwargs(numbers()), r"in place of .expand\(\)"),
        (lambda: BashOperator.partial(task_id="b").expand(bash_command=numbers()), r"in place of .expand\(\)"),
        (lambda: work(numbers()), "the source numbers runs inside the task that iterates"),
        (lambda: numbers().zip(listed()), "to zip or join it, write a source"),
        (lambda: numbers().concat(listed()), "to zip or join it, write a source"),
        (lambda: work.iterate(x=listed().zip(numbers())), "to zip or join it, write a source"),
        (lambda: numbers().map(work), "needs a plain function"),
        (lambda: work.partial(y=numbers()).iterate(x=[1]), r"in .partial\(\).* pass it to .iterate\(\)"),
        (lambda: numbers(anumbers()), "only one of them is async"),
        (lambda: numbers([client()]), "the resource client inside a list; make it an argument of its own"),
        (lambda: numbers(session()), "the resource session is async .* where the source numbers does not run"),
        (lambda: anumbers(cursor()), 'remove per="thread" from the resource cursor'),
        (lambda: work.partial(y=client).iterate(x=[1]), "the resource client has to be called"),
        (lambda: work.partial(y=session()).iterate(x=[1]), "where work does not run. Make both async"),
        (lambda: awork.partial(y=cursor()).iterate(x=[1]), "awork is async and has no thread of its own"),
        (lambda: work.iterate(x=client()), r"the resource client, which all items share; pass it to .partial\(\)"),
        (lambda: work.iterate_kwargs([{"x": client()}]), r"pass it to .partial\(\)"),
        (lambda: work.partial(y=client()).expand(x=[1]), "the resource client can only be .* a task that iterates"),
        (lambda: Untemplated.partial(task_id="u", client=client()).expand(x=[1]), "a task that iterates"),
        (lambda: work(client()), "in a with block"),
        (lambda: client(cursor()), 'give both the same "per"'),
        (lambda: client(session()), "Make both async"),
        (lambda: client(numbers()), "a source can only be iterated over"),
        (lambda: resource(per="thread")(agenerator), 'remove per="thread"'),
        (lambda: with_policy(key="{y}").partial(y=client()).iterate(x=[1]), 'all items would share it; try "{x}"'),
        (lambda: with_policy(cost=lambda x, z: 1, rate_limit="1/s").iterate(x=[1]), "the cost of work takes 'z'"),
        (lambda: resource(per="item"), 'takes only per="task"'),
        (lambda: resource("thread"), 'takes only per="task"'),
        (lambda: resource(lambda: 1), "@resource needs a function that uses yield"),
    ],
)
def test_what_cannot_work_is_refused_with_the_way_out(define, message):
    with DAG("refused"), pytest.raises((TypeError, ValueError), match=message):
        define()


def test_the_outputs_that_they_take_become_upstreams():
    with DAG("wired"):
        a, b, c, d = (listed.override(task_id=name)() for name in "abcd")
        given = numbers(numbers({"key": a}), step=client(b)).map(str)
        assert work.partial(y=cursor(client(c))).iterate(x=given).operator.upstream_task_ids == {"a", "b", "c"}
        operator = PythonOperator.partial(task_id="op", python_callable=print, op_kwargs={"db": client(d)})
        assert operator.iterate(op_args=numbers()).upstream_task_ids == {"d"}
        assert Untemplated.partial(task_id="u", client=client(d)).iterate(x=[1]).upstream_task_ids == {"d"}


def stored(start=0, url="a"):
    with DAG("stored") as dag:
        work.partial(y=client(url)).iterate(x=numbers(start, step=listed()).map(lambda x: x))
    return json.dumps(DagSerialization.to_dict(dag)["dag"]["tasks"][-1], sort_keys=True)


def test_the_serialized_task_holds_only_a_digest_of_their_arguments():
    assert len({stored(), stored(start=1), stored(url="b")}) == 3
    assert len(stored(url="b" * 10_000)) == len(stored())
    assert "yield" not in stored()
    script = f"import runpy; print(runpy.run_path({__file__!r})['stored']())"
    assert stored() in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout


def test_a_unit_test_can_run_them_without_airflow():
    assert list(numbers.function(1)) == [1, 2]
    assert list(numbers(start=client(2)).map(str)) == ["2"]
    with cursor(client("url")) as opened:
        assert opened == "url"

    async def run():
        async with session(client("url")) as opened, aclosing(aiter(anumbers(session(opened)))) as values:
            return [value async for value in values]

    assert asyncio.run(run()) == ["url"]


def test_a_cluster_policy_may_change_the_arguments_beside_a_resource():
    with DAG("policed"):
        node = work.partial(y=(given := client())).iterate_kwargs(numbers()).operator
        operator = Untemplated.partial(task_id="u", client=given).iterate(x=[1])
    node.op_kwargs["z"] = 1
    assert node.recipe_in_force().pattern.function_arguments == {"y": given, "z": 1}
    assert operator.client is given
    assert copy.deepcopy(node.dag).task_dict.keys() == {"work", "u"}
