"""A reporter on a channel and a clock that the test holds."""

import uuid
from dataclasses import dataclass
from types import SimpleNamespace

import pytest

from taskiter_runner.core.extent import Extent
from taskiter_runner.core.outcome import FailedItem, Fault
from taskiter_runner.core.outcome_block import CODES, OutcomeBlock
from taskiter_runner.report.format import decode
from taskiter_runner.sdk.faults import fault_of


@dataclass
class Outcome:
    index: int
    state: str = "success"
    kept: bool = False
    seconds: float = 0.01
    attempts: int = 1
    label: str | None = None
    error: BaseException | None = None

    @property
    def fault(self):
        return fault_of(self.error) if self.error else Fault("Failed", "")


class Rig:
    outcome = Outcome

    def __init__(self):
        self.now = 0.0
        self.sent, self.state = [], []

    def send(self, message):
        (self.sent if type(message).__name__ == "SetXCom" else self.state).append(message)

    def start(self, total, window=None, **options):
        from taskiter_runner.report.reporter import Reporter

        ti = SimpleNamespace(id=uuid.UUID(int=1), dag_id="d", run_id="r", task_id="fetch", map_index=-1)
        vars(ti).update(try_number=1, max_tries=0, stats_tags={})
        defaults = {
            "name": "fetch",
            "concurrency": 4,
            "policy": None,
            "presumed": (),
            "failed_records": list,
            "running": lambda: 4,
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
