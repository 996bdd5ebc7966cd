"""A reporter on a channel and a clock that the test holds, and a REST API that serves what it has stored."""

import asyncio
import uuid
from dataclasses import dataclass
from types import SimpleNamespace

import httpx
import pytest

from taskiter_runner.core.extent import Extent
from taskiter_runner.core.outcome import FailedItem, Fault
from taskiter_runner.core.outcome_block import CODES, OutcomeBlock
from taskiter_runner.items.labels import Labels
from taskiter_runner.report.format import decode, encode
from taskiter_runner.report.overview import read
from taskiter_runner.report.rest import Rest, Task
from taskiter_runner.report.unfinished import Unfinished
from taskiter_runner.sdk.faults import fault_of
from taskiter_runner.storage.results.format import VERSION, Account, Handle, to_stored
from taskiter_runner.storage.results.pieces import inline_links


@dataclass
class Outcome:
    index: int
    state: str = "success"
    kept: bool = False
    seconds: float = 0.01
    attempts: int = 1
    label: str | None = None
    error: BaseException | None = None
    key: str | None = None

    @property
    def fault(self):
        return fault_of(self.error) if self.error else Fault("Failed", "")


class Rig:
    outcome = Outcome

    def __init__(self):
        self.now = 0.0
        self.sent, self.state = [], []
        self.try_number = 1

    @property
    def ti_id(self):
        return str(uuid.UUID(int=self.try_number))

    def send(self, message):
        (self.sent if type(message).__name__ == "SetXCom" else self.state).append(message)

    def start(self, total, window=None, **options):
        from taskiter_runner.report.reporter import Reporter

        ti = SimpleNamespace(id=uuid.UUID(self.ti_id), dag_id="d", run_id="r", task_id="fetch", map_index=-1)
        vars(ti).update(try_number=self.try_number, max_tries=0, stats_tags={})
        defaults = {
            "name": "fetch",
            "concurrency": lambda: 4,
            "policy": None,
            "presumed": (),
            "failed_records": list,
            "running": lambda: 4,
            "unfinished": Unfinished(Labels("fetch", None, None, {}), has_previews=True),
        }
        self.extent = Extent(total, window)
        self.reporter = Reporter(ti, extent=self.extent, **{**defaults, **options})
        return self.reporter

    def record(self, outcomes, settled=()):
        """As the recorder does."""
        kept, ran = [each for each in outcomes if each.kept], [each for each in outcomes if not each.kept]
        self.reporter.record_kept([each.index for each in kept], [CODES[each.state] for each in kept], [], settled)
        rows = OutcomeBlock([each.index for each in ran], [CODES[each.state] for each in ran])
        rows.microseconds = [round(each.seconds * 1e6) for each in ran]
        rows.labels, rows.attempts = [each.label for each in ran], [each.attempts for each in ran]
        rows.keys = [each.key for each in ran]
        failed = (each for each in ran if each.state == "failed")
        self.reporter.record(
            rows, [FailedItem(x.index, x.label, x.fault, x.seconds, x.attempts, x.error) for x in failed]
        )

    def failure(self, index, error, **fields):
        try:
            raise error
        except Exception:
            return Outcome(index, "failed", error=error, **fields)

    def finish(self, total, outcomes, state="failed", window=None):
        """Report one batch a second into a try, and return the final report."""
        reporter = self.start(total, window)
        self.now += 1
        self.record(list(outcomes))
        reporter.close(state)
        return self.report

    @property
    def report(self):
        return decode(self.sent[-1].value)


@pytest.fixture
def rig(monkeypatch):
    from airflow.sdk.execution_time import task_runner

    from taskiter_runner.report import reporter

    rig = Rig()
    rig.log = []

    def keep(event, exc_info=None):
        rig.log.append(SimpleNamespace(text=event, error=exc_info))

    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", rig, raising=False)
    monkeypatch.setattr(reporter, "time", SimpleNamespace(monotonic=lambda: rig.now, time=lambda: 1.7e9 + rig.now))
    monkeypatch.setattr(reporter, "log", SimpleNamespace(info=keep, warning=keep, error=keep))
    yield rig
    if hasattr(rig, "reporter") and not rig.reporter._closed.is_set():
        rig.reporter.close("stopped")


