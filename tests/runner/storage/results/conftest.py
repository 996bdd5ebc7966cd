from types import SimpleNamespace

import pytest
from airflow.sdk.execution_time import comms, task_runner


class XComServer:
    """Stands in for the supervisor. Each key has a list of stored values, as a mapped task's has."""

    def __init__(self):
        self.values = {}
        self.requests = []
        self.before = lambda request: None

    def send(self, msg):
        self.requests.append(msg)
        self.before(msg)
        values = self.values.get(msg.key, [])
        if isinstance(msg, comms.GetXComCount):
            return comms.XComCountResponse(len=len(values))
        if isinstance(msg, comms.GetXComSequenceSlice):
            return comms.XComSequenceSliceResult(root=values[msg.start : msg.stop : msg.step])
        assert isinstance(msg, comms.SetXCom), msg
        self.values[msg.key] = [msg.value]
        return None

    def kinds(self):
        return [type(request).__name__ for request in self.requests]


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", server := XComServer(), raising=False)
    return server


@pytest.fixture
def ti():
    return SimpleNamespace(dag_id="dag", task_id="producer", run_id="run", map_index=-1, id=None, region_id=None)
