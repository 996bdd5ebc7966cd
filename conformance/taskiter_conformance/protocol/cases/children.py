"""A task's child processes neither disturb the channel nor go without it."""

from __future__ import annotations

import multiprocessing
import sys
from collections.abc import Callable

from taskiter_conformance.protocol.case import Case
from taskiter_conformance.protocol.checks import WITH_RUNNER, expect_equal
from taskiter_conformance.protocol.probe import Probe, in_thread


def _keep_reading(probe: Probe, while_true: Callable[[], bool]) -> None:
    while while_true():
        probe.read("a")


def reading_stdin(probe: Probe) -> None:
    from airflow.providers.standard.hooks.subprocess import SubprocessHook

    result = SubprocessHook().run_command(["sh", "-c", "cat; echo done"])  # What BashOperator uses.
    expect_equal(result.output, "done", "the command's output")
    probe.read("a")


def forked(probe: Probe) -> None:
    def read_in_child(key: str) -> None:
        for _ in range(8):
            probe.read(key)

    children = [multiprocessing.get_context("fork").Process(target=read_in_child, args=key) for key in "bc"]
    for child in children:
        child.start()
    _keep_reading(probe, lambda: any(child.is_alive() for child in children))
    expect_equal([child.exitcode for child in children], [0, 0], "the list of exit codes")


def _read_in_another_python(ready):  # type: ignore[no-untyped-def]  # The operator copies this source as it is.
    from pathlib import Path

    from airflow.sdk import Variable

    Path(ready).touch()
    return [Variable.get("b") for _ in range(8)]


def external_python(probe: Probe) -> None:
    from airflow.providers.standard.operators.python import ExternalPythonOperator

    operator = ExternalPythonOperator(
        task_id="external",
        dag=probe.ti.task.dag,
        python=sys.executable,
        python_callable=_read_in_another_python,
        op_args=[str(probe.folder / "child")],
        expect_airflow=False,
        env_vars={"AIRFLOW__TASKITER__ENABLED": "False"},  # A virtualenv need not have this package.
    )
    child = in_thread(operator.execute, probe.context)
    child.add_done_callback(lambda _: probe.mark("child", "it has ended"))
    probe.wait_for("child")
    _keep_reading(probe, lambda: not child.done())
    expect_equal(child.result(), ["b"] * 8, "what the child read")


CASES = (
    Case("a command that reads its stdin", WITH_RUNNER, reading_stdin),
    Case("forked children beside the task", WITH_RUNNER, forked),
    Case("external Python beside the task", WITH_RUNNER, external_python),
)
