"""What the package costs a task that doesn't iterate, in a fresh process as on Kubernetes."""

import pytest

from taskiter_conformance.stack import in_dag_file


@pytest.fixture(scope="module")
def seen(dags):
    run = dags.trigger("bystander", held=True)
    run.execute("work").wait()
    return run.xcom("work")


if in_dag_file():
    import gc
    import sys

    from airflow.sdk import DAG, task

    with DAG("bystander"):

        @task(multiple_outputs=False)
        def work():
            ours = sorted(name for name in sys.modules if name.startswith("taskiter_"))
            return {"collectable": len(gc.get_objects()), "frozen": gc.get_freeze_count(), "modules": ours}

        work()


def test_a_full_collection_in_a_task_passes_over_what_it_inherited(seen):
    assert seen["collectable"] < seen["frozen"] / 4


def test_a_task_that_does_not_iterate_loads_little_but_the_patch_table(seen):
    others = [name for name in seen["modules"] if ".patches" not in name]
    assert len(others) <= 20, others
    heavy = {name for name in others if name.split(".")[1:2] in (["define"], ["sdk"], ["adapter"], ["session"])}
    assert heavy <= {
        f"taskiter_runner.sdk{part}" for part in ("", ".features", ".partials", ".shapes")
    }  # These import no Airflow.
