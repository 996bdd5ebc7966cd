"""What counts as an incremental item's input, and what an upstream's failure removes, over two or three Dag runs."""

from datetime import timedelta

import pytest
from airflow.providers.standard.operators.bash import BashOperator
from airflow.providers.standard.operators.python import PythonOperator
from airflow.sdk import BaseOperator, get_current_context, task, task_group
from airflow.sdk.exceptions import AirflowSkipException

from taskiter_runner import ItemPolicy, records, resource

from .play import stage
from .series import DAY, HOUR, Runs
from .worker import current_process

POLICY = ItemPolicy(key="{x}", incremental=True)


@pytest.fixture(scope="module", autouse=True)
def _stage():
    with stage():
        yield


def ran(define):
    """Say whether the item runs in a run with the same dates, an hour later, and a day later."""
    runs = Runs().run(define)
    return [bool(runs.run(define, later).report["counts"]["success"]) for later in (timedelta(), HOUR, DAY)]


NEVER, EACH_DAY, EACH_TIME, EACH_RUN = ([False] * n + [True] * (3 - n) for n in (3, 2, 1, 0))


class Reads(BaseOperator):
    template_fields = ("text",)

    def __init__(self, x, read=lambda context, operator: 0, text="", **kwargs):
        super().__init__(**kwargs)
        self.read, self.text = read, text

    def execute(self, context):
        self.read(context, self)


async def asks_for_the_day(x):
    return get_current_context()["ds"]


@resource
def table(ds):
    yield ds


FUNCTIONS = {
    "nothing": (lambda x: x, NEVER),
    "params and ti": (lambda x, params, ti: ti.xcom_push("own", [ti.index, ti.xcom_pull(key="own")]), NEVER),
    "ds": (lambda x, ds: x, EACH_DAY),
    "an interval": (lambda x, data_interval_start=None: x, EACH_TIME),
    "run_id": (lambda x, run_id: x, EACH_RUN),
    "the run's conf": (lambda x, dag_run: dag_run.conf, EACH_RUN),
    "all": (lambda x, **context: x, EACH_RUN),
    "the current context": (lambda x: get_current_context().get("ds_nodash"), EACH_DAY),
    "the current context's task": (lambda x: get_current_context()["task"].task_id, NEVER),
    "the current context, async": (asks_for_the_day, EACH_DAY),
    "ti.run_id": (lambda x, ti: ti.run_id, EACH_RUN),
    "another task's XCom": (lambda x, ti: ti.xcom_pull("other"), EACH_RUN),
}


@pytest.mark.parametrize("is_direct", [True, False])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_function_runs_again_when_what_it_takes_from_the_context_changes(name, is_direct):
    function, expected = FUNCTIONS[name]
    hook = {} if is_direct else {"pre_execute": lambda context: None}
    assert ran(lambda: task(function, task_id="work", item_policy=POLICY, **hook).iterate(x=[1])) == expected


OPERATORS = {
    "nothing": ({}, NEVER),
    "a template": ({"text": "{{ ds }}"}, EACH_DAY),
    "a template with the same text": ({"text": "{{ logical_date.year }}"}, NEVER),
    "a name": ({"read": lambda context, _: context["logical_date"]}, EACH_TIME),
    "a copy": ({"read": lambda context, _: context.copy()["ds"]}, EACH_DAY),
    "a plain copy": ({"read": lambda context, _: dict(context)}, EACH_RUN),
    "its own rendering": ({"read": lambda context, own: own.render_template("{{ ds }}", context)}, EACH_DAY),
    "a resource": ({"text": table()}, EACH_DAY),
}


@pytest.mark.parametrize("name", OPERATORS)
def test_so_does_an_operator(name):
    arguments, expected = OPERATORS[name]
    assert ran(lambda: Reads.partial(task_id="work", item_policy=POLICY, **arguments).iterate(x=[1])) == expected


