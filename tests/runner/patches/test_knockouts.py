"""Without any one row of the table, iteration is right, or what that row is needed for is refused by name."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from taskiter_runner.patches.table import PATCHES
from taskiter_runner.sdk import features
from taskiter_runner.sdk.features import ITERATION

ROWS = [row for row in PATCHES if row.is_for_this_airflow]
ALONE = {row.name: [row] for row in ROWS}
TOGETHER = {
    **{
        name: rows
        for name, feature in vars(features).items()
        if (rows := [row for row in ROWS if row.needed_for is feature]) and feature.is_refused and name != "ITERATION"
    },
    "all that is done without": [row for row in ROWS if not row.needed_for.is_refused],
}


@pytest.fixture(scope="module")
def without(request, tmp_path_factory):
    """``without(case)`` is what the probes did without those rows."""
    folder = tmp_path_factory.mktemp("knockouts")
    tests = [item for item in request.session.items if item.path == request.path and "case" in item.fixturenames]
    selected = [test.callspec.params["case"] for test in tests]
    cases = {case: [[row.name for row in (ALONE | TOGETHER)[case]], case in TOGETHER] for case in selected}
    (folder / "cases.json").write_text(json.dumps(cases))
    with (folder / "output").open("w") as output:
        command = [sys.executable, Path(__file__).with_name("knockouts"), folder]
        done = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output)
    assert done.returncode == 0, (folder / "output").read_text()[-3000:]
    return lambda case: json.loads((folder / f"{case}.json").read_text())


def check(rows, tried):
    feature = rows[0].needed_for
    named = f"the patch ({'|'.join(re.escape(row.name) for row in rows)}) does not fit"
    assert all(re.match(named, tried["misfits"][row.needed_for.loss]) for row in rows)
    refusals = [f"{re.escape(feature.loss)}: {named}"]
    if feature is ITERATION and rows[0].kind == "add":
        refusals.append(f"no attribute '{rows[0].target.rpartition('.')[2]}'")
    for name, probe in tried["probes"].items():
        assert not probe.get("is_wrong"), probe["traceback"]
        if feature is ITERATION and name.startswith("another_dags_result"):
            continue  # It may be read or fail, so long as it is not misread.
        is_needed = feature.loss in probe["features"] or (
            feature is ITERATION and name != "a_dag_that_does_not_iterate"
        )
        if feature.is_refused and is_needed:
            expected = "|".join(filter(None, [*refusals, probe["airflows_words"]]))
            assert re.search(expected, probe.get("error", "")), probe.get("traceback", f"{name} was not refused")
        else:
            assert "error" not in probe, probe["traceback"]


def test_with_every_row_each_probe_passes_and_each_feature_has_one(without):
    probes = without("nothing")["probes"]
    assert not [probe["traceback"] for probe in probes.values() if "error" in probe]
    probed = {loss for probe in probes.values() for loss in probe["features"]}
    assert {row.needed_for.loss for row in PATCHES} - probed == set(), "add a probe to knockouts/probes.py"


@pytest.mark.parametrize("case", ALONE)
def test_a_row_that_does_not_fit_costs_what_it_declares(case, without):
    check(ALONE[case], without(case))


@pytest.mark.parametrize("case", TOGETHER)
def test_a_feature_that_is_lost_takes_no_other_with_it(case, without):
    check(TOGETHER[case], without(case))
