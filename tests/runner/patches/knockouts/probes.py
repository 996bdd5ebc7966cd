"""
For each feature of the patch table, a use of it that asserts the right result.

A probe names the features that it needs. It must pass unless one of those is lost and refused, and then it must raise
that refusal. A probe that names none is tried whatever is lost.
"""

import asyncio
import inspect
import os
import re
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from airflow import settings
from airflow.providers.cncf.kubernetes.operators.pod import KubernetesPodOperator
from airflow.providers.common.sql.hooks.sql import DbApiHook
from airflow.sdk import DAG, Asset, BaseOperator, Variable, get_current_context, serde, task, task_group
from airflow.sdk.bases.xcom import BaseXCom
from airflow.sdk.exceptions import AirflowSkipException
from airflow.sdk.execution_time import comms, supervisor, task_runner, xcom
from airflow.sdk.log import mask_secret, redact
from airflow.serialization.serialized_objects import DagSerialization
from worker import Failed, Run

from taskiter_runner.sdk import features as f

OTHER_DAG = "other"


class Probe(NamedTuple):
    name: str
    run: Callable[[], None]
    features: tuple[f.Feature, ...]
    airflows_words: str | None


ALL = []


def probe(*features, airflows_words=None):
    """:param airflows_words: How Airflow itself refuses, where none of our code is left to do it."""
    return lambda function: ALL.append(Probe(function.__name__, function, features, airflows_words))


@task
def double(x):
    return 2 * x


@task
def listed(values):
    return list(values)


@task
def odd_only(x):
    if x % 2 == 0:
        raise AirflowSkipException
    return x


class Greet(BaseOperator):
    template_fields = ("name",)

    def __init__(self, name, greeting="hello", **kwargs):
        super().__init__(**kwargs)
        self.name, self.greeting = name, greeting

    def execute(self, context):
        return f"{self.greeting} {self.name}"


def returned_by(define):
    with DAG("probe") as dag:
        define()
    return Run(dag).all()


def error_of(run, *arguments):
    try:
        run(*arguments)
    except (Failed, TypeError) as error:
        return str(error)
    raise AssertionError("nothing was raised")


@contextmanager
def custom_backend():
    """It has only the newest methods that this Airflow knows, and can't purge what it did not store."""

    def load(stored):
        return serde.deserialize(stored["boxed"])

    methods = {"purge": lambda result, *_: result.value["boxed"]}
    if hasattr(BaseXCom, "store_value"):
        methods |= {"store_value": lambda _, key, value: {"boxed": serde.serialize(value)}, "load_value": load}
    else:
        methods["serialize_value"] = lambda value, **_: {"boxed": serde.serialize(value)}
        methods["deserialize_value"] = lambda result: load(result.value)
    backend = type("Boxing", (BaseXCom,), {name: staticmethod(method) for name, method in methods.items()})
    with mock.patch.object(xcom, "XCom", backend), mock.patch.object(task_runner, "XCom", backend):
        yield


# -- Whatever is lost


@probe()
def a_dag_that_does_not_iterate():
    def define():
        listed(double.expand(x=double.expand(x=[1, 2])).zip(listed([5, 6])).map(sum))

    assert returned_by(define) == [9, 14]
    with custom_backend():
        assert returned_by(define) == {"boxed": [9, 14]}


def retried():
    """Return what a task downstream gets of an iterated task that needs two tries."""
    ran = []

    @task(retries=1, task_concurrency=2)
    def work(x):
        ti = get_current_context()["ti"]
        ran.append((ti.try_number, ti.index))
        if (ti.try_number, x) == (1, "b"):
            raise ValueError("not yet")
        return x

    @task
    def read(values, ti):
        pulled = asyncio.run(ti.axcom_pull(task_ids="work", map_indexes=2))
        return [*values, ti.xcom_pull(task_ids="work", map_indexes=1), pulled]

    with DAG(OTHER_DAG) as dag:
        read(work.iterate(x=["a", "b", "{{ ti.index }}"]))
    run = Run(dag)
    with suppress(Failed):
        run.task("work")
    returned = run.all()
    assert sorted(ran) == [(1, 0), (1, 1), (1, 2), (2, 1)]
    return run, returned


