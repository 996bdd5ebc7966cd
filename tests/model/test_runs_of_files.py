"""
An incremental task on its second night ends as one with no history would.

In each Dag file, ``<<a||b>>`` is ``a`` on the first night and ``b`` on the second. ``#file`` begins another file.
"""

import importlib
import itertools
import re
import sys
from datetime import timedelta

import pytest
from airflow.sdk import task

from .play import stage
from .series import DAY, Runs

HEAD = """
import functools, os, pathlib, typing, pydantic
from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import BaseOperator, get_current_context, task, task_group
from airflow.sdk.exceptions import AirflowSkipException
from taskiter_runner import ItemPolicy, records, resource, source
from tests.model.worker import current_process
POLICY = ItemPolicy(key="{x}", incremental=True)

def is_down():
    return current_process().step.fails

def scaled(factor):
    return lambda function: functools.wraps(function)(lambda *a, **k: function(*a, **k) * factor)

@task
def first(x): return [x]

@task(trigger_rule="all_done")
def last(value): return value if value is None else list(value) if hasattr(value, "__iter__") else value

class Query(BaseOperator):
    template_fields, template_ext = ("sql",), (".sql",)
    def __init__(self, sql, **kwargs):
        super().__init__(**kwargs)
        self.sql = sql
    def execute(self, context): return self.sql
"""


def a_task(result, before="", takes="", decorator="", partial=""):
    return f"""
{before}
@task(item_policy=POLICY, task_concurrency=1)
{decorator}
def work(x, {takes}): return {result}
def define(): return work.partial({partial}).iterate(x=<<[1, 2]||[0, 1, 2]>>)
""".replace(".partial()", "")


def a_group(body, before=""):
    return f"""
{before}
@task_group(item_policy=POLICY)
def work(x): {body}
def define(): return work.iterate(x=[1, 2])
"""


def a_query(sql, before=""):
    return a_group(f"first(x) >> (query := Query(task_id='q', sql={sql!r})); return query.output", before)


def a_resource(yielded, takes=""):
    return a_task("made", f"@resource\ndef thing({takes}): yield {yielded}", "made", partial="made=thing()")


def a_model(field, result="Model().a"):
    return a_task(
        result, f"class Inner(pydantic.BaseModel): n: int = <<1||2>>\nclass Model(pydantic.BaseModel): {field}"
    )


PULL = "ti.xcom_pull('work.first')"
HELPERS = "#file helpers.py\ndef parse(): return <<1||2>>"
FILES = """
@task
def download(x): pathlib.Path(FOLDER, f"{x}.csv").write_text("row")
@task
def load(x, downloaded, ds): return [each.read_text() for each in pathlib.Path(FOLDER).glob(f"{x}.csv")]
@task
def clean(x, ds, *more): pathlib.Path(FOLDER, f"{x}.csv").unlink()
"""
CHANGING = {
    "a decorator's argument": a_task("x", decorator="@scaled(<<1||2>>)"),
    "swapped parameters": a_task("less(a=x, b=10)", "def less(<<a, b||b, a>>): return <<a - b||b - a>>"),
    "a dict's order": a_task("','.join(COLUMNS)", "COLUMNS = <<{'a': 1, 'b': 2}||{'b': 2, 'a': 1}>>"),
    "a module in a dict": a_task("BY_KIND['csv'].parse()", "import helpers\nBY_KIND = {'csv': helpers}") + HELPERS,
    "a module and getattr": a_task("getattr(helpers, 'PARSE'.lower())()", "import helpers") + HELPERS,
    "singledispatch": a_task("f(x)", "@functools.singledispatch\ndef f(x): ...\nf.register(int, lambda x: <<1||2>>)"),
    "a nested model": a_model("a: Inner", "Model(a={}).a.n"),
    "a field's factory": a_model("a: int = pydantic.Field(default_factory=lambda: <<1||2>>)"),
    "a field's alias": a_model("a: int = pydantic.Field(alias='<<net||gross>>')", "Model(net=1, gross=2).a"),
    "a function as an item": a_task("f()", "K = <<1||2>>", "f").replace("x=<<", "f=[lambda: K], x=<<"),
    "its index": a_task("ti.map_index", takes="ti"),
    "a cached day": a_task("day()", "@functools.cache\ndef day(): return get_current_context()['ds']"),
    "the environment": a_task("day()", "def day(): return os.environ['AIRFLOW_CTX_LOGICAL_DATE']"),
    "a resource's day": a_resource("get_current_context()['ds']"),
    "a resource's ti": a_resource("ti.get_template_context()['ds']", "ti"),
    "a script's environment": "def define(): return BashOperator.partial(task_id='work', bash_command='a.sh', "
    "item_policy=ItemPolicy(key='{cwd}', incremental=True)).iterate(cwd=['.']).output"
    "#file a.sh\necho $AIRFLOW_CTX_LOGICAL_DATE",
    "a script that is returned": a_task("'a.sh'").replace("@task(", "@task.bash(") + "#file a.sh\necho <<1||2>>",
    "a step's map": a_group("return last(first(x).map(more))", "def more(x): return x + <<1||2>>"),
    "a step's source": a_group("return last.iterate(value=values(x))", "@source\ndef values(x): yield <<1||2>>"),
    "its day": a_group("return last.iterate(value=values(x))", "@source\ndef values(x, ds): yield [ds]"),
    "a day under a condition": a_query(f"{{% if {PULL} %}}{{{{ ds }}}}{{% endif %}}"),
    "an included file": a_query("a.sql")
    + f"#file a.sql\n{{{{ {PULL}[0] }}}} {{% include 'b.sql' %}}#file b.sql\n<<1||2>>",
    "a macro": a_query(f"{{{{ {PULL}[0] }}}} {{{{ schema }}}}", "MACROS = {'schema': '<<a||b>>'}"),
    "a step that has failed": a_group("return last(may_fail(x))", "@task\ndef may_fail(x): return x / (not is_down())"),
    "a step that has skipped": a_group(
        "return last(may_skip(x))",
        "@task\ndef may_skip(x):\n    if is_down(): raise AirflowSkipException\n    return x",
    ),
    "a short circuit": a_group(
        "task.short_circuit(is_up)(x) >> (made := first(x)); return made",
        "def is_up(x): return x == 1 or not is_down()",
    ),
    "a clean-up": a_group("(made := load(x, download(x))) >> clean(x); return made", FILES),
}
STEADY = {
    "a validator": a_model("a: typing.Annotated[int, pydantic.AfterValidator(lambda a: a)] = 0").replace(
        "<<1||2>>", "1"
    ),
    "a type adapter": a_task("ROWS.validate_python([x])", "ROWS = pydantic.TypeAdapter(list[int])"),
    "an ORM's model": a_task(
        "User(id=x).id",
        "import sqlalchemy as sa, sqlalchemy.orm\nclass User(sa.orm.declarative_base()):\n"
        "    __tablename__, id = 'users', sa.Column(sa.Integer, primary_key=True)",
    ),
    "a callback": a_task("x").replace("task_concurrency=1", "on_execute_callback=lambda context: context['run_id']"),
    "a template with an item and a variable": a_query(f"{{{{ {PULL}[0] }}}} {{{{ var.value.region }}}}"),
}


