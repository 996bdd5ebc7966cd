"""Dags whose items run in processes of their own."""

import os
import sys

from airflow.providers.standard.operators.bash import BashOperator
from airflow.sdk import task
from both_ways import both_ways, collect

# No packages are installed, so nothing is downloaded.
VIRTUALENV = {
    "venv_cache_path": os.path.join(os.environ["AIRFLOW_HOME"], "venvs"),
    "system_site_packages": False,
    "expect_airflow": False,
}


@both_ways()
def shells(over):
    @task.bash
    def decorated(word):
        return f"echo {word} {{{{ ti.map_index }}}} $AIRFLOW_CTX_TASK_ID"

    commands = ["echo $WHO {{ ti.map_index }}", "greet.sh", "exit 99"]
    classic = BashOperator.partial(task_id="classic", env={"WHO": "{{ dag.dag_id[:6] }}"}, append_env=True)
    collect(over(classic, bash_command=commands), over(decorated, word=["a", "b"]))


@both_ways()
def interpreters(over):
    @task.external_python(python=getattr(sys, "_base_executable", sys.executable), expect_airflow=False)
    def external(x):
        return x, x * x

    @task.virtualenv(**VIRTUALENV)
    def isolated(pair):
        import sys

        return sum(pair), sys.prefix != sys.base_prefix

    pairs = over(external, x=[2, 3])
    collect(pairs, over(isolated, pair=pairs))
