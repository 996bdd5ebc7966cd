import os
import re
import subprocess
import sys

import pytest

from taskiter_runner.patches.table import PATCHES
from taskiter_runner.sdk.features import ITERATION

DOCTOR = "import sys; from taskiter_runner.cli import main; sys.exit(main(['doctor']))"
WITH_A_PATCH_THAT_DOES_NOT_FIT = """
from dataclasses import replace
from taskiter_runner.patches import table
table.PATCHES += (replace(table.PATCHES[0], name="odd", target="airflow.sdk.bases.xcom:gone", kind="wrap"),)
"""
WITH_AN_OLD_STANDARD_PROVIDER_AND_NO_OTHERS = """
import sys, wrapt
standard = "airflow.providers.standard.operators.python"
wrapt.register_post_import_hook(lambda module: delattr(module, "_execute_in_subprocess"), standard)
class Uninstalled:
    def find_spec(name, *_):
        if name.endswith(("openlineage.extractors", "openlineage.utils", "kubernetes.operators")):
            raise ModuleNotFoundError(name=name)
sys.meta_path.insert(0, Uninstalled)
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
        assert re.search(rf"  {re.escape(patch.name)} +(applied|fits|only for Airflow|not needed)", done.stdout)
    counts = re.search(
        r"Of the (\d+) patches.*, (\d+) are needed by every.*, (\d+) only by.* (\d+) by none", done.stdout
    )
    total, of_all, of_some, of_none = map(int, counts.groups())
    assert of_all == sum(patch.needed_for is ITERATION for patch in PATCHES if patch.is_for_this_airflow)
    assert total == of_all + of_some + of_none == len(PATCHES) - done.stdout.count("only for Airflow")
    for name in ("base-constructor", "serde-result"):
        assert re.search(rf"  {name} +fits; changes Airflow", done.stdout)


def test_doctor_passes_and_names_the_limit_when_only_some_operators_need_a_patch_that_does_not_fit():
    done = doctor(WITH_AN_OLD_STANDARD_PROVIDER_AND_NO_OTHERS)
    assert done.returncode == 0, done.stdout
    assert re.search(r"lineage-extractor +not needed", done.stdout)
    limit, _, verdict = done.stdout.partition("Limits\n")[2].splitlines()
    assert "Virtualenv and external-Python operators can't iterate: the patch virtualenv-socket" in limit
    assert verdict == "Iteration works in this environment, within those limits."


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
