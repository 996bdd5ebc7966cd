"""
Store what a release leaves in Airflow's database, for test_upgrading.py: ``make_sample.py VERSION [FOLDER]``.

FOLDER holds the code of an earlier release. Make a sample whenever a format gets a new version, and never change one.
"""

import json
import os
import sys
from pathlib import Path

from taskiter_conformance.stack import Stack

HERE = Path(__file__).parent


def stored_by(stack, run, instance):
    path = f"{run.path}/taskInstances/{instance['task_id']}"
    task = instance["task_id"] + (f"[{instance['map_index']}]" if instance["map_index"] >= 0 else "")
    listed = stack.api("GET", f"{path}/state-store", params={"map_index": instance["map_index"]})
    return {
        **{name: instance[name] for name in ("id", "task_id", "map_index", "state", "try_number", "max_tries")},
        "xcoms": {key: run.xcom(task, key) for key in run.xcom_keys(task)} if instance["state"] else {},
        "state_store": {entry["key"]: entry["value"] for entry in listed["task_state_store"]},
    }


def main(version, folder=None):
    paths = [str(Path(folder, part).resolve()) for part in ("", "comms", "supervisor_ext")] if folder else []
    with Stack(components=["api-server"]) as stack:
        stack.publish({"stored.py": (HERE / "dags/stored.py").read_text()})
        run = stack.trigger("stored", held=True, dag_run_id=version)
        for task in ["finished", "half_done", "spread__shares[0]", "spread__shares[1]", *["to_rerun"] * (not folder)]:
            run.execute(task, env={"WHEN": "then", "PYTHONPATH": os.pathsep.join(paths)}).wait()
        if not folder:
            rerun = [Path(sys.executable).with_name("taskiter"), "rerun", "stored", version, "to_rerun", "--key=row-2"]
            assert stack.spawn("rerun", *rerun, env={"AIRFLOW_CLI_TOKEN": stack.login("admin")}).wait() == 0
        instances = [stored_by(stack, run, each) for each in run.instances.values() if each["try_number"]]
        for dag_id, task in {} if folder else {"stored_group": "piped", "stored_nightly": "sync"}.items():
            (run := stack.trigger(dag_id, held=True, dag_run_id=version)).execute(task, env={"WHEN": "then"}).wait()
            listed = stack.api("GET", "/variables")["variables"]
            variables = {each["key"]: each["value"] for each in listed if each["key"].startswith("taskiter.")}
            instances.append({**stored_by(stack, run, run.instances[task]), "dag_id": dag_id, "variables": variables})
    (HERE / f"stored-by-{version}.json").write_text(json.dumps(instances, indent=1) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
