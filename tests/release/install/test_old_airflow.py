"""In a file of its own, so that it runs beside the demos."""

import pytest

pytestmark = [pytest.mark.needs("uv"), pytest.mark.timeout(900)]

PLAIN_DAG = """
from airflow.sdk import DAG, task
with DAG("plain"):
    task(lambda values: sum(values), task_id="total")(task(lambda x: x * 2, task_id="double").expand(x=[1, 2]))
"""


def test_on_airflow_3_2_plain_dags_run_and_iterate_says_what_it_needs(install, call, dist, tmp_path):
    # That release's Execution API fails to start with later versions of these, with or without this package.
    of_its_day = ["cadwyn==6.2.2", "fastapi==0.136.3", "pydantic==2.13.4", "starlette==1.2.1", "svcs==25.1.0"]
    programs = install(next(dist.glob("*.whl")).as_uri(), "3.2.2", *of_its_day)
    (dags := tmp_path / "airflow" / "dags").mkdir(parents=True)
    (dags / "plain.py").write_text(PLAIN_DAG)

    [warning] = call(programs / "python", "-c", "import airflow, airflow.sdk").stdout.splitlines()
    assert "Other tasks are not affected" in warning
    for command in (["db", "migrate"], ["dags", "test", "plain"]):
        done = call(programs / "airflow", *command)
        assert done.returncode == 0, done.stdout
    assert "Returned value was: 6" in done.stdout

    for node in ("task(lambda x: x, task_id='t')", "BaseOperator.partial(task_id='t')"):
        source = f"from airflow.sdk import DAG, BaseOperator, task\nwith DAG('iterated'): {node}.iterate(x=[1])"
        # At exit Airflow would warn of a task that was never mapped.
        refused = call(programs / "python", "-W", "ignore::UserWarning", "-c", source)
        assert refused.returncode == 1
        assert "needs Airflow 3.3 or 3.4, and this is 3.2" in refused.stdout.splitlines()[-1]