@pytest.mark.parametrize(("command", "expected"), [("true", NEVER), ("echo $AIRFLOW_CTX_DAG_RUN_ID", EACH_RUN)])
def test_so_does_a_script(command, expected):
    policy = ItemPolicy(key="{cwd}", incremental=True)
    assert (
        ran(lambda: BashOperator.partial(task_id="work", bash_command=command, item_policy=policy).iterate(cwd=["."]))
        == expected
    )


@pytest.mark.parametrize(("function", "expected"), [(lambda x: x, NEVER), (lambda x, ds: x, EACH_DAY)])
def test_so_does_a_python_operator(function, expected):
    given = {
        "task_id": "work",
        "python_callable": function,
        "item_policy": ItemPolicy(key="{op_args}", incremental=True),
    }
    assert ran(lambda: PythonOperator.partial(**given).iterate(op_args=[[1]])) == expected


@pytest.mark.parametrize(
    "last",
    [
        lambda value: task(lambda value, ds: value, task_id="last")(value),
        lambda value: Reads(task_id="last", x=0, text=f"{{{{ ds }}}}/{value}"),
    ],
)
def test_a_step_that_takes_the_day_runs_each_day_without_the_step_before(last):
    def define():
        @task_group(item_policy=POLICY)
        def work(x):
            (first := task(lambda x: x, task_id="first")(x)) >> (made := last(first))
            return made if hasattr(made, "operator") else None

        work.iterate(x=[1])

    runs = Runs().run(define)
    counts = [[step.get("success", 0) for step in runs.run(define, later).report["steps"]] for later in (HOUR, DAY)]
    assert counts == [[0, 0], [0, 1]]


@pytest.mark.parametrize(("revision", "expected"), [(None, 1), (1, 0)])
def test_changed_code_runs_again_unless_there_is_a_revision(revision, expected):
    policy, runs = ItemPolicy(key="{x}", incremental=True, revision=revision), Runs()
    for function in (lambda x: x + 1, lambda x: x + 2):
        runs.run(lambda: task(function, task_id="work", item_policy=policy).iterate(x=[1]))  # noqa: B023
    assert runs.report["counts"]["success"] == expected
    assert not expected or "the code of <lambda> changed since the run run1" in runs.report["not_kept"]


def may_fail(x):
    if x in current_process().step.fails:
        raise ValueError(x)
    return x


def chain(given, *, own_key=None, **first):
    def define():
        policy = ItemPolicy(key="{x}", **first)
        values = task(may_fail, task_id="first", item_policy=policy).iterate(x=list(given))
        values = task(lambda x: x, task_id="second", trigger_rule="all_done").iterate(x=values)
        work = task(
            lambda x: x, task_id="work", item_policy=ItemPolicy(key=own_key, incremental=True), trigger_rule="all_done"
        )
        task(lambda gone: [each.key for each in gone], task_id="gone")(records(work.iterate(x=values), "removed"))

    return define


@pytest.mark.parametrize(("own_key", "at_once", "later"), [(None, ["c"], ["b"]), ("{x}", [], ["b", "c"])])
def test_a_key_whose_item_has_failed_upstream_is_removed_only_once_it_has_left(own_key, at_once, later):
    runs = Runs().run(chain("abc", own_key=own_key, tolerated_failures=1))
    assert runs.run(chain("ab", own_key=own_key, tolerated_failures=1), fails="b").stored("gone") == at_once
    assert runs.run(chain("a", own_key=own_key, tolerated_failures=1)).stored("gone") == later


@pytest.mark.parametrize(("options", "fails"), [({"max_items": 1}, ""), ({}, "a")])
def test_an_upstream_that_is_a_trial_or_has_failed_removes_and_forgets_nothing(options, fails):
    runs = Runs().run(chain("abc"))
    assert runs.run(chain("ab", **options), fails=fails).stored("gone") == []
    assert (runs.run(chain("ab")).stored("gone"), runs.report["counts"]["unchanged"]) == (["c"], 2)