@probe()
def an_iterated_task_is_retried_and_read():
    run, returned = retried()
    assert returned == ["a", "b", "2", "b", "2"]
    run.keep()


def read_from_another_dag(pull):
    @task
    def read(ti):
        return list(pull(ti, {"dag_id": OTHER_DAG, "task_ids": "work"}))

    assert returned_by(read) == ["a", "b", "2"]


@probe()
def another_dags_result():
    read_from_another_dag(lambda ti, request: ti.xcom_pull(**request))
    read_from_another_dag(lambda ti, request: ti.xcom_pull(**request, map_indexes=-1))


@probe()
def another_dags_result_awaited():
    read_from_another_dag(lambda ti, request: asyncio.run(ti.axcom_pull(**request)))


@probe()
def another_dags_result_awaited_by_index():
    read_from_another_dag(lambda ti, request: asyncio.run(ti.axcom_pull(**request, map_indexes=-1)))


# -- Iteration, beyond that


@probe(f.ITERATION)
def a_gap_skips_a_child_and_stops_a_zip():
    with DAG("probe") as dag:
        listed(odd_only.iterate(x=[1, 2, 3]).map(str).zip(listed(["a", "b", "c"])))
    run = Run(dag)
    assert "zip() would pair the wrong rows" in error_of(run.all)
    assert run.sent("SkipDownstreamTasks")[0].tasks == ["listed__1"]
    assert DagSerialization.from_dict(DagSerialization.to_dict(dag)).get_task("odd_only").inherits_from_skipmixin


@probe(f.ITERATION, f.SHARED_LOOKUPS, f.SHARED_MASKING)
def items_look_up_and_mask():
    @task(task_concurrency=1)
    def work(x):
        before = Variable.get("last", default=None)
        Variable.set("last", x)
        mask_secret(f"secret-{x}")
        return [before, Variable.get("last"), redact(f"secret-{x}")]

    assert returned_by(lambda: listed(work.iterate(x=["a", "b"]))) == [[None, "a", "***"], ["a", "b", "***"]]


# -- Refused


@probe(f.ASSET_EVENTS)
def asset_events():
    declared = Asset("declared")

    @task(outlets=[declared])
    def describe(x, outlet_events):
        outlet_events[declared].extra = {"x": x}

    with DAG("probe") as dag:
        describe.iterate(x=[1])
    (run := Run(dag)).all()
    assert [event["extra"] for event in run.sent("SucceedTask")[0].outlet_events] == [{"x": 1}]


@probe(f.ASSET_EVENTS)
def returned_assets():
    with DAG("probe") as dag:
        task(lambda x: Asset(x), task_id="give").iterate(x=["returned"])
    (run := Run(dag)).all()
    assert [outlet.name for outlet in run.sent("SucceedTask")[0].task_outlets] == ["returned"]


@probe(f.ASYNC_SEQUENCES, f.MAPPED_VALUES, airflows_words="'aget'|__aiter__|'chunk_size'")
def async_sequences():
    @task
    async def read(values, ti):
        type(values)(xcom_arg=None, ti=ti, chunk_size=None)
        return [await values.aget(1), *[value async for value in values]]

    assert returned_by(lambda: read(double.expand(x=[1, 2]))) == [4, 2, 4]


@probe(f.CALLBACKS)
def callbacks():
    seen = []
    returned_by(lambda: double.override(on_success_callback=lambda context: seen.append(1)).iterate(x=[1, 2]))
    assert seen == [1, 1]


