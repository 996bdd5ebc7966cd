import os
import re
import subprocess
import sys

import pytest

from taskiter_runner.patches.table import PATCHES

DOCTOR = "import sys; from taskiter_runner.cli import main; sys.exit(main(['doctor']))"
WITH_A_PATCH_THAT_DOES_NOT_FIT = """
from taskiter_runner.patches import table
table.PATCHES += (table.PATCHES[0]._replace(name="odd", target="airflow.sdk.bases.xcom:gone", kind="wrap"),)
"""


def doctor(before="", **variables):
    command = [sys.executable, "-c", before + DOCTOR]
    return subprocess.run(command, env={**os.environ, **variables}, capture_output=True, text=True)


def test_doctor_passes_and_shows_what_is_in_force():
    done = doctor(AIRFLOW__TASKITER__CHECKPOINT_SECONDS="7")
    assert done.returncode == 0, done.stdout
    assert re.search(r"apache-airflow-task-sdk +1\.", done.stdout)
    assert re.search(r"\[taskiter\] checkpoint_seconds +7", done.stdout)
    assert re.search(r"\[core\] xcom_backend +\S+BaseXCom", done.stdout)
    for patch in PATCHES:
        assert re.search(rf"  {re.escape(patch.name)} +(applied|only for Airflow)", done.stdout)


@pytest.mark.parametrize(
    ("before", "variables", "causes"),
    [
        ("", {"AIRFLOW__TASKITER__ENABLED": "False"}, ["[taskiter] enabled is False"]),
        (WITH_A_PATCH_THAT_DOES_NOT_FIT, {"AIRFLOW__TASKITER__CHANNEL": "most"}, ["gone is missing", "is 'most'"]),
        ("", {"AIRFLOW__CORE__XCOM_BACKEND": "nowhere.Backend"}, ["nowhere"]),
    ],
    ids=["turned off", "a misfit and a bad option", "a missing backend"],
)
def test_doctor_fails_with_the_cause(before, variables, causes):
    done = doctor(before, **variables)
    assert done.returncode == 1
    for cause in causes:
        assert cause in done.stdout.partition("Iteration would not work:")[2]