@pytest.fixture(scope="module", autouse=True)
def _stage():
    with stage():
        yield


@pytest.fixture
def night(tmp_path, monkeypatch):
    folders = (tmp_path / str(number) for number in itertools.count())

    def night(runs, text, number):
        (folder := next(folders)).mkdir()
        main, *files = re.sub(r"<<(.*?)\|\|(.*?)>>", rf"\{number}", text).split("#file ")
        for file in [f"job.py\nFOLDER = {str(tmp_path)!r}{HEAD}{main}", *files]:
            (folder / file.partition("\n")[0]).write_text(file.partition("\n")[2])
        monkeypatch.syspath_prepend(folder)
        job = importlib.import_module("job")

        def define():
            task(lambda values: [list(each) if hasattr(each, "aget") else each for each in values], task_id="read")(
                job.define()
            )

        options = {"template_searchpath": str(folder), "user_defined_macros": getattr(job, "MACROS", None)}
        try:
            return runs.run(define, DAY if number == 2 else timedelta(), fails="down" * (number == 1), **options)
        finally:
            del sys.modules["job"]
            sys.modules.pop("helpers", None)

    return night


@pytest.mark.parametrize("name", CHANGING)
def test_no_result_is_stale(night, name):
    runs = night(night(Runs(), CHANGING[name], 1), CHANGING[name], 2)
    assert runs.stored("read") == night(Runs(), CHANGING[name], 2).stored("read") != []


@pytest.mark.parametrize("name", STEADY)
def test_nothing_runs_for_no_reason(night, name):
    report = night(night(Runs(), STEADY[name], 1), STEADY[name], 2).report
    assert (report["counts"]["unchanged"], report.get("not_kept")) == (2, None)


def test_a_changed_step_in_the_middle_keeps_the_one_before(night):
    text = a_group("return last(middle(first(x)))", "@task\ndef middle(value): return value * <<1||2>>")
    runs = night(night(Runs(), text, 1), text, 2)
    assert [step.get("success", 0) for step in runs.report["steps"]] == [0, 2, 2]
    assert runs.stored("read") == [[1, 1], [2, 2]]


def test_a_source_that_pulls_from_a_task_with_a_failure_removes_nothing(night):
    text = """
@source
def pulled(ti): yield from ti.xcom_pull("upstream")
def define():
    upstream = task(lambda x: x // (x != <<0||2>>), task_id="upstream", item_policy=ItemPolicy(tolerated_failures=1))
    upstream.iterate(x=[1, 2]) >> (work := task(lambda x: x, task_id="work", item_policy=POLICY).iterate(x=pulled()))
    return work
"""
    assert night(night(Runs(), text, 1), text, 2).report["removed"] == 0


def test_a_reader_that_a_skipped_item_has_skipped_hears_of_a_removal_later(night):
    text = """
@task(item_policy=POLICY)
def work(x):
    if x == 9: raise AirflowSkipException
def define():
    done = work.iterate(x=%r)
    return task(lambda gone, whole: [each.key for each in gone], task_id="sync")(records(done, "removed"), done)
"""
    runs = Runs()
    for given in ([1, 2], [1, 9], [1]):
        night(runs, text % given, 2)
    assert sorted(runs.stored("read")) == ["2", "9"]