@probe(f.CALLBACKS, f.CLASSIC_OPERATORS)
def callbacks_that_a_constructor_adds():
    seen = []

    class Calling(Greet):
        def __init__(self, name, **kwargs):
            super().__init__(name=name, **{**kwargs, "on_success_callback": lambda context: seen.append(name)})

    returned_by(lambda: Calling.partial(task_id="greet").iterate(name=["a"]))
    assert seen == ["a"]


@probe(f.CLASSIC_OPERATORS, f.QUICK_OPERATORS, f.QUICK_RENDERING)
def classic_operators():
    def define():
        greet = Greet.partial(task_id="greet", greeting="hi", default_args={"task_concurrency": 1})
        listed((node := greet.iterate(name=["a", "{{ ti.index }}", "c"])).output)
        assert node.task_concurrency == 1

    assert returned_by(define) == ["hi a", "hi 1", "hi c"]


@probe(f.EXPANDING)
def expanding():
    with DAG("probe") as dag:
        double.expand(x=double.override(task_id="first").iterate(x=[1, 2]))
    assert (run := Run(dag)).all() == 8
    assert 2 in [request.mapped_length for request in run.sent("SetXCom")]


@probe(f.ITERATE_KWARGS, f.CLASSIC_OPERATORS, airflows_words="no attribute 'iterate_kwargs'")
def iterate_kwargs():
    def define():
        listed(
            Greet.partial(task_id="greet")
            .iterate_kwargs([{"name": "a"}])
            .output.concat(double.iterate_kwargs([{"x": 1}]))
        )

    assert returned_by(define) == ["hello a", 2]


@probe(f.INCREMENTAL)
def incremental():
    from taskiter_runner import ItemPolicy

    def define():
        listed(double.override(item_policy=ItemPolicy(key="{x}", incremental=True)).iterate(x=[1]))

    assert returned_by(define) == [2]


@probe(f.STREAM, f.CLASSIC_OPERATORS, airflows_words="no attribute 'stream'")
def stream():
    def define():
        listed(Greet.partial(task_id="greet").stream(name=["a"]).output.concat(double.stream(x=[1])))

    assert returned_by(define) == ["hello a", 2]


@probe(f.LATE_WIPE)
def a_workers_backend_that_is_wiped():
    from airflow.sdk.execution_time.context import _get_worker_state_store_backend

    from taskiter_runner.sdk.state import has_worker_backend

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        options = {
            "AIRFLOW__STATE_STORE__CLEAR_ON_SUCCESS": "True",
            "AIRFLOW__WORKERS__STATE_STORE_BACKEND": (
                "airflow.providers.common.io.state_store.backend.StateStoreObjectStorageBackend"
            ),
            "AIRFLOW__COMMON_IO__STATE_STORE_OBJECTSTORAGE_PATH": folder.as_uri(),
        }
        stack.enter_context(mock.patch.dict(os.environ, options))
        for cached in (has_worker_backend, _get_worker_state_store_backend):
            cached.cache_clear()
            stack.callback(cached.cache_clear)
        assert retried()[1] == ["a", "b", "2", "b", "2"]
        assert not [path for path in folder.rglob("*") if path.is_file()]


@probe(f.MAPPED_VALUES)
def a_mapped_upstream():
    assert returned_by(lambda: listed(double.iterate(x=double.expand(x=[1, 2])))) == [4, 8]


@probe(f.MAPPED_VALUES)
def a_mapped_task_group():
    @task_group
    def group(n):
        return odd_only.iterate(x=[1, 3])

    @task
    def each_listed(results):
        return [list(result) for result in results]

    assert returned_by(lambda: each_listed(group.expand(n=[0, 1]))) == [[1, 3], [1, 3]]


@probe(f.SINGLE_READS)
def a_mapped_task_over_another():
    assert returned_by(lambda: double.expand(x=double.expand(x=[1, 2]))) == 8
    rows = task(lambda x: {"x": x}, task_id="rows")
    assert returned_by(lambda: double.expand_kwargs(rows.expand(x=[1, 2]))) == 4


