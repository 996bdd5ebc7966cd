import tempfile
from functools import partial
from types import SimpleNamespace

import pytest
from airflow.sdk import DAG, task
from airflow.sdk.execution_time import comms, task_runner

from taskiter_runner.inputs.columns import InputError
from taskiter_runner.inputs.items import Product


@pytest.fixture
def read_inner_input(monkeypatch):
    def send(request):
        if isinstance(request, comms.GetXComCount):
            return comms.XComCountResponse(len=1)
        return comms.XComSequenceSliceResult(root=["value"])

    monkeypatch.setattr(task_runner, "SUPERVISOR_COMMS", SimpleNamespace(send=send), raising=False)
    with DAG("spooled"):
        values = task(lambda x: x, task_id="upstream").expand(x=[1])
        reader = task(lambda: None, task_id="reader")().operator
    context = {"ti": SimpleNamespace(task=reader, run_id="run")}
    return lambda: list(Product({"a": [1, 2], "b": values}).open(context, lambda: None).read(range(2)))


@pytest.mark.parametrize("path", ["/dev/full", "/dev/full/no folder"], ids=["on writing", "on opening"])
def test_a_full_temporary_folder_fails_the_input_and_names_the_way_out(read_inner_input, monkeypatch, path):
    assert [arguments["b"] for arguments, *_ in read_inner_input()] == ["value", "value"]
    monkeypatch.setattr(tempfile, "TemporaryFile", partial(open, path, "w+b"))
    with pytest.raises(InputError, match=r"the argument 'b' .* temporary file.* set TMPDIR"):
        read_inner_input()
