from importlib.metadata import version
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(version("apache-airflow-core").startswith("3.3."), reason="Dag loops came with 3.4")


@pytest.mark.each_airflow
def test_a_task_in_a_loop_shows_the_chosen_pass_or_else_the_latest(stack, get):
    stack.add({"looped.py": (Path(__file__).parent / "dags/looped.py").read_text()})
    run = stack.trigger("looped").wait()

    def overview(**query):
        response = stack.http.get("/taskiter/dags/looped/overview.json", params={"run_id": run.run_id, **query})
        return response.raise_for_status().json()

    instances = stack.api("GET", f"{run.path}/taskInstances", params={"task_id": "passes.inner"})["task_instances"]
    first = min(instances, key=lambda instance: instance["region_index"])
    region = {name: first[name] for name in ("region_id", "region_index")}
    assert overview(task_id="passes.inner", **region)["report"]["total"] == 3
    assert overview(task_id="passes.inner")["report"]["total"] == 4
    assert "doesn't iterate" in overview(task_id="passes.numbers")["notes"][0]
    assert len(get("items.json", run, "passes.inner", **region).json()["rows"]) == 3
    assert get("log.json", run, "passes.inner", index=0, **region).json()["try_number"] == 1
