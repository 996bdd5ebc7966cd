import importlib
import json
import os
import subprocess
import sys
from types import ModuleType

import pytest

from taskiter_runner.patches import install
from taskiter_runner.patches.patch import Misfit, Patch
from taskiter_runner.patches.table import PATCHES
from taskiter_runner.sdk.features import ITERATION

TRY_TO_ITERATE = """
import json
from airflow.sdk import DAG, task
with DAG("d"):
    echo = task(lambda x: x, task_id="echo")
    echo(1), echo.expand(x=[1])
    try:
        outcome = repr(echo.iterate(x=[1]))
    except Exception as error:
        outcome = f"{type(error).__name__}: {error}"
print(json.dumps(outcome))
"""
WITH_A_MODULE_MOVED = """
import dataclasses
from taskiter_runner.patches import table
table.PATCHES += (dataclasses.replace(table.PATCHES[0], name="odd", target="airflow.sdk.gone:function", kind="wrap"),)
"""


def in_new_process(before, **env):
    done = subprocess.run(
        [sys.executable, "-c", before + TRY_TO_ITERATE], env={**os.environ, **env}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1]), (done.stdout + done.stderr).count("Other tasks are not affected")


def changing(module, statement):
    """Code that alters an SDK module just before our patches see it, as another Airflow would have it."""
    return f"import wrapt\n@wrapt.when_imported({module!r})\ndef change(module): {statement}\n"


def test_every_patch_has_its_own_name_and_fits_this_airflow():
    for patch in PATCHES:
        if patch.name in install.states:
            importlib.import_module(patch.module)
    assert len({patch.name for patch in PATCHES}) == len(PATCHES)
    assert {name: state for name, state in install.states.items() if state != install.APPLIED} == {}


def test_installing_again_wraps_nothing_twice():
    from airflow.sdk.execution_time import task_runner

    before = task_runner._push_xcom_if_needed
    install.install()
    assert task_runner._push_xcom_if_needed is before


def test_a_target_with_other_parameters_is_a_misfit():
    module = ModuleType("sdk")
    module.send = lambda message, timeout: None
    Patch("send", "sdk:send", "", "", "message", needed_for=ITERATION).check(module)
    with pytest.raises(Misfit, match=r"takes \(message, timeout\), not \(msg\)"):
        Patch("send", "sdk:send", "", "", "msg", needed_for=ITERATION).check(module)


def test_misfits_warn_once_and_break_only_iterate():
    runner = "airflow.sdk.execution_time.task_runner"
    outcome, warnings = in_new_process(changing(runner, "del module._execute_task, module._xcom_push"))
    assert outcome.startswith("RuntimeError: .iterate() is unavailable: the patch execute-task does not fit")
    assert warnings == 1


@pytest.mark.parametrize(
    ("before", "cause"),
    [
        (changing("airflow.sdk.execution_time.comms", "del module.CommsDecoder._make_frame"), "_make_frame is missing"),
        (WITH_A_MODULE_MOVED, "ModuleNotFoundError"),
    ],
    ids=["changed", "moved"],
)
def test_a_plain_script_is_refused_for_a_misfit_in_a_module_that_it_has_not_imported(before, cause):
    outcome, _ = in_new_process(before)
    assert outcome.startswith("RuntimeError: .iterate() is unavailable: the patch ")
    assert cause in outcome


def test_a_misfit_that_is_found_after_the_dag_was_parsed_fails_the_task_before_any_item(monkeypatch):
    from airflow.sdk import DAG, task

    from taskiter_runner.testing import run_task

    ran = []
    with DAG("parsed"):
        work = task(lambda x: ran.append(x), task_id="work").iterate(x=[1])
    monkeypatch.setattr(ITERATION, "misfit", "found late")
    assert str(run_task(work).error) == ".iterate() is unavailable: found late"
    assert not ran


def test_a_row_must_say_what_it_is_needed_for():
    with pytest.raises(TypeError, match="needed_for"):
        Patch("send", "sdk:send", "", "")


def test_few_rows_are_needed_by_every_iterated_task():
    assert len([patch for patch in PATCHES if patch.needed_for is ITERATION]) <= 40


def test_a_misfit_that_few_tasks_need_blocks_only_those():
    attempts = """
from airflow.sdk import DAG, task
def work(x): ...
def refusal(define):
    try:
        with DAG("other"):
            define().iterate(x=[1])
    except RuntimeError as error:
        return str(error)
assert "operators can't iterate: the patch virtualenv-socket" in refusal(lambda: task.virtualenv(work))
assert ".spread() is unavailable: the patch spread-branches" in refusal(lambda: task(work).spread(2))
assert not refusal(lambda: task.bash(work))
"""
    outcome, warnings = in_new_process(
        changing("airflow.providers.standard.operators.python", "del module._execute_in_subprocess")
        + changing("airflow.sdk.bases.skipmixin", "module.SkipMixin.skip_all_except = lambda self: None")
        + attempts
    )
    assert outcome.startswith("XComArg(")
    assert warnings == 2


def test_a_feature_with_one_misfit_is_left_out_whole():
    offered = """
from airflow.sdk.execution_time.supervisor import ActivitySubprocess
assert not [name for name in ActivitySubprocess.start() if "TASKITER_SUPERVISOR" in name]
"""
    other_supervisor = (
        "import os; subprocess = module.ActivitySubprocess; "
        "subprocess.start = classmethod(lambda cls: list(os.environ)); subprocess.wait = lambda other: None"
    )
    outcome, warnings = in_new_process(changing("airflow.sdk.execution_time.supervisor", other_supervisor) + offered)
    assert outcome.startswith("XComArg(")
    assert warnings == 1


def test_an_attribute_of_instances_is_checked_on_their_class():
    class Comms:
        def __init__(self):
            self._lock = None

    module = ModuleType("sdk")
    module.Comms = Comms
    Patch("lock", "sdk:Comms._lock", "", "", kind="use", needed_for=ITERATION).check(module)
    with pytest.raises(Misfit, match="_other is missing"):
        Patch("other", "sdk:Comms._other", "", "", kind="use", needed_for=ITERATION).check(module)


def test_an_airflow_with_its_own_iterate_keeps_it():
    own = "module._TaskDecorator.iterate = lambda self, **inputs: 'theirs'"
    assert in_new_process(changing("airflow.sdk.bases.decorator", own)) == ("'theirs'", 0)


def test_the_enabled_option_turns_everything_off():
    outcome, warnings = in_new_process("", AIRFLOW__TASKITER__ENABLED="False")
    assert (outcome.partition(":")[0], warnings) == ("AttributeError", 0)