@probe(f.PASSING_ON, f.PAGED_COPIES)
def passing_on():
    @task
    async def push(result, ti):
        await ti.axcom_push("copy", result)
        return result

    @task
    def read(result, ti):
        return [*result, *ti.xcom_pull(task_ids="push", key="copy")]

    assert returned_by(lambda: read(push(double.iterate(x=[1, 2])))) == [2, 4, 2, 4]


@probe(f.PODS, f.CLASSIC_OPERATORS)
def pods():
    class Selects(KubernetesPodOperator):
        def execute(self, context):
            return re.findall(r"taskiter_index=\d", self._build_find_pod_label_selector(context))

    found = returned_by(
        lambda: listed(Selects.partial(task_id="pod", do_xcom_push=True).iterate(arguments=[["a"], ["b"]]).output)
    )
    assert found == [["taskiter_index=0"], ["taskiter_index=1"]]


@probe(f.PROCESSES)
def processes():
    from taskiter_runner import ItemPolicy

    @task(item_policy=ItemPolicy(run_in="process"), task_concurrency=1)
    def work(x):
        mask_secret(x)
        return os.getpid()

    # The thread that stands in for the supervisor is no library's, so workers may be forked beside it.
    with mock.patch("taskiter_runner.engine.processes.foreign_threads.of_python", set):
        assert returned_by(lambda: listed(work.iterate(x=["known-to-a-worker"]))) != [os.getpid()]
    assert redact("known-to-a-worker") == "***"


@probe(f.SPREADING, f.CLASSIC_OPERATORS, airflows_words="no attribute 'spread'")
def spreading():
    def define():
        names = double.spread(2).iterate(x=["a", "b", "c"])
        listed(Greet.partial(task_id="greet").spread(2).iterate(name=names).output)

    assert returned_by(define) == ["hello aa", "hello bb", "hello cc"]


@probe(f.TEARDOWNS)
def teardowns():
    from taskiter_runner import records

    @task
    def free(made):
        return [record.value for record in made]

    with DAG("probe") as dag:
        made = double.iterate(x=[1])
        freed = free(records(made, "success")).as_teardown(setups=made)
    dag.validate()
    assert Run(dag).all() == [2]
    assert freed.operator.trigger_rule == "all_done"


@probe(f.TEMPLATED_CONCURRENCY, airflows_words="Expected 'task_concurrency' to be")
def templated_concurrency():
    assert returned_by(lambda: listed(double.override(task_concurrency="{{ 1 + 1 }}").iterate(x=[1]))) == [2]


@probe(f.VIRTUALENVS)
def virtualenvs():
    """The child is the provider's own call of an interpreter, which says whether it has a socket to the task."""
    from airflow.providers.standard.operators import python

    def execute(self, context):
        has_socket = "import os, socket; socket.socket(fileno=int(os.environ.get('__AIRFLOW_SUPERVISOR_FD', 0)))"
        python._execute_in_subprocess([sys.executable, "-I", "-S", "-c", has_socket])
        return self.op_kwargs["x"]

    calls = task.external_python(python=sys.executable)(double.function)
    with mock.patch.object(calls.operator_class, "execute", execute):
        assert returned_by(lambda: listed(calls.iterate(x=[1]))) == [1]


@probe(f.XCOM_BACKENDS)
def xcom_backends():
    with custom_backend():
        assert retried()[1] == {"boxed": ["a", "b", "2", "b", "2"]}


# -- Done without


@probe(f.CHANNEL_FOR_ALL, f.QUICK_START)
def a_tasks_start():
    with DAG("probe") as dag:
        double(2)
    run, started = Run(dag), mock.Mock(task=dag.get_task("double"))
    with (
        mock.patch.dict(os.environ, AIRFLOW__TASKITER__CHANNEL="all"),
        mock.patch.object(task_runner, "parse", return_value=started),
    ):
        started.task.run_as_user = None
        assert task_runner.startup(mock.Mock(ti=run.address("double"), ti_context=run.from_server()))[0] is started
    assert run.all() == 4