def test_an_item_that_fails_before_its_key_is_known_removes_nothing():
    def defined(*given):
        def define():
            policy = ItemPolicy(key="{x[id]}", incremental=True, tolerated_failures=1)
            work = task(lambda x: 1, task_id="work", item_policy=policy).iterate(x=list(given))
            task(lambda gone: [[each.key, each.state, each.value] for each in gone], task_id="gone")(
                records(work, "removed")
            )

        return define

    runs = Runs().run(defined({"id": 1}, {"id": 2}))
    assert runs.run(defined({"id": 1}, {"ID": 2})).stored("gone") == []
    assert runs.run(defined({"id": 1})).stored("gone") == [["2", "removed", 1]]


def test_another_key_removes_nothing_and_says_so():
    runs = Runs().run(chain("a", own_key="{x}")).run(chain("a", own_key="new {x}"))
    assert runs.report["not_kept"] == "ItemPolicy.key has changed"
    with pytest.raises(KeyError):
        runs.stored("gone")


@pytest.mark.parametrize("mishap", [AirflowSkipException, ValueError])
@pytest.mark.parametrize("is_named", [True, False])
def test_a_reader_that_did_not_succeed_in_a_green_run_misses_nothing(mishap, is_named):
    def changes(fresh, removed):
        if current_process().step.fails:
            raise mishap
        return [[each.key for each in fresh], [each.key for each in removed]]

    def of_result(result):
        return changes(result.records(fresh=True), result.records("removed"))

    def defined(given):
        def define():
            work = task(lambda x: x, task_id="work", item_policy=POLICY).iterate(x=list(given))
            taken = (records(work, fresh=True), records(work, "removed")) if is_named else (work,)
            task(changes if is_named else of_result, task_id="read")(*taken)

        return define

    runs = Runs().run(defined("ab")).run(defined("ac"), fails="read")
    assert runs.run(defined("acd")).stored("read") == [["c", "d"], ["b"]]
    assert runs.run(defined("acd")).stored("read") == [[], []]


def test_a_reader_that_is_skipped_for_want_of_removals_keeps_nothing_fresh():
    def define():
        work = task(lambda x: x, task_id="work", item_policy=POLICY).iterate(x=["a"])
        task(lambda record: None, task_id="forget").iterate(record=records(work, "removed"))
        task(lambda fresh: len(fresh), task_id="read")(records(work, fresh=True))

    assert Runs().run(define).run(define).stored("read") == 0


@pytest.mark.parametrize("way", ["branch", "rule"])
def test_nor_does_one_that_the_dag_means_to_skip(way):
    def skipped(fresh):
        raise AirflowSkipException

    def define():
        fresh = records(task(lambda x: x, task_id="work", item_policy=POLICY).iterate(x=["a"]), fresh=True)
        task(lambda fresh: len(fresh), task_id="read")(fresh)
        other = task(skipped, trigger_rule="one_failed" if way == "rule" else "all_success")(fresh)
        if way == "branch":
            task.short_circuit(lambda: True, task_id="choose")() >> other

    assert Runs().run(define).run(define).stored("read") == 0


def test_a_failure_further_down_in_a_green_run_has_removals_given_again():
    def defined(given):
        def define():
            work = task(lambda x: x, task_id="work", item_policy=POLICY).iterate(x=list(given))
            keys = task(lambda gone: [each.key for each in gone], task_id="keys")(records(work, "removed"))
            task(may_fail).iterate(x=keys)

        return define

    runs = Runs().run(defined("ab")).run(defined("a"), fails="b")
    assert (runs.run(defined("a")).stored("keys"), runs.run(defined("a")).stored("keys")) == (["b"], [])


def test_an_old_runs_reader_is_spared_a_key_that_is_back_and_has_since_failed_upstream():
    runs = Runs().run(chain("ab")).run(chain("a"))
    old = runs.server
    runs.run(chain("ab")).run(chain("ab", tolerated_failures=1), fails="b")
    assert runs.again(old, chain("a"), "gone").stored("gone") == []
