import subprocess
import sys

IN_A_TASK = """
import sys
import airflow.sdk.execution_time.task_runner
from airflow.sdk import plugins_manager

before = set(sys.modules)
assert "taskiter" in [plugin.name for plugin in plugins_manager._get_plugins()[0]]
print(*sorted(name for name in set(sys.modules) - before if name.startswith(("taskiter", "fastapi", "starlette"))))
"""


def test_a_task_that_loads_the_plugin_imports_no_web_application():
    done = subprocess.run([sys.executable, "-c", IN_A_TASK], capture_output=True, text=True, check=True)
    assert done.stdout.splitlines()[-1] == "taskiter_runner.ui taskiter_runner.ui.plugin"


def test_turning_the_package_off_removes_the_tab(monkeypatch):
    from taskiter_runner.ui.plugin import TaskiterPlugin

    assert TaskiterPlugin().external_views
    monkeypatch.setenv("AIRFLOW__TASKITER__ENABLED", "False")
    assert TaskiterPlugin().external_views == TaskiterPlugin().fastapi_apps == []
