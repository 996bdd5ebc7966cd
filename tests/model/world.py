"""The user's side: the Dag file, and the systems that its items read and write."""

import bz2
import gzip
import itertools
from collections import Counter
from functools import partial

from airflow.sdk import DAG, BaseOperator, chain, task

from taskiter_runner import ItemPolicy, records, resource, source

from .histories import ARGUMENT_EDITS, DRAINING, NAMES, SOURCES
from .reference import Call, Row, Seen
from .server import DAG_ID
from .worker import current_process

ANCESTORS = ("truncate", "check")
SECRET = "model-made-up-password"
PASSWORDS = (f"{SECRET}-one", f"{SECRET}-two")
"""Both are known to the masker, so they look alike once they are masked."""


class World:
    """A try's threads change it only while their process is `alive`."""

    def __init__(self, dag):
        self.dag = dag
        self._names = iter(NAMES)
        self.listing = [Row(next(self._names), 0) for _ in range(dag.items)]
        self.edits = Counter()
        self.numbers = itertools.count(1)
        self.parsed = self._file = None

    def edit(self, edit):
        rows = self.listing
        at = edit.at % len(rows) if rows else None
        match edit.what:
            case "append" | "prepend":
                rows.insert(len(rows) if edit.what == "append" else 0, Row(next(self._names), 0))
            case "rotate":
                rows[:] = rows[1:] + rows[:1]
            case "change" if rows:
                rows[at] = Row(rows[at].name, rows[at].version + 1)
            case "remove" if len(rows) > (self.dag.input not in SOURCES):
                del rows[at]
            case _:
                self.edits[edit.what] += 1

    @property
    def arguments(self):
        """Two of them change back with the next edit."""
        return {name: self.edits[name] % (2 if name in ("function", "password") else 99) for name in ARGUMENT_EDITS}

    def as_input(self, row):
        return {**row._asdict(), "link": f"{row.name}:{PASSWORDS[0] if self.dag.secrets else 'public'}"}

    def parse(self, *, anew):
        """Bring `parsed` up to date. It is slow, so tries share a Dag where they may, as under ``dag.test()``."""
        file = dict(self.edits), list(self.listing) if self.dag.input == "list" else None
        if anew or file != self._file:
            self.parsed, self._file = self._define(), file

    def _define(self):
        spec, now = self.dag, self.arguments
        policy = ItemPolicy(
            key="{row[link]}" if spec.keyed else None,
            batch_size=spec.batch,
            tolerated_failures=spec.tolerated,
            revision=now["revision"] or None,
        )
        options = {"retries": spec.retries, "task_concurrency": spec.concurrency, "item_policy": policy}
        shared = {
            "literal": now["literal"],
            "helpers": [(gzip.open, bz2.open)[now["function"]], _adder(now["closure"]), partial(max, now["bound"])],
            "password": PASSWORDS[now["password"]],
            "region": "{{ var.value.region }}" if spec.templates else "north",
            **({"connection": _CONNECTIONS[spec.resource]()} if spec.resource else {}),
        }
        with DAG(DAG_ID, params={"param": now["param"]} if now["param"] else None, auto_register=False) as dag:
            defined = task(work, on_success_callback=called_back if spec.callbacks else None, **options)
            defined = defined.partial(**shared)
            output = (defined.spread(across=spec.shares) if spec.shares else defined).iterate(row=self._input())
            chain(*(BaseOperator(task_id=task_id) for task_id in ANCESTORS[: spec.ancestors]), output)
            items = records(output)
            Reader(task_id="read", result=output, items=items)
            Reader(task_id="read_records", result=None, items=items, trigger_rule="all_done")
        return dag

    def _input(self):
        if self.dag.input == "list":
            return [self.as_input(row) for row in self.listing]
        if self.dag.input in SOURCES:
            return rows_in(self.edits["folder"])
        listed = BaseOperator(task_id="listing").output
        if self.dag.input == "plain":
            return listed
        return task(fetch).expand(row=listed) if self.dag.input == "mapped" else task(fetch).iterate(row=listed)


def _adder(amount):
    return lambda number: number + amount


def fetch(row):
    return row


@source
def rows_in(folder):
    process = current_process()
    rows = process.facts.listing
    for index, row in enumerate(rows):
        if process.step.breaks == "source" and index == len(rows) // 2:
            with process.alive():
                process.facts.broken = "source"
            raise ConnectionError("the listing broke off")
        yield process.world.as_input(row)


class Connection:
    def __init__(self):
        self.pending = []

    def commit(self):
        with current_process().alive():
            for call in self.pending:
                call.is_committed = True


def connect():
    yield (connection := Connection())
    process = current_process()
    if process.step.breaks == "teardown":
        with process.alive():
            process.facts.broken = "teardown"
        raise ConnectionError("the commit failed")
    connection.commit()


_CONNECTIONS = {"task": resource(connect), "thread": resource(per="thread")(connect)}


def work(row, literal, helpers, password, region, connection=None, ti=None, task_state_store=None):
    """An item's result names its call, so the reference can tell which run of it the task has kept."""
    process = current_process()
    world, step = process.world, process.step
    given = row if world.dag.batch else [row]
    rows = tuple(Row(each["name"], each["version"]) for each in given)
    names = [each.name for each in rows]
    if set(names) & set(step.slow):
        process.be_slow()
    with process.alive():
        call = Call(next(world.numbers), process.facts, rows, is_intact=given == [*map(world.as_input, rows)])
        process.facts.calls.append(call)
        if world.dag.input == "queue":
            world.listing[:] = [each for each in world.listing if each not in rows]
    if world.dag.jobs:
        call.found_job = task_state_store.get("job")
        if call.found_job is None:
            task_state_store.set("job", call.number)
        call.job = call.found_job or call.number
    if world.dag.pushes:
        ti.xcom_push("pushed", [call.result(each) for each in rows])
    with process.alive():
        call.succeeded = [each for each in rows if each.name not in step.fails]
        if connection:
            connection.pending.append(call)
        else:
            call.is_committed = True
        if world.dag.input in DRAINING:
            world.listing[:] = [each for each in world.listing if each not in call.succeeded]
        if step.kill and step.kill.at in names:
            process.kill()
    answers = [
        call.result(each) if each in call.succeeded else ValueError(f"can't load {world.as_input(each)['link']}")
        for each in rows
    ]
    if not world.dag.batch and not call.succeeded:
        raise answers[0]
    return answers if world.dag.batch else answers[0]


def called_back(context):
    process = current_process()
    given = context["task"].op_kwargs["row"]
    with process.alive():
        number = next(process.world.numbers)
        process.facts.callbacks += [(each["name"], number) for each in (given if isinstance(given, list) else [given])]


class Reader(BaseOperator):
    template_fields = ("result", "items")

    def __init__(self, result, items, **kwargs):
        super().__init__(**kwargs)
        self.result, self.items = result, items

    def execute(self, context):
        process = current_process()
        seen = Seen(list(self.items))
        if self.task_id == "read":
            pushed = context["ti"].xcom_pull("work", key="pushed") if process.world.dag.pushes else None
            seen = Seen(seen.records, list(self.result or ()), list(pushed or ()))
        process.facts.seen = seen