class Server:
    """A REST API that the test makes up."""

    def __init__(self):
        self.version = "3.3.2"
        self.instances = {}
        self.stored = {}
        self.tries = {}

    def add(self, task_id, state, report=None, map_index=-1, place="xcomEntries", **fields):
        known = {"dag_id": "d", "dag_run_id": "r", "task_id": task_id, "map_index": map_index, "state": state}
        instance = {**known, "id": report and report.ti_id, "try_number": 1, "max_tries": 0, **fields}
        self.instances[task_id, map_index] = instance
        self.tries.setdefault((task_id, map_index), {})[instance["try_number"]] = instance
        if report:
            self.stored[task_id, map_index, place, "taskiter.report"] = encode(report)

    def add_try(self, rig, task_id, state, number, minute, map_index=-1, **fields):
        """Add one that has begun at that minute, with all that the rig's reporter has stored since the last."""
        times = {"scheduled_when": minute, "start_date": minute + 1, "end_date": minute + 2}
        fields |= {name: f"2030-01-01T00:{at:02}:00Z" for name, at in times.items()}
        self.add(task_id, state, None, map_index, try_number=number, id=rig.ti_id if rig.sent else "new", **fields)
        for place, messages in {"xcomEntries": rig.sent, "state-store": rig.state}.items():
            self.stored |= {(task_id, map_index, place, each.key): each.value for each in messages}
            messages.clear()

    def add_records(self, task_id, report, rows, map_index=-1, **fields):
        """Add the account of that try, with its rows in segments of three."""
        by_state = {state: rows.take(rows.positions_in(code)) for state, code in CODES.items() if code in rows.states}
        links = {
            state: [link for at in range(0, len(own), 3) for link in inline_links("t", own.cut(at, at + 3), "records")]
            for state, own in by_state.items()
        }
        same = {name: getattr(report, name) for name in ("state", "try_number", "ti_id", "start", "stop")}
        result = Handle(VERSION, "d", "r", "t", report.total, records=links)
        rest = {"is_total_known": True, "pushed": {}, "inputs": "", "code": ""}
        account = Account(version=VERSION, result=result, **same, **rest, **fields)
        self.stored[task_id, map_index, "xcomEntries", "taskiter.records"] = to_stored(account)
        return account

    def overview(self, task_id, try_number=None):
        return self.ask(lambda rest, task: read(rest, task, try_number), task_id)

    def ask(self, reader, task_id):
        client = httpx.AsyncClient(transport=httpx.MockTransport(self._answer), base_url="http://127.0.0.1")
        return asyncio.run(reader(Rest(client), Task("d", "r", task_id)))

    def _answer(self, request):
        query = request.url.params
        match request.url.path.removeprefix("/api/v2/dags/d/dagRuns/r/taskInstances/").split("/"):
            case [*_, "version"]:
                body = {"version": self.version}
            case [task_id, *number, "tries"]:
                body = {"task_instances": list(self.tries[task_id, int(*number or [-1])].values())}
            case ["", *_, "taskInstances"]:
                later = (each for each in self.instances.values() if each["start_date"] >= query["start_date_gte"])
                body = {"task_instances": list(later)}
            case [task_id]:
                body = self.instances.get((task_id, -1))
            case [task_id, "listMapped"]:
                found = [instance for (name, _), instance in self.instances.items() if name == task_id]
                body = {"task_instances": found[int(query["offset"]) :][:2], "total_entries": len(found)}
            case [task_id, place, key]:
                value = self.stored.get((task_id, int(query["map_index"]), place, key))
                body = value and {"value": value}
        return httpx.Response(200 if body else 404, json=body)


@pytest.fixture
def server():
    return Server()
