import gc
import sys

from airflow.sdk import DAG, task

with DAG("bystander"):

    @task(multiple_outputs=False)
    def work():
        ours = sorted(name for name in sys.modules if name.startswith("taskiter_"))
        return {"collectable": len(gc.get_objects()), "frozen": gc.get_freeze_count(), "modules": ours}

    work()
