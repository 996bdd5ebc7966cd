import os
import subprocess
import sysconfig
from pathlib import Path
from xml.etree import ElementTree

import pytest

from taskiter_conformance.protocol.cases import CASES


@pytest.mark.e2e
@pytest.mark.timeout(900)
def test_the_patched_sides_conform_and_the_users_own_airflow_is_left_alone(tmp_path):
    home = tmp_path / "airflow"
    env = {**os.environ, "AIRFLOW_HOME": str(home), "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{home}.db"}
    command = [Path(sysconfig.get_path("scripts"), "taskiter"), "conformance", "--junit", "results.xml"]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["results.xml"]
    stock, *_, patched = ElementTree.parse(tmp_path / "results.xml").getroot()
    assert (patched.get("tests"), patched.get("skipped")) == (str(len(CASES)), "0")
    assert int(stock.get("skipped")) >= 20, done.stdout
