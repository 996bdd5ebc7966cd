import json
import subprocess
import sys

from taskiter_runner import options


def airflow(*arguments):
    return subprocess.run([sys.executable, "-m", "airflow", *arguments], capture_output=True, text=True, check=True)


def test_airflow_lists_the_package():
    providers = json.loads(airflow("providers", "list", "--output", "json").stdout.splitlines()[-1])
    assert "airflow-taskiter" in [provider["package_name"] for provider in providers]


def test_airflow_lists_the_options_beside_its_own():
    listing = airflow("config", "list", "--defaults", "--show-values").stdout
    for option in options.ALL:
        assert f"AIRFLOW__{option.section}__{option.key}".upper() in listing
        assert f"# {option.key} = {option.default}\n" in listing
    assert "AIRFLOW__CORE__DAGS_FOLDER" in listing
