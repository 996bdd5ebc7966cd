"""Which inputs are rendered, and whose error it is when one can't be made."""

from airflow.sdk import DAG, BaseOperator, task
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy
from taskiter_runner.testing import run_task

TOLERANT = ItemPolicy(tolerated_failures="100%")


@task
def give():
    raise AssertionError("an upstream never runs")


class Echo(BaseOperator):
    template_fields = ("x", "shared")
    template_ext = (".sql",)

    def __init__(self, *, x, shared=None, **kwargs):
        super().__init__(**kwargs)
        self.x, self.shared = x, shared

    def execute(self, context):
        return self.x if self.shared is None else (self.x, self.shared)


def failures(result):
    return [(each.index, each.error) for each in result.failures]


def test_an_error_in_a_map_belongs_to_its_index():
    def pick(x):
        errors = {1: IndexError("one"), 2: KeyError("two"), 3: AirflowSkipException(), 4: StopIteration()}
        if x in errors:
            raise errors[x]
        return x

    with DAG("mapped"):
        numbers, echo = give(), task(lambda x: x, task_id="echo", task_concurrency=4, item_policy=TOLERANT)
        zipped = echo.iterate(x=numbers.map(pick).zip(numbers, fillvalue="fill"))
    result = run_task(zipped, upstream={"give": [0, 1, 2, 3, 4, 5]}).result
    assert list(result.items()) == [(0, (0, 0)), (5, (5, 5))]
    assert failures(result) == [(1, "IndexError: one"), (2, "KeyError: 'two'"), (4, "StopIteration")]


def test_an_error_in_a_template_belongs_to_its_index():
    templated = Echo.partial(task_id="templated", shared="{{ [7, 8][ti.index] + 1 }}", item_policy=TOLERANT)
    result = run_task(templated, {"x": range(3)}).result
    assert list(result.items()) == [(0, (0, "8")), (1, (1, "9"))]
    assert failures(result) == [(2, "UndefinedError: list object has no element 2")]


def test_literal_items_are_templates_and_upstream_values_are_not(tmp_path):
    (tmp_path / "query.sql").write_text("select {{ ti.index }}")
    texts = ["{{ 1 + 1 }}", "query.sql", "line\n", ["{{ 2 + 2 }}"]]
    with DAG("templated", template_searchpath=str(tmp_path)) as dag:
        upstream = give()
        Echo.partial(task_id="literal").iterate(x=texts)
        Echo.partial(task_id="upstream", shared=upstream).iterate(x=upstream)
        task(lambda a, b: (a, b), task_id="decorated").partial(a="{{ ti.index }}").iterate(b=texts)
        Echo.partial(task_id="rows").iterate_kwargs(upstream.map(lambda x: {"x": x}))

    def result(task_id):
        return run_task(dag.get_task(task_id), upstream={"give": texts}).result

    assert result("literal") == ["2", "select 1", "line", ["4"]]
    assert result("upstream") == [(text, texts) for text in texts]
    assert result("decorated") == [("0", "2"), ("1", "query.sql"), ("2", "line"), ("3", ["4"])]
    assert result("rows") == texts