def _ask_on_the_channel():
    import taskiter_comms

    task_runner.SUPERVISOR_COMMS = channel = comms.CommsDecoder()
    channel._get_response()  # What to run.
    taskiter_comms.switch_on(channel)
    channel.send(comms.PutVariable(key="asked", value="on the channel", description=None))
    channel.send(comms.TaskState(state="skipped"))


@probe(f.CONCURRENT_SUPERVISOR, f.LONG_CLEAN_UP)
def a_real_supervisor():
    from airflow.sdk.api import client

    httpx = sys.modules[client.Client.__base__.__module__.partition(".")[0]]  # From 3.4 it is another package.
    with DAG("probe") as dag:
        double(2)
    run, bodies = Run(dag), []

    def answer(request):
        bodies.append(request.content.decode())
        return httpx.Response(200, content=run.from_server().model_dump_json())

    process = supervisor.ActivitySubprocess.start(
        what=run.address("double"),
        dag_rel_path="probe.py",
        bundle_info=comms.BundleInfo(name="probe"),
        client=client.Client(base_url="http://127.0.0.1", token="", transport=httpx.MockTransport(answer)),
        target=_ask_on_the_channel,
    )
    assert (process.wait(), process.final_state) == (0, "skipped")
    assert [body for body in bodies if "on the channel" in body]


@probe(f.DAG_DEPENDENCIES, f.NAMES, f.POLICIES)
def a_policy_and_the_serialized_dag():
    with DAG("probe") as dag:
        listed(node := double.iterate(x=[1]))
    settings.dag_policy(dag)
    settings.task_policy(node.operator)
    node.operator.retries = 3
    stored = DagSerialization.from_dict(DagSerialization.to_dict(dag)).get_task("double")
    assert (stored.operator_name, stored.retries, stored.downstream_task_ids) == ("@task", 3, {"listed"})
    assert Run(dag).all() == [2]


@probe(f.GROUPS, f.CLASSIC_OPERATORS, airflows_words="has no attribute|unexpected keyword argument")
def a_task_group():
    def define():
        group = task_group(group_id="group", task_concurrency=2)(lambda x: double(double(x)))
        listed(group.iterate(x=[1, 2]))

    assert returned_by(define) == [4, 8]


@probe(f.HOOKS)
def hooks():
    import sqlite3

    from taskiter_runner import ItemPolicy

    class Hook(DbApiHook):
        conn_name_attr = "conn_id"

        def get_conn(self):
            return sqlite3.connect(":memory:")

    @task(item_policy=ItemPolicy(reuse_hooks=True), task_concurrency=1)
    def work(x):
        return Hook("unused").get_conn().execute("SELECT 2 * ?", [x]).fetchone()[0]

    assert returned_by(lambda: listed(work.iterate(x=[1, 2]))) == [2, 4]


@probe(f.LINEAGE)
def lineage():
    from airflow.providers.openlineage.extractors.manager import ExtractorManager
    from airflow.providers.openlineage.utils.utils import get_operator_class
    from airflow.sdk.lineage import HookLineageCollector

    @task
    def work(x):
        collector = HookLineageCollector()
        collector.add_input_asset(None, name=x)
        collector.add_output_asset(None, name=x)
        return [len(collector.collected_assets.inputs), len(collector.collected_assets.outputs)]

    with DAG("probe") as dag:
        listed(node := work.iterate(x=["table"]))
    assert Run(dag).all() == [[1, 1]]
    assert inspect.isclass(get_operator_class(node.operator))
    assert ExtractorManager().get_extractor_class(node.operator)


# Last, as it takes the process's channel for its own.
@probe(f.UNIT_TESTS, f.DAG_TEST)
def unit_tests():
    from taskiter_runner.testing import run_task

    assert list(run_task(double, {"x": [1, 2]}).result) == [2, 4]
